import contextlib
import gc
import types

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


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "stand-in"])
def card(request):
    """Runs a test on a real GPU and on the stand-in. Tensors go to `card.device`."""
    import torch

    from memprof.sources.cuda_peaks import PEAKS

    if request.param == "stand-in":
        request.getfixturevalue("standin")()
        torch.empty(1)
        yield types.SimpleNamespace(device="cpu", is_real=False)
        return
    # cuBLAS's workspaces come with the first products, which would skew a first comparison.
    torch.nn.Linear(64, 64, device="cuda")(torch.ones(8, 64, device="cuda")).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield types.SimpleNamespace(device="cuda", is_real=True)
    torch.cuda.memory._record_memory_history(None)
    for index in list(PEAKS._users):
        torch.cuda.reset_peak_memory_stats(index)
