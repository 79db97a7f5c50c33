"""Generates the bytes of a payload, in 64-bit words that can each be traced back to their origin.

Each word has a code, `sender << 54 | round << 36 | index`, where `index` is the word's position. The seed gives an odd
multiplier `mul` and an addend `add`. The word is `mix(code * mul + add)` modulo 2**64, where `mix` is an xorshift, a
multiplication and another xorshift. Every step is invertible, so a misplaced word can be decoded to its sender, round
and position.

Random words never give a link or a cache a long run of equal bits. So a sequence may be divided into blocks of equal
length, in which every second block is replaced by a fixed pattern, called a run. The four patterns are all zeros, all
ones, words of zeros and words of ones in turn, and words with alternate bits set. The other blocks keep their random
words, so misplaced data is still recognised. The positions of the runs change with the round.
"""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pytest_gpucomm.device.kernel import Bytes

INDEX_BITS, ROUND_BITS, SENDER_BITS = 36, 18, 10
MAX_BYTES = 8 << INDEX_BITS
# Poison is the data XORed with this mask. It inverts four bits of each byte, so poison never looks like a bit flip.
POISON = 0x5A5A5A5A5A5A5A5A

_WORD = 2**64
_MIX = 0xD6E8FEB86659FD93
_UNMIX = pow(_MIX, -1, _WORD)
_RUNS = np.array(
    [[0, 0], [_WORD - 1] * 2, [0, _WORD - 1], [_WORD // 3, _WORD // 3 * 2]], np.uint64
)  # even and odd words
_KEPT_BYTES = 5 << 20
_CHUNK_WORDS = 16384  # the working arrays stay in the processor's cache
_CHUNK_BYTES = 8 * (_CHUNK_WORDS - 2)  # a multiple of 16, with spare words for a chunk that starts inside a word


class ByteSequence(NamedTuple):
    """The bytes of one payload, computed on demand. The kernels take these fields as arguments, in this order."""

    mul: int
    add: int
    flip: int = 0  # Every word is XORed with this mask, such as POISON. Its eight bytes must be equal.
    run_bits: int = 0  # A run has 2**run_bits words. With 0 there are no runs.

    def chunks(self, offset: int, nbytes: int) -> Iterator[tuple[int, Bytes]]:
        """Yield the `nbytes` that start at `offset` in chunks, as pairs of a position relative to `offset` and a chunk.

        A chunk is valid only until the next chunk is requested, because the chunks may share their memory.
        """
        if nbytes > _KEPT_BYTES:
            yield from self._generated(offset, nbytes)
            return
        kept = _kept(self._replace(flip=0), offset, nbytes)
        for done in range(0, nbytes, _CHUNK_BYTES):
            piece = kept[done : done + _CHUNK_BYTES]
            yield done, piece ^ np.uint8(self.flip & 0xFF) if self.flip else piece

    def _generated(self, offset: int, nbytes: int) -> Iterator[tuple[int, Bytes]]:
        count = min(_CHUNK_WORDS, nbytes // 8 + 2)
        words, spare, steps = np.empty(count, np.uint64), np.empty(count, np.uint64), _steps(self.mul)[:count]
        for done in range(0, nbytes, _CHUNK_BYTES):
            index, skew = divmod(offset + done, 8)
            np.add(steps, np.uint64((index * self.mul + self.add) % _WORD), out=words)
            words ^= np.right_shift(words, 32, out=spare)
            words *= np.uint64(_MIX)
            words ^= np.right_shift(words, 32, out=spare)
            if self.run_bits:
                indices = np.arange(index, index + count)
                blocks = (indices >> self.run_bits) + (self.add >> INDEX_BITS)
                np.copyto(words, _RUNS[blocks >> 1 & 3, indices & 1], where=blocks & 1 == 1)
            if self.flip:
                words ^= np.uint64(self.flip)
            yield done, words.view(np.uint8)[skew : skew + min(_CHUNK_BYTES, nbytes - done)]

    def bytes(self, offset: int, nbytes: int) -> Bytes:
        out = np.empty(nbytes, np.uint8)
        for done, piece in self._generated(offset, nbytes):
            out[done : done + piece.size] = piece
        return out

    @property
    def poison(self) -> "ByteSequence":
        return self._replace(flip=self.flip ^ POISON)


ZEROS = ByteSequence(0, 0)


class Identity(NamedTuple):
    seed: int
    sender: int
    round: int

    def sequence(self) -> ByteSequence:
        epoch, round = divmod(self.round, 1 << ROUND_BITS)
        mul, add = _key(self.seed, epoch)
        return ByteSequence(mul, (((self.sender << ROUND_BITS | round) << INDEX_BITS) * mul + add) % _WORD)

    def decode(self, word: int) -> tuple["Identity", int]:
        """Return the identity of the payload that contains `word`, and the word's byte offset in that payload.

        Every 64-bit value decodes to some sender, round and offset, so the caller must confirm the result with further
        bytes.
        """
        epoch = self.round >> ROUND_BITS
        mul, add = _key(self.seed, epoch)
        word = (word ^ word >> 32) * _UNMIX % _WORD
        code = ((word ^ word >> 32) - add) * pow(mul, -1, _WORD) % _WORD
        rest, index = divmod(code, 1 << INDEX_BITS)
        sender, round = divmod(rest, 1 << ROUND_BITS)
        return Identity(self.seed, sender, epoch << ROUND_BITS | round), 8 * index


def digest(*parts: object) -> int:
    """Return a 128-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest(), "little")


@lru_cache(maxsize=2)
def _kept(sequence: ByteSequence, offset: int, nbytes: int) -> Bytes:
    """Return the bytes from a cache: a transfer needs them to fill, to poison, and to check both ends."""
    return sequence.bytes(offset, nbytes)


@lru_cache(maxsize=64)
def _key(seed: int, epoch: int) -> tuple[int, int]:
    mul, add = divmod(digest(seed, epoch), _WORD)
    return mul | 1, add


@lru_cache(maxsize=4)
def _steps(mul: int) -> "np.ndarray[tuple[int], np.dtype[np.uint64]]":
    return np.arange(_CHUNK_WORDS, dtype=np.uint64) * np.uint64(mul)
