"""Starts and stops the one profiler of a process."""
