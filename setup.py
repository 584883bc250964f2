"""Only the optional C extension is declared here; setup.cfg holds the rest."""

import sys

from setuptools import Extension, setup

counter = Extension(
    "memprof.sources._cpu_counter", ["memprof/sources/_cpu_counter.c"], optional=True
)
setup(ext_modules=[counter] if sys.platform == "linux" else [])
