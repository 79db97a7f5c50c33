"""The NumPy versions ("twins") of the kernels in `kernels.cu`, which run on host memory and on simulated GPUs.

Each twin works through its buffer in chunks, so the twin's temporary memory does not grow with the buffer.
"""

import numpy as np

from pytest_gpucomm.device.kernel import Memory, kernels_in
from pytest_gpucomm.device.kernels import GUARD, guard_bytes, write_guards
from pytest_gpucomm.payload.sequence import ByteSequence

# A kernel reports the first offset that it finds as `ALL_BITS - offset`. The maximum over all blocks then gives the
# lowest offset, and 0 means that nothing was found.
ALL_BITS = 2**64 - 1
PIECE_WORDS = 6  # the number of 64-bit fields in the `Piece` struct of kernels.cu

_kernel = kernels_in("pytest_gpucomm.payload")


@_kernel
def fill(memory: Memory, *args: int) -> None:
    buffer, nbytes, mul, add, flip, run_bits, offset = args
    out = memory(buffer, nbytes)
    for at, piece in ByteSequence(mul, add, flip, run_bits).chunks(offset, nbytes):
        out[at : at + piece.size] = piece


@_kernel
def check(memory: Memory, *args: int) -> None:
    output, buffer, nbytes, mul, add, flip, run_bits, offset, before, after = args
    found = memory(buffer, nbytes)
    compared = wrong = first = stop = guards = 0
    for at, piece in ByteSequence(mul, add, flip, run_bits).chunks(offset, nbytes):
        differs = found[at : at + piece.size] != piece
        compared += piece.size
        if count := int(np.count_nonzero(differs)):
            wrong += count
            first = first or ALL_BITS - at - int(differs.argmax())
            stop = at + differs.tobytes().rindex(1) + 1
    if before:
        guards = _wrong_guards(memory, buffer, nbytes, before, after)
    memory(output, 40).view(np.uint64)[:] = compared, wrong, first, stop, guards


@_kernel
def find_match(memory: Memory, *args: int) -> None:
    output, buffer, nbytes, mul, add, flip, run_bits, offset = args
    head = -buffer % 16
    found = memory(buffer, nbytes)
    for done, piece in ByteSequence(mul, add, flip, run_bits).chunks(offset + head, max(0, nbytes - head) // 16 * 16):
        at = head + done
        same = found[at : at + piece.size].view(np.uint64) == piece.view(np.uint64)
        if (vectors := same[::2] & same[1::2]).any():
            memory(output, 8).view(np.uint64)[0] = ALL_BITS - at - 16 * int(vectors.argmax())
            return


@_kernel
def prepare_pieces(memory: Memory, *args: int) -> None:
    table, count, buffer, mul, add, flip, run_bits, before, after = args
    assert write_guards.twin
    for start, offset, nbytes, *_ in _rows(memory, table, count).tolist():
        memory(buffer + start, nbytes)[:] = ByteSequence(mul, add, flip, run_bits).bytes(offset, nbytes)
        write_guards.twin(memory, buffer + start, nbytes, before, after)


@_kernel
def check_pieces(memory: Memory, *args: int) -> None:
    table, count, buffer, mul, add, flip, run_bits, before, after = args
    for row in _rows(memory, table, count):
        start, offset, nbytes = row[:3].tolist()
        differs = memory(buffer + start, nbytes) != ByteSequence(mul, add, flip, run_bits).bytes(offset, nbytes)
        guards = _wrong_guards(memory, buffer + start, nbytes, before, after)
        row[3:] = differs.size, np.count_nonzero(differs), guards


def _rows(memory: Memory, table: int, count: int) -> "np.ndarray[tuple[int, int], np.dtype[np.int64]]":
    return memory(table, count * PIECE_WORDS * 8).view(np.int64).reshape(count, PIECE_WORDS)


def _wrong_guards(memory: Memory, buffer: int, nbytes: int, before: int, after: int) -> int:
    under = np.count_nonzero(memory(buffer - GUARD, GUARD)[::-1] != guard_bytes(before))
    return int(under + np.count_nonzero(memory(buffer + nbytes, GUARD) != guard_bytes(after)))
