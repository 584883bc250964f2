"""One plan that does not fit: its ways out, and how it shows itself."""

import multiprocessing
import re
import time
from contextlib import closing
from dataclasses import replace

import pytest
from old_libraries import is_older
from predictions import llama, predict, write_config

import memprof
from memprof.common.errors import InputError
from memprof.planning.options import read_request
from memprof.planning.runner import solve
from memprof.planning.worker import Forks

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

OPTIONS = {"gpu": "2GB", "seq_len": 1024, "eval_batch_size": 1, "attention": "eager"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("ways") / "<b>model", **llama(512))


@pytest.fixture(scope="module")
def plan(model):
    return memprof.plan(model, **OPTIONS)


def test_ways_out_come_least_invasive_first(plan):
    assert (plan.verdict, plan.fits, plan.failing_phase) == ("too_big", False, "forward")
    first = [option["change"].split()[0] for option in plan.options[:4]]
    assert first == ["--batch-size", "--checkpointing", "--attention", "--precision"]
    assert plan.options[0]["fits"]


def test_a_way_out_and_the_largest_batch_hold_when_planned_themselves(plan, model):
    _, size, _, accumulation = plan.options[0]["change"].split()
    assert int(size) * int(accumulation) == 8
    cases = {
        "way": {"batch_size": int(size), "grad_accum": int(accumulation)},
        "largest": {"batch_size": plan.largest_batch_size},
        "larger": {"batch_size": plan.largest_batch_size + 1},
    }
    again = predict({name: {"model": model, **OPTIONS, **case} for name, case in cases.items()})
    assert again["way"]["peak_reserved"] == plan.options[0]["peak_reserved"]
    assert again["largest"]["fits"] and not again["larger"]["fits"]


def test_no_combination_is_run_that_leaves_too_much_state(tmp_path):
    model = write_config(tmp_path, **llama(4096, layers=1))
    options = {"seq_len": 16, "batch_size": 2, "eval_batch_size": 0, "precision": "bf16-mixed"}
    options["optimizer"], tried = "adamw_torch_fused", []
    solve(read_request(model, [], "2GB", None, False, options), tried.append)
    combined = [flags for flags in tried if "--checkpointing" in flags]
    assert combined and all(re.search("bf16-true|8bit|fsdp", flags) for flags in combined)


def test_an_expected_dry_run_takes_an_idle_core_and_is_not_run_twice(model, monkeypatch):
    monkeypatch.setattr("memprof.planning.worker._import_for", lambda settings: None)
    request, started = read_request(model, [], "2GB", None, False, {}), []
    first, later, never = (replace(request.settings, batch_size=size) for size in (1, 2, 3))
    others = set(multiprocessing.active_children())

    def dry_run(settings):
        time.sleep(600 * (settings is never))
        raise InputError(f"ran {settings.batch_size}")

    with closing(Forks(request, request.settings, dry_run, lambda *m: started.append(m))) as forks:
        forks.at_once = 3
        forks.expect([later, never])
        assert (forks([first]), len(started)) == (["ran 1"], 3)
        assert (forks([later]), len(started)) == (["ran 2"], 3)
    assert set(multiprocessing.active_children()) <= others


def test_the_text_is_marked_as_a_prediction_and_shows_the_defaults(plan):
    text = str(plan)
    assert text.startswith("memprof: Does not fit one GPU of 2.00 GiB. (a prediction")
    for words in ("defaults", "batch-size 8", "float32 [8, 8, 1024, 1024]", "host RAM"):
        assert words in text
    assert ("1 way out" if is_older("transformers", "4.41") else "ways out") in text


def test_a_notebook_gets_a_chart_and_no_markup_from_the_user(plan):
    page = plan._repr_html_()
    assert "<svg" in page and "prediction" in page and "--checkpointing" in page
    assert "&lt;b&gt;model" in page and "<b>model" not in page
