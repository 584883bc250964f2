"""One GPU's allocator, as torch's statistics, snapshots and error messages show it."""

import collections
import time
import uuid

from memprof.allocator import CachingAllocator, rounded, segment_size
from memprof.allocator.blocks import DEFAULT_POOL, MIB, UNMAPPED, USED

CONTEXT = 416 * MIB
POOLS = ("all", "small_pool", "large_pool")
COUNTED = ("allocation", "allocated_bytes", "requested_bytes", "segment", "reserved_bytes")


class Counter:
    __slots__ = ("current", "peak", "allocated", "freed")

    def __init__(self):
        self.current = self.peak = self.allocated = self.freed = 0

    def add(self, change):
        self.current += change
        if change < 0:
            self.freed -= change
        else:
            self.allocated += change
            if self.current > self.peak:
                self.peak = self.current

    def as_dict(self):
        return {
            "current": self.current,
            "peak": self.peak,
            "allocated": self.allocated,
            "freed": self.freed,
        }


class Device:
    """`capacity` is what the allocator can get: the context and other processes come on top."""

    def __init__(self, index, capacity, others, expandable):
        self.index = index
        self.name = "Stand-in GPU"
        self.uuid = uuid.uuid5(uuid.NAMESPACE_OID, f"stand-in {index}")
        self.others = others
        self.context = min(CONTEXT, capacity // 32)  # to scale, on a tiny device
        self.total_memory = capacity + self.context + others
        self.has_context = False
        self.fraction = None
        self.pool_id = DEFAULT_POOL
        self.model = CachingAllocator(capacity, expandable=expandable, on_reserve=self._reserved)
        self.trace = None  # a deque while history is on
        self.frames = {}  # by address, of the blocks that were allocated while it was
        self._counters = {name: [Counter() for _ in POOLS] for name in COUNTED}
        self._pools = set()

    @property
    def own(self):
        return self.model.reserved + self.context * self.has_context

    @property
    def free_memory(self):
        return self.total_memory - self.others - self.own

    @property
    def limit(self):
        return int(self.total_memory * (1 if self.fraction is None else self.fraction))

    def set_fraction(self, fraction):
        self.has_context, self.fraction = True, fraction
        self.model.capacity = min(self.limit, self.total_memory - self.others - self.context)

    def malloc(self, size, frames=()):
        self.has_context = True
        block = self.model.malloc(size, pool_id=self.pool_id)
        self._count(block, 1)
        if frames:
            self.frames[block.address] = frames
        self._log("alloc", frames, addr=block.address, size=size)
        return block

    def free(self, block):
        frames = self.frames.pop(block.address, ())
        self._log("free_requested", frames, addr=block.address, size=block.requested)
        self._log("free_completed", frames, addr=block.address, size=block.requested)
        self._count(block, -1)
        self.model.free(block)

    def reset_peaks(self):
        for counters in self._counters.values():
            for counter in counters:
                counter.peak = counter.current

    def reset_accumulated(self):
        self.model.retries = self.model.ooms = 0
        for counters in self._counters.values():
            for counter in counters:
                counter.allocated = counter.freed = 0

    def record_history(self, entries):
        self.trace = collections.deque(self.trace or (), entries) if entries else None

    def stats(self, native):
        """Inactive split blocks have a present figure only."""
        counters = {
            **self._counters,
            "active": self._counters["allocation"],
            "active_bytes": self._counters["allocated_bytes"],
            **self._inactive_splits(),
        }
        nothing = Counter()
        stats = {
            "num_alloc_retries": self.model.retries * native,
            "num_ooms": self.model.ooms * native,
            "max_split_size": -1,
            "oversize_allocations": nothing.as_dict(),
            "oversize_segments": nothing.as_dict(),
        }
        for name, by_pool in counters.items():
            if not native:
                only = Counter()
                if name in ("allocated_bytes", "active_bytes", "reserved_bytes"):
                    only.current, only.peak = by_pool[0].current, by_pool[0].peak
                by_pool = [only, nothing, nothing]
            stats[name] = {pool: c.as_dict() for pool, c in zip(POOLS, by_pool, strict=True)}
        return stats

    def segments(self):
        entries = []
        for pool in self._pools:
            for head in pool.heads.values():
                run = []
                for block in [*head.onwards(), None]:
                    if block is not None and block.state != UNMAPPED:
                        run.append(block)
                    elif run:
                        entries.append(self._segment_entry(run))
                        run = []
        return sorted(entries, key=lambda entry: entry["address"])

    def refuse(self, size, frames):
        """The error's text, and what an out-of-memory observer is told."""
        free, wanted = self.free_memory, segment_size(size)
        self._log("oom", frames, device_free=free, size=rounded(size))
        unused = self.model.reserved - self.model.allocated
        text = (
            f"CUDA out of memory. Tried to allocate {_size(wanted)}. GPU {self.index} has a total "
            f"capacity of {_size(self.total_memory)} of which {_size(free)} is free. "
            + (f"Process 4242 has {_size(self.others)} memory in use. " if self.others else "")
            + f"Including non-PyTorch memory, this process has {_size(self.own)} memory in use. "
            + ("" if self.fraction is None else f"{_size(self.limit)} allowed; ")
            + f"Of the allocated memory {_size(self.model.allocated)} is allocated by PyTorch, "
            f"and {_size(unused)} is reserved by PyTorch but unallocated. If reserved but "
            "unallocated memory is large try setting "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
        )
        return text, (self.index, wanted, self.limit, free)

    def _count(self, block, sign):
        counters = self._counters
        for at in (0, 1 if block.pool.small else 2):
            counters["allocation"][at].add(sign)
            counters["allocated_bytes"][at].add(sign * block.size)
            counters["requested_bytes"][at].add(sign * block.requested)

    def _reserved(self, pool, address, change):
        self._pools.add(pool)
        for at in (0, 1 if pool.small else 2):
            self._counters["reserved_bytes"][at].add(change)
            self._counters["segment"][at].add(1 if change > 0 else -1)
        actions = ("unmap", "map") if self.model.expandable else ("free", "alloc")
        self._log(f"segment_{actions[change > 0]}", (), addr=address, size=abs(change))

    def _inactive_splits(self):
        blocks, sizes = [Counter() for _ in POOLS], [Counter() for _ in POOLS]
        for pool in () if self.model.expandable else self._pools:
            split = [size for size, _, block in pool.cached if block.before or block.after]
            for at in (0, 1 if pool.small else 2):
                blocks[at].add(len(split))
                sizes[at].add(sum(split))
        return {"inactive_split": blocks, "inactive_split_bytes": sizes}

    def _segment_entry(self, blocks):
        used = [block for block in blocks if block.state == USED]
        pool = blocks[0].pool
        return {
            "device": self.index,
            "address": blocks[0].address,
            "total_size": sum(block.size for block in blocks),
            "allocated_size": sum(block.size for block in used),
            "active_size": sum(block.size for block in used),
            "requested_size": sum(block.requested for block in used),
            "stream": pool.stream,
            "segment_type": "small" if pool.small else "large",
            "segment_pool_id": pool.pool_id,
            "is_expandable": self.model.expandable,
            "frames": [],
            "blocks": [
                {
                    "address": block.address,
                    "size": block.size,
                    "requested_size": block.requested,
                    "state": "active_allocated" if block.state == USED else "inactive",
                    "frames": frame_entries(self.frames.get(block.address, ())),
                }
                for block in blocks
            ],
        }

    def _log(self, action, frames, **details):
        if self.trace is not None:
            moment = time.time_ns() // 1000
            event = {"action": action, **details, "stream": 0, "time_us": moment, "frames": frames}
            self.trace.append(event)


def frame_entries(frames):
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames]


def _size(count):
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count > scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count} bytes"
