"""Knows the current phase and step."""
