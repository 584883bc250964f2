"""Memory tests for pytest."""
