"""Reads counters and tensors, and writes events."""
