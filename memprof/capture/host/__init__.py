"""Finds what fills host memory: Python objects, loader workers, or native code."""
