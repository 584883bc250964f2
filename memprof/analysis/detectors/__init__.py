"""A file for each kind of finding, and what they share."""
