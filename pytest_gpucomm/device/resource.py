"""The lifetime of memory and handles that the driver gave us."""

import weakref
from collections.abc import Callable
from typing import Any

Release = Callable[[], object]


class Resource:
    """Memory or a handle that stays alive while anything refers to it, unless it is released sooner.

    When the last reference goes, `release` is only appended to `dropped`, and the GPU calls it at its next
    synchronisation. Freeing memory synchronises the GPU, so doing that during garbage collection could hide a race.
    """

    def __init__(self, release: Release, dropped: list[Release], detail: Any = None) -> None:
        self._release = release
        self._on_drop = weakref.finalize(self, dropped.append, release)
        self.detail = detail  # The allocator keeps here what it needs to share or free the memory.
        self.exports = 0  # the number of current shares of this memory with other processes
        self.exposed = False  # whether the test may have changed the bytes, through `Buffer.array` or `Buffer.write`

    @property
    def alive(self) -> bool:
        return self._on_drop.alive

    def release(self) -> None:
        if self._on_drop.detach():
            self._release()
