"""Recordings to findings. Each kind of finding has its own file of plain functions."""
