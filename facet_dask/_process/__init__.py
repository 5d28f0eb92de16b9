"""Settings and hooks that belong to the whole process."""
