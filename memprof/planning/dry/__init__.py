"""The part of planning that imports torch. It runs in a process of its own, which it patches."""
