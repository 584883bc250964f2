import gc
import runpy
import textwrap

import pytest
from null_gpu.plugin import BOTH
from old_libraries import is_older

import memprof

HEADER = "import copy\nimport torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"


@pytest.fixture(params=["cpu", *BOTH])
def device(request):
    if request.param == "null":
        if is_older("torch", "2.14"):
            pytest.skip("an older Adam keeps its step count on the default device, with no value")
        request.getfixturevalue("null_gpu")(capacity=8 << 30)
    if request.param == "gpu":
        import torch

        gc.collect()
        torch.cuda.empty_cache()
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def peak_of(device, tmp_path_factory, no_report, capsys):
    """Runs a program's text as a function's body. A site's `code` is then one of its lines."""
    import torch

    def run(body):
        folder = tmp_path_factory.mktemp("run")
        script = folder / "train.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        script.write_text(f"{HEADER}def main():{body}\nmain()\n")
        with memprof.profile(folder), torch.device(device):
            runpy.run_path(str(script))
        assert "internal error" not in capsys.readouterr().err
        (figures,) = memprof.load(folder).to_dict()["devices"]
        peak = figures["peak"]
        assert peak["bytes"] == pytest.approx(figures["peak_allocated"], rel=0.02)
        assert sum(row["bytes"] for row in peak["tensors"]) == peak["bytes"]
        sizes = [row["bytes"] for row in peak["tensors"]]
        assert sizes == sorted(sizes, reverse=True)
        return peak

    return run
