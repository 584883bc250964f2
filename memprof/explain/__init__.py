"""Error logs and PyTorch memory snapshots, turned into findings. Never imports torch."""
