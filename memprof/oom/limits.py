"""How full is too full, and what a process holds on a GPU outside PyTorch's allocator."""

from memprof.common.units import GIB, MIB

TYPICAL_CONTEXT = 512 * MIB  # CUDA's context and its libraries: what plans count on
# A bare context with lazy loading, as nvidia-smi shows it on an RTX 3090. Only a job that fails
# even with this is called too big.
SMALLEST_CONTEXT = 256 * MIB
LARGEST_CONTEXT = 3 * GIB // 2  # beyond this, memory outside the allocator is someone else's
NCCL_BUFFERS = 512 * MIB

# Shares of a device. They differ in what is counted, and against what.
TIGHT = 0.9  # a prediction with the context and NCCL, of the capacity
FULL_OF_TENSORS = 0.85  # live tensors and the failed request, of the capacity
NEAR_USABLE = 0.9  # a measured peak, of what the context and other processes leave
FULLER_THAN_PEERS = 0.8  # the same, before an imbalance between devices matters


def overhead(gpus: int) -> int:
    """What a process holds on its card outside PyTorch's allocator."""
    return TYPICAL_CONTEXT + (NCCL_BUFFERS if gpus > 1 else 0)


def safe_room(capacity: int, gpus: int) -> int:
    """A job that needs more than this from the allocator is tight."""
    return int(TIGHT * capacity) - overhead(gpus)


def fit_verdict(size: float, capacity: int, gpus: int) -> str:
    if size > capacity - overhead(gpus):
        return "too much"
    return "tight" if size > safe_room(capacity, gpus) else "fits"
