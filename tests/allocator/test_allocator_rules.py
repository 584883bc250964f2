import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memprof.allocator import CachingAllocator, OutOfMemory, rounded
from memprof.allocator.snapshots import rewind

MIB = 1 << 20


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_a_first_request_is_rounded(requested, allocated, reserved):
    model = CachingAllocator()
    model.malloc(requested)
    assert (model.requested, model.allocated, model.reserved) == (requested, allocated, reserved)


@pytest.mark.parametrize("elsewhere", [{"stream": 7}, {"pool_id": (0, 1)}])
def test_a_cached_block_serves_only_its_own_stream_and_pool(elsewhere):
    model = CachingAllocator()
    model.free(model.malloc(30 * MIB, **elsewhere))
    model.malloc(30 * MIB)
    model.malloc(30 * MIB, **elsewhere)
    assert model.reserved == 60 * MIB


def test_a_full_device_releases_the_cache_and_retries():
    model = CachingAllocator(capacity=50 * MIB)
    model.free(model.malloc(30 * MIB))
    model.malloc(40 * MIB)
    assert (model.reserved, model.retries, model.ooms) == (40 * MIB, 1, 0)


def fragmented(**options):
    model = CachingAllocator(capacity=100 * MIB, **options)
    model.free(model.malloc(100 * MIB))
    first, _, last = (model.malloc(size * MIB) for size in (40, 20, 40))
    model.free(first)
    model.free(last)
    return model


def test_a_split_segment_cannot_be_released():
    model = fragmented()
    with pytest.raises(OutOfMemory):
        model.malloc(60 * MIB)
    assert (model.allocated, model.reserved) == (20 * MIB, 100 * MIB)
    assert (model.largest_free_block, model.retries, model.ooms) == (40 * MIB, 1, 1)


def test_expandable_segments_release_the_pages_around_a_block():
    model = fragmented(expandable=True)
    model.malloc(60 * MIB)
    assert (model.allocated, model.reserved, model.retries) == (80 * MIB, 80 * MIB, 1)


def test_resetting_peaks_starts_them_from_the_present():
    model = CachingAllocator()
    model.malloc(100)
    model.free(model.malloc(30 * MIB))
    model.empty_cache()
    assert model.peak_reserved == 32 * MIB
    model.reset_peaks()
    assert (model.peak_requested, model.peak_allocated, model.peak_reserved) == (100, 512, 2 * MIB)


def test_freeing_twice_is_refused():
    model = CachingAllocator()
    block = model.malloc(1)
    model.free(block)
    with pytest.raises(ValueError, match="already free"):
        model.free(block)


sizes = st.integers(1, 2 * MIB) | st.integers(MIB, 60 * MIB) | st.integers(1, 30).map(MIB.__mul__)
mallocs = st.tuples(st.just("malloc"), sizes, st.integers(0, 1))
frees = st.tuples(st.just("free"), st.integers(0, 99), st.none())
programs = st.lists(
    mallocs | frees | st.just(("empty_cache", None, None)), min_size=10, max_size=60
)


def execute(model, live, program):
    """Yields the trace events of each operation."""
    for operation, number, stream in program:
        if operation == "malloc":
            try:
                block = model.malloc(number, stream)
            except OutOfMemory:
                continue
            live.append(block)
            yield {"action": "alloc", "addr": block.address, "size": number, "stream": stream}
        elif operation == "free" and live:
            block = live.pop(number % len(live))
            event = {"action": "free_completed", "addr": block.address, "size": block.requested}
            model.free(block)
            yield event
        else:
            model.empty_cache()


@given(programs, st.booleans(), st.none() | st.integers(20 * MIB, 200 * MIB))
def test_blocks_never_overlap_and_the_counters_add_up(program, expandable, capacity):
    model, live = CachingAllocator(capacity, expandable=expandable), []
    for _ in execute(model, live, program):
        segments = model.segments()
        used = [block for segment in segments for block in segment.used]
        assert used == sorted((block.address, block.size, block.requested) for block in live)
        assert all(a[0] + a[1] <= b[0] for a, b in itertools.pairwise(used))
        assert all(a.address + a.size <= b.address for a, b in itertools.pairwise(segments))
        assert all(0 <= block.size - rounded(block.requested) <= MIB for block in live)
        assert model.blocks == len(live)
        assert model.requested == sum(block.requested for block in live)
        assert model.allocated == sum(block.size for block in live) <= model.peak_allocated
        assert model.reserved == sum(segment.size for segment in segments) <= model.peak_reserved
        assert capacity is None or model.peak_reserved <= capacity
    for block in live:
        model.free(block)
    model.empty_cache()
    assert (model.allocated, model.reserved, model.segments()) == (0, 0, [])


@given(programs, programs)
def test_a_loaded_state_goes_on_as_the_original_does(before, after):
    def model_with_addresses_from(start):
        addresses = itertools.count(start, 1 << 30)
        return CachingAllocator(place=lambda size: next(addresses)), addresses

    original, addresses = model_with_addresses_from(0)
    live = []
    list(execute(original, live, before))
    copy, _ = model_with_addresses_from(next(addresses) + (1 << 30))
    loaded = copy.load(original.segments())
    copied = [loaded[block.address] for block in live]

    assert list(execute(copy, copied, after)) == list(execute(original, live, after))


@given(programs, programs, st.booleans())
def test_rewinding_a_trace_finds_the_state_at_its_start(before, after, expandable):
    actions = ("segment_unmap", "segment_map") if expandable else ("segment_free", "segment_alloc")
    trace, live = [], []

    def log(pool, address, change):
        event = {"addr": address, "size": abs(change), "stream": pool.stream}
        trace.append({"action": actions[change > 0], **event})

    model = CachingAllocator(expandable=expandable, on_reserve=log)
    list(execute(model, live, before))
    start, reserved = model.segments(), model.reserved
    trace.clear()
    for event in execute(model, live, after):
        trace.append(event)

    restored = CachingAllocator(expandable=expandable)
    blocks = restored.load(rewind(model.segments(), trace, expandable))

    assert restored.reserved == reserved
    assert {address: block.requested for address, block in blocks.items()} == {
        address: requested for segment in start for address, _, requested in segment.used
    }
