"""Each option once, with its type, default, choices and help. Nothing here is slow to import."""
