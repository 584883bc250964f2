"""Finds who keeps tensors alive."""
