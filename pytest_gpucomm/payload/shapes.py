"""Random sizes and offsets, concentrated near powers of two, where copy engines and drivers change their method."""

import numpy as np
import numpy.typing as npt

from pytest_gpucomm.device.kernels import GUARD
from pytest_gpucomm.units import MiB

PAGE = 2 * MiB  # the largest page of GPU memory

Numbers = npt.NDArray[np.int64]

_NEAR = [0, 0, 0, 0, -1, 1, -1, 1, -2, 2, -3, 3, -4, 4, -8, 8, -15, 15, -16, 16]  # distances from a round number


class RandomShapes:
    """A source of sizes and offsets. Equal seeds give equal ones, on every rank."""

    def __init__(self, *seed: int) -> None:
        self._random = np.random.default_rng([each % 2**64 for each in seed])

    def sizes(self, count: int, smallest: int, largest: int) -> Numbers:
        """Return log-uniform sizes, of which a third are moved to a power of two or next to one."""
        # The sampling is stratified, so that even a few sizes cover the range without a wide gap.
        fractions = (self._random.permutation(count) + self._random.random(count)) / count
        exact = smallest * ((largest + 1) / smallest) ** fractions
        rounded = 2 ** np.log2(exact).round() + self._random.choice(_NEAR, count)
        sizes: Numbers = np.where(self._random.random(count) < 1 / 3, rounded, exact).astype(np.int64)
        return sizes.clip(smallest, largest)

    def offsets(self, sizes: Numbers, start: int, stop: int) -> Numbers:
        """Return an offset for each size, such that each piece lies between `start` and `stop`. Pieces may overlap.

        Alignment is measured from offset 0, and not from `start`.
        """
        widths = np.minimum(sizes + self.sizes(sizes.size, 1, 2 * PAGE), stop - start)
        starts = self._random.integers(start, stop - widths + 1)
        return self._within(sizes, starts, starts + widths)

    def table(self, count: int, largest: int, span: int) -> Numbers:
        """Return rows of destination offset, source offset and size, for copies between two buffers of `span` bytes.

        Each destination has room for its own guards on both sides.
        """
        sizes = self.sizes(count, 1, largest)
        # Every seed must include the largest size. Otherwise a run could have a smaller largest size than its
        # baseline, and `gpucomm compare` would report that the larger size no longer passes.
        sizes[sizes.argmax()] = largest
        spare = (span - int(sizes.sum())) // count
        assert spare >= 2 * GUARD, "the pieces do not fit"
        stops = np.cumsum(sizes + spare)
        targets = self._within(sizes, stops - sizes - spare + GUARD, stops - GUARD)
        return np.column_stack([targets, self.offsets(sizes, 0, span), sizes])

    def _within(self, sizes: Numbers, starts: Numbers, stops: Numbers) -> Numbers:
        """Return an offset for each piece, such that the piece lies in its own range from `starts` to `stops`.

        The boundary is the most aligned offset in the range. With equal probability, a piece lies anywhere in the
        range, starts near the boundary, ends near the boundary, or crosses the boundary.
        """
        count = sizes.size
        bits = np.log2(starts ^ stops).astype(np.int64)
        roundest, near = stops >> bits << bits, self._random.choice(_NEAR, count)
        choices = [
            self._random.integers(starts, stops - sizes + 1),
            roundest + near,
            roundest - sizes + near,
            roundest - self._random.integers(1, np.maximum(sizes, 2)),
        ]
        offsets: Numbers = np.choose(self._random.integers(len(choices), size=count), choices)
        return offsets.clip(starts, stops - sizes)
