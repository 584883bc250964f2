"""A stand-in for a GPU, behind torch's CUDA memory calls and NVML. See docs/gpu-tests.md."""
