"""Predicts a run's GPU memory from a dry run on fake tensors.

Only `dry/` imports torch, and only in a worker process.
"""
