"""Files and URLs: where they are, and how they are opened and safely written."""
