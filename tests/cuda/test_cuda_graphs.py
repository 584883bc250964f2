"""CUDA graphs: a replay calls no Python, and uses memory that torch does not call allocated."""

import pytest
import torch
from cuda_training import MIB, Job, block, devices_of, problems_of

import memprof

pytestmark = pytest.mark.usefixtures("no_report")


def captured(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        work()
    return graph


def pool_of(graph):
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if s["segment_pool_id"] == graph.pool())


def test_each_replay_of_an_update_is_a_step_and_its_leak_is_named(card, tmp_path):
    job, kept = Job(capturable=True), []
    with memprof.profile(tmp_path) as prof:
        graph = captured(job.step)
        for _ in range(60):
            graph.replay()
            kept.append(block(MIB))

    (leak,) = problems_of(prof)
    device = devices_of(prof)["cuda:0"]
    assert prof.run.to_dict()["steps"] == 62
    assert (leak.kind, leak.holder, leak.bytes_per_step) == ("leak", "kept[*]", MIB)
    assert leak.sites[0].function == "block"
    assert device["graph_pools"] == pool_of(graph)
    assert device["composition"]["parameters"] == sum(p.nbytes for p in job.model.parameters())


def test_graphs_from_before_the_profiler_make_a_step_for_each_round(card, tmp_path):
    job = Job()
    with torch.no_grad():
        graphs = [captured(lambda: job.model(job.batch(8192))) for _ in range(2)]
    with memprof.profile(tmp_path) as prof:
        for _ in range(20):
            for graph in graphs:
                graph.replay()

    assert prof.run.to_dict()["steps"] == 20
    assert devices_of(prof)["cuda:0"]["graph_pools"] == sum(map(pool_of, graphs))


def test_with_the_optimizer_outside_the_graph_its_updates_are_the_steps(card, tmp_path):
    job = Job()
    with memprof.profile(tmp_path) as prof:
        graph = captured(lambda: job.model(job.batch()).sum().backward())
        for _ in range(10):
            graph.replay()
            graph.replay()
            job.optimizer.step()

    assert prof.run.to_dict()["steps"] == 10


def test_a_pool_counts_as_allocated_until_its_graph_is_gone(card, tmp_path):
    job = Job()
    with memprof.profile(tmp_path) as prof:
        graph = captured(lambda: block(300 * MIB))
        job.train(5)
        del graph
        job.train(5)

    peaks = prof.run._analysis.devices[0].series.per_step("peak_allocated")
    assert peaks[3] - peaks[-1] == pytest.approx(300 * MIB, abs=2 * MIB)


@pytest.mark.slow
def test_graph_trees_raise_no_alarm_and_their_pool_is_reported(card, tmp_path):
    job = Job(capturable=True)
    compiled = torch.compile(job.model, backend="cudagraphs", dynamic=False)
    with memprof.profile(tmp_path) as prof:
        for step in range(1, 51):
            torch.compiler.cudagraph_mark_step_begin()
            # A new shape is warmed up and recorded in the middle of the run.
            compiled(job.batch(32768 if step < 30 else 32000)).square().mean().backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
            if step % 20 == 0:
                with torch.no_grad():
                    job.model.eval()(job.batch(16384))
                job.model.train()
    pools = sum(s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))
    torch.compiler.reset()

    device = devices_of(prof)["cuda:0"]
    assert problems_of(prof) == []
    assert device["graph_pools"] == pools > 300 * MIB
    assert pools < device["phases"]["forward"]["end_allocated"] <= device["peak_reserved"]
    assert "their private pools hold" in str(prof.run)


def test_a_graphs_pool_is_not_taken_for_fragmentation(null_gpu, tmp_path):
    null_gpu(capacity=4000 * MIB)
    with pytest.raises(torch.cuda.OutOfMemoryError), memprof.profile(tmp_path) as prof:
        graph = captured(lambda: block(3000 * MIB))
        for _ in range(3):
            graph.replay()
        block(1500 * MIB)

    assert [(f.kind, f.cause) for f in problems_of(prof)] == [("oom", "capacity")]
