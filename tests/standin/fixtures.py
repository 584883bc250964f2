import contextlib

import pytest


@pytest.fixture
def standin():
    """`cuda = standin(**options)` puts a StandIn in place until the test ends."""
    import torch

    from standin import shim
    from standin.cuda import StandIn

    if shim.compiler() is None:
        pytest.skip("the CUDA stand-in needs a C++ compiler")
    if torch.cuda.is_available():
        pytest.skip("the CUDA stand-in cannot share a process with a real GPU")
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(StandIn(*args, **options))
