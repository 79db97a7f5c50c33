"""The kernels of full-range reductions, against their twins on the host and against NumPy's own arithmetic."""

import numpy as np
import pytest

from pytest_gpucomm import Corruption, Host, Payloads

FLOATS = ["bfloat16", "float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
COUNT, FIRST = 20_011, 2**33 + 3

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def reduction(dtype, ranks, op="sum", **options):
    return Payloads(5, rank=0, size=ranks).full_range_reduction(dtype, 7, op=op, **options)


def terms_of(of, count=COUNT):
    """Each rank's terms. A bfloat16 is the upper half of a float32."""
    rows = np.empty((of.size, count * of.itemsize), np.uint8)
    for rank, row in enumerate(rows):
        of.fill(row, rank=rank, offset=FIRST * of.itemsize)
    if of.dtype == "bfloat16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.view(of.dtype)


def rounded(numbers, dtype):
    if dtype != "bfloat16":
        return numbers.astype(dtype)
    bits = numbers.astype(np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(numbers), np.float32("nan"), nearest)


def in_turn(terms, dtype, op="sum"):
    """Reduce as a ring does, with a rounding after each step."""
    if op == "avg":
        terms = rounded(terms * rounded(np.array([1 / len(terms)]), dtype), dtype)
    result = terms[0]
    for term in terms[1:]:
        result = rounded({"max": np.maximum, "min": np.minimum}.get(op, np.add)(result, term), dtype)
    return result


def bits_of(of, numbers):
    if of.dtype == "bfloat16" and numbers.itemsize == 4:
        return (numbers.view(np.uint32) >> 16).astype(np.uint16)
    return numbers.view(f"u{of.itemsize}")


def holding(of, place, result, skew=None):
    """By default the buffer is aligned as its place in the data is, so that the kernels load whole words."""
    bits = np.ascontiguousarray(bits_of(of, result))
    (buffer := place.alloc(bits.nbytes, FIRST * of.itemsize % 8 if skew is None else skew)).write(bits)
    return buffer


def check(of, place, result, skew=None):
    of.check(holding(of, place, result, skew), offset=FIRST * of.itemsize)


def failure(of, place, result):
    with pytest.raises(Corruption) as caught:
        check(of, place, result)
    return caught.value


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_any_order_passes_and_the_kernels_agree_with_their_twins(gpu_device, dtype):
    for ranks, op in [(1, "sum"), (2, "sum"), (3, "sum"), (9, "sum"), (3, "max"), (2, "min"), (1, "avg"), (3, "avg")]:
        if op == "avg" and dtype in INTEGERS:
            continue
        terms = terms_of(of := reduction(dtype, ranks, op))
        for skew, order in (None, 1), (1, -1):
            of.fill(buffer := holding(of, gpu_device, terms[0], skew), rank=ranks - 1, offset=FIRST * of.itemsize)
            assert buffer.read() == bits_of(of, terms[-1]).tobytes()
            check(of, gpu_device, result := in_turn(terms[::order], dtype, op), skew)
        assert of.digest(holding(of, gpu_device, result)) == of.digest(holding(of, Host(), result))
        wrong = np.where(np.arange(COUNT) % 2, np.roll(bits_of(of, result), 1), bits_of(of, result) + 2)
        assert failure(of, gpu_device, wrong).wrong_bytes == failure(of, Host(), wrong).wrong_bytes


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_of_two_terms_has_one_answer(gpu_device, dtype):
    terms = terms_of(of := reduction(dtype, 2))
    result = in_turn(terms, dtype)
    is_normal = (np.isfinite(result) & (abs(np.vstack([terms, result])) >= np.finfo(terms.dtype).tiny)).all(axis=0)
    assert is_normal.mean() > 0.7
    for neighbours in bits_of(of, result) + is_normal, bits_of(of, result) - is_normal:
        assert failure(of, gpu_device, neighbours).wrong_bytes == is_normal.sum() * of.itemsize


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_average_and_a_sum_of_many_terms_may_be_made_in_a_tree_or_in_a_wider_dtype(gpu_device, dtype):
    terms = terms_of(of := reduction(dtype, 16))
    in_pairs = terms
    while len(in_pairs) > 1:
        in_pairs = rounded(in_pairs[::2] + in_pairs[1::2], dtype)
    check(of, gpu_device, in_pairs[0])
    check(of, gpu_device, rounded(terms.sum(axis=0, dtype=np.longdouble), dtype))
    check(reduction(dtype, 16, "avg"), gpu_device, rounded(in_pairs[0] / 16, dtype))


def test_a_digest_shows_one_other_bit_but_not_another_zero_or_nan(gpu_device):
    of, result = reduction("float32", 3), np.array([0.0, np.nan, 1.5] * 999, np.float32)
    alike, other = np.where(result == 1.5, result, -result), result.copy()
    other[-1] = np.nextafter(other[-1], np.float32(2))
    first, second, third = (of.digest(holding(of, gpu_device, each)) for each in (result, alike, other))
    assert first == second != third


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_terms_have_every_kind_of_float(dtype):
    (terms,) = terms_of(reduction(dtype, 1))
    smallest = np.finfo(terms.dtype).smallest_normal
    kinds = np.isnan(terms), terms == np.inf, terms == -np.inf, (terms != 0) & (abs(terms) < smallest)
    assert all(kind.any() for kind in kinds) and set(np.signbit(terms[terms == 0])) == {False, True}
    bits = bits_of(reduction(dtype, 1), terms)[-FIRST % 16 :][: COUNT // 32 * 16]
    vectors = bits.reshape(-1, 32 // bits.itemsize)
    ones = np.iinfo(vectors.dtype).max
    assert all((vectors == sentinel).all(axis=1).any() for sentinel in (ones, ones // 2 + 1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_no_integer_sum_overflows(dtype):
    terms = terms_of(reduction(dtype, 5)).astype(object)
    assert np.iinfo(dtype).min <= np.minimum(terms, 0).sum(axis=0).min()
    assert np.maximum(terms, 0).sum(axis=0).max() <= np.iinfo(dtype).max
    assert (terms.min(), terms.max()) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


def test_subnormals_may_be_flushed(gpu_device):
    def flushed(numbers):
        return np.where(abs(numbers) < np.finfo(np.float32).smallest_normal, np.float32(0), numbers)

    for op in "sum", "max":
        of = reduction("float32", 2, op)
        check(of, gpu_device, flushed(in_turn(flushed(terms_of(of)), "float32", op)))
        check(of, gpu_device, flushed(in_turn(terms_of(of), "float32", op)))
    for of in reduction("float32", 5), reduction("float32", 5, "avg"):
        check(of, gpu_device, flushed(in_turn(flushed(terms_of(of)), "float32", of.op)))


def test_a_promise_of_float32_accepts_a_sum_in_float32(gpu_device):
    of = reduction("bfloat16", 4, accumulate="float32")
    check(of, gpu_device, rounded(in_turn(terms_of(of), "float32"), "bfloat16"))


def with_an_old_term(terms):
    terms[1] = terms_of(reduction("float16", 3, "avg").in_round(6))[1]
    return in_turn(terms, "float16", "avg")


def truncated(terms):
    exact = terms.sum(axis=0)
    return np.where(np.isfinite(rounded(exact, "bfloat16")), (exact.view(np.uint32) & 0xFFFF0000).view("f4"), exact)


@pytest.mark.parametrize(
    ("of", "mistake", "sentence"),
    [
        (reduction("uint64", 2, "max"), lambda terms: terms.view("i8").max(axis=0), "compared as signed"),
        (
            reduction("bfloat16", 4, accumulate="float32"),
            lambda terms: in_turn(terms, "bfloat16"),
            "summed in bfloat16",
        ),
        (reduction("float32", 2), lambda terms: np.nan_to_num(terms.sum(axis=0)), "NaN or infinity became a finite"),
        (reduction("float32", 3), lambda terms: terms[0] + terms[2], "rank 1 was left out"),
        (reduction("float32", 2, "avg"), lambda terms: terms.sum(axis=0), "the sum in place of the avg"),
        (reduction("bfloat16", 2), truncated, "not rounded to the nearest number"),
        (reduction("int64", 2), lambda terms: terms.sum(axis=0).astype("i4").astype("i8"), "only the lower 32 bits"),
        (
            reduction("int64", 2),
            lambda terms: terms.view("u4").sum(axis=0, dtype="u4"),
            "the carry out of the lower 32",
        ),
        (reduction("int64", 2), lambda terms: terms.sum(axis=0, dtype="f8").astype("i8"), "summed in float64"),
        (reduction("float32", 3, "avg"), lambda terms: terms.sum(axis=0) / 4, "divided by 4"),
        (reduction("int8", 3, "min"), lambda terms: terms.view("u1").min(axis=0), "compared as unsigned"),
        (reduction("float32", 2, "max"), lambda terms: terms.view("i4").max(axis=0), "compared as integers"),
        (reduction("float32", 2), lambda terms: rounded(terms.sum(axis=0), "bfloat16"), "summed in bfloat16"),
        (reduction("float64", 3), lambda terms: in_turn(terms, "float32").astype("f8"), "summed in float32"),
        (reduction("int32", 3), lambda terms: terms.sum(axis=0, dtype="i4") + terms[2], "rank 2 was counted twice"),
        (reduction("float16", 3, "avg"), lambda terms: np.full_like(terms[0], 65535, "u2"), "the poison is still"),
        (reduction("float32", 2), lambda terms: terms[0] * np.nan, "NaN or infinity in place of the result"),
        (reduction("float16", 3, "avg"), with_an_old_term, "the term of rank 1 is from round 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(gpu_device, of, mistake, sentence):
    assert sentence in str(failure(of, gpu_device, mistake(terms_of(of))))


def test_a_rare_mistake_is_named_from_elements_that_lie_far_apart(gpu_device):
    terms = terms_of(of := reduction("int32", 2), 200_000)
    result = terms.sum(axis=0, dtype="i4")
    lost = np.flatnonzero(terms[1])[::30_000]
    result[lost] = terms[0, lost]
    assert f"rank 1 was left out: element {lost[0]} is {result[lost[0]]}" in str(failure(of, gpu_device, result))
