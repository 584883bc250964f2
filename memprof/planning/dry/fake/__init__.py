"""Runs operators on fake tensors."""
