"""How much memory is in use: the CUDA allocator, the CPU allocator, NVML and the host."""

import pkgutil

# In a checkout, this folder shadows the installed one, which alone has the compiled counter.
__path__ = pkgutil.extend_path(__path__, __name__)
