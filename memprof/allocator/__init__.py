"""A model of PyTorch's CUDA caching allocator."""

from memprof.allocator.blocks import Block, Segment, rounded, segment_size
from memprof.allocator.caching import CachingAllocator, OutOfMemory

__all__ = ["Block", "CachingAllocator", "OutOfMemory", "Segment", "rounded", "segment_size"]
