"""Glue for training frameworks. It adds step numbers, settings and named phases, and no more."""
