"""Only the optional compiled parts are declared here; setup.cfg holds the rest."""

import glob
import sys

from setuptools import Extension, setup

counter = Extension(
    "memprof.sources._cpu_counter",
    ["memprof/sources/_cpu_counter.c"],
    py_limited_api=True,
    optional=True,
)
# A plain shared library, which is preloaded and never imported.
null_driver = Extension(
    "memprof.simulate._null_driver",
    sorted(glob.glob("memprof/simulate/csrc/*.c")),
    depends=sorted(glob.glob("memprof/simulate/csrc/*.h")),
    define_macros=[("_GNU_SOURCE", None)],
    libraries=["dl", "pthread"],
    extra_link_args=["-Wl,-soname,libcuda.so.1"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[counter, null_driver] if sys.platform == "linux" else [])
