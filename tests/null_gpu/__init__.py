"""Runs tests on torch's real CUDA build, with memprof's null driver in place of a card."""
