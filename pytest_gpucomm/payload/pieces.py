"""Thousands of small destinations in one buffer, which one kernel poisons and one kernel checks.

A launch for each destination ("piece") would take far longer than the copies. So the host uploads a table with a row
for each piece, and one block handles each row. The check writes its counts back to the table. Only the smallest and the
largest damaged piece are then diagnosed.
"""

import numpy as np

from pytest_gpucomm.device import Buffer, Kernel
from pytest_gpucomm.device.buffer import alloc_guarded, guard_words
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload import kernels
from pytest_gpucomm.payload.corruption import Corruption
from pytest_gpucomm.payload.payload import Payload, diagnose, payload_sequence
from pytest_gpucomm.payload.scanner import Scanner, SequenceView, Tally
from pytest_gpucomm.payload.sequence import ByteSequence, Identity
from pytest_gpucomm.payload.shapes import Numbers


class Pieces:
    """The destinations of a table from `RandomShapes`. Each must get the payload's bytes from its source offset."""

    def __init__(self, payload: Payload, buffer: Buffer, shapes: Numbers) -> None:
        self._identity = Identity(payload.seed, payload.sender, payload.round)
        self._sequence = payload_sequence(payload)
        self._buffer = buffer
        self._shapes = shapes
        self._guards = next(guard_words), next(guard_words)
        self._table = alloc_guarded(buffer.place, len(shapes) * kernels.PIECE_WORDS * 8)

    def poison(self) -> None:
        """Poison each piece, and write guards on both sides of it."""
        self._run(kernels.prepare_pieces, self._sequence.poison)
        provenance.cleared(self._buffer)

    def find_damage(self) -> list[Corruption]:
        """Check every piece, and record each undamaged piece as a verified transfer.

        Returns:
            The errors of the smallest and the largest damaged piece. The list is empty if no piece is damaged.
        """
        self._run(kernels.check_pieces, self._sequence)
        rows = np.frombuffer(self._table.read(), np.int64).reshape(-1, kernels.PIECE_WORDS)
        _, _, sizes, compared, wrong, wrong_guards = rows.T
        if (compared != self._shapes[:, 2]).any():
            raise RuntimeError(
                f"the check on {self._buffer.place} compared {compared.sum():,} of {sizes.sum():,} bytes"
            )
        whole = wrong + wrong_guards == 0
        if whole.any():
            arrival = next(iter(provenance.arrivals(self._buffer)), None)
            ledger.current.passed_many(sizes[whole].tolist(), arrival)
        damaged = sorted(rows[~whole].tolist(), key=lambda row: row[2])
        # The smallest piece shows the size at which the fault begins. The largest piece gives the best diagnosis.
        failures = [self._diagnose(*row) for row in damaged[:1] + damaged[1:][-1:]]
        provenance.delivered(self._buffer, None)
        for failure in failures:
            failure.add_note(f"{len(damaged):,} of {len(rows):,} pieces were damaged")
        return failures

    def _run(self, kernel: Kernel, sequence: ByteSequence) -> None:
        rows = np.zeros((len(self._shapes), kernels.PIECE_WORDS), np.int64)
        rows[:, :3] = self._shapes
        place = self._buffer.place
        place.write(self._table.ptr, rows.reshape(-1).view(np.uint8))
        place.run(kernel, len(rows), (self._table.ptr, len(rows), self._buffer.ptr, *sequence, *self._guards), None)

    def _diagnose(self, start: int, source: int, size: int, _: int, wrong: int, wrong_guards: int) -> Corruption:
        piece = self._buffer[start : start + size]
        piece.guards = self._guards
        scanner, expected = Scanner(piece, None), SequenceView(self._sequence, source)
        again = scanner.compare(expected, 0, size)  # Bytes that merely arrived late are correct by now.
        extent = (again.start, again.stop) if again.wrong else (0, size)
        corruption = diagnose(scanner, self._identity, expected, Tally(wrong, *extent, wrong_guards))
        corruption.add_note(f"this piece went from offset {source:,} of the source to {start:,} of the destination")
        return corruption
