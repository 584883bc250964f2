"""Runs torch's real CUDA build with no GPU. Nothing here is loaded unless it is asked for."""

import pkgutil

# In a checkout, this folder shadows the installed one, which alone has the compiled driver.
__path__ = pkgutil.extend_path(__path__, __name__)
