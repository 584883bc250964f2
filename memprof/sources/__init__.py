"""How much memory is in use: the CUDA allocator, the CPU allocator, NVML and the host."""
