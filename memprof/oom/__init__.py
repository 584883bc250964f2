"""Why an allocation failed, and what to change."""
