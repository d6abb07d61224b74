"""PyTorch's caching allocator, reduced to what decides how much memory stays reserved.

The rules are those of `c10/cuda/CUDACachingAllocator.cpp` without expandable segments: the smallest free
block that is large enough is split, and a segment returns to the driver only when all of it is free.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

_MIB = 1 << 20
_SMALL_BYTES = _MIB  # tensors up to this size come from a pool of their own, too small to matter
_SHARED_BELOW_BYTES = 10 * _MIB
_SHARED_SEGMENT_BYTES = 20 * _MIB
_ROUNDING_BYTES = 2 * _MIB

Block = tuple[int, int, int]  # size, segment, offset


class CachingAllocator:
    """One stream's pool of large blocks."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self.allocated_bytes = 0
        self._segments: dict[int, int] = {}
        self._made = 0
        self._free: list[Block] = []
        self._free_starting: dict[tuple[int, int], Block] = {}
        self._free_ending: dict[tuple[int, int], Block] = {}

    def allocate(self, size: int) -> Block | None:
        """A block of at least `size` bytes; `None` for one from the small pool."""
        if size <= _SMALL_BYTES:
            return None
        index = bisect_left(self._free, (size, 0, 0))
        room, segment, offset = self._take(self._free[index]) if index < len(self._free) else self._grow(size)
        if room - size > _SMALL_BYTES:
            self._put((room - size, segment, offset + size))
            room = size
        self.allocated_bytes += room
        return room, segment, offset

    def release(self, blocks: Iterable[Block | None]) -> None:
        """Return blocks to the cache, where each merges with its free neighbours."""
        for size, segment, offset in filter(None, blocks):
            self.allocated_bytes -= size
            start, end = offset, offset + size
            if before := self._free_ending.get((segment, start)):
                start -= self._take(before)[0]
            if after := self._free_starting.get((segment, end)):
                end += self._take(after)[0]
            self._put((end - start, segment, start))

    def empty_cache(self) -> None:
        """Hand back every segment that is wholly free."""
        for block in [block for block in self._free if block[0] == self._segments[block[1]]]:
            self._take(block)
            self.reserved_bytes -= self._segments.pop(block[1])

    def _grow(self, size: int) -> Block:
        rounded = -(-size // _ROUNDING_BYTES) * _ROUNDING_BYTES
        room = _SHARED_SEGMENT_BYTES if size < _SHARED_BELOW_BYTES else rounded
        self._made += 1
        self._segments[self._made] = room
        self.reserved_bytes += room
        return room, self._made, 0

    def _put(self, block: Block) -> None:
        size, segment, offset = block
        insort(self._free, block)
        self._free_starting[segment, offset] = self._free_ending[segment, offset + size] = block

    def _take(self, block: Block) -> Block:
        size, segment, offset = block
        del self._free[bisect_left(self._free, block)]
        del self._free_starting[segment, offset], self._free_ending[segment, offset + size]
        return block
