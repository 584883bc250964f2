"""What a job is and how it is set up, from its output and its stack. Mostly tables."""
