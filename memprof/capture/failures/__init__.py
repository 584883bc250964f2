"""Records an allocation that failed."""
