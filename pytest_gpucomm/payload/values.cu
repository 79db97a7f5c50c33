// Kernels that generate a reduction's inputs (its terms) from the whole range of a dtype, and check the result.
// values.py has their NumPy versions. It also explains how the terms are made, and the bound on a sum's error.
typedef unsigned long long u64;
typedef unsigned char u8;

constexpr int OUTPUT_WORDS = 6, SENDER_SHIFT = 54, BLOCK = 64, RUN = 4;
constexpr u64 SHARED_INDEX = 1ull << 35;
constexpr double SCALE = 1.0 / 2048;
enum Op : u64 { SUM, MAX, MIN, AVG };

struct Values {
  u64 mul, add, itemsize, mantissa, is_signed, op, ranks, accumulator;
  double growth;
  u64 near, kept, lowest, extension, specials[16];
};

__shared__ u64 specials[16];  // A copy of `Values::specials`, since indexing a kernel parameter is slow.

// One 8-byte word of the data, which is one thread's work at a time.
struct Word {
  const Values& values;
  u64 index, code, shared;

  __device__ Word(const Values& values, u64 index)
      : values(values), index(index), code(index * values.mul + values.add), shared(random(SHARED_INDEX)) {}

  __device__ u64 random(u64 distance) const {
    u64 x = code + distance * values.mul;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    return x ^ x >> 32;
  }

  __device__ u64 terms(unsigned rank, bool is_integer_sum = false) const {
    u64 own = random((u64)rank << SENDER_SHIFT), terms = own ^ (own ^ shared) & (shared & 8 ? values.near : 0);
    bool is_mixed = (shared & 7) == 7, is_in_run = index % BLOCK >= BLOCK - RUN;
    unsigned block = index / BLOCK + (values.add >> 56);
    unsigned choice = is_in_run ? block >> rank % 2 * 4 : (unsigned)own >> 1;
    if (is_in_run | is_mixed & (own & 1)) terms = specials[choice & 15];
    if (!is_integer_sum) return terms;
    u64 narrowed = terms & values.kept | (terms >> 8 * values.itemsize - 1 & values.lowest) * values.extension;
    return !(is_in_run | is_mixed) ? narrowed : __umulhi(shared >> 32, values.ranks) == rank ? terms : 0;
  }
};

template <bool IS_WIDE> struct Registers { typedef unsigned Bits; typedef float Real; };
template <> struct Registers<true> { typedef u64 Bits; typedef double Real; };

__host__ __device__ constexpr double power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; exponent--) power *= 2;
  for (; exponent < 0; exponent++) power /= 2;
  return power;
}

// A dtype, and the checks of a word's elements, or lanes. MANTISSA is 0 for an integer.
// The conditions use `&` and `|`, because the branches of `&&` and `||` would split a warp in nearly every word.
template <int SIZE, int MANTISSA>
struct Format {
  typedef typename Registers<SIZE == 8>::Bits Bits;
  typedef typename Registers<SIZE == 8>::Real Real;
  static constexpr int LANES = 8 / SIZE;
  static constexpr Bits SIGN = (Bits)1 << 8 * SIZE - 1, ONES = SIGN | SIGN - 1, INFINITE = SIGN - ((Bits)1 << MANTISSA);
  static constexpr int BIAS = MANTISSA ? SIGN - 1 >> MANTISSA + 1 : 1;
  static constexpr double SMALLEST = power_of_two(1 - BIAS), ROUNDOFF = power_of_two(-MANTISSA - 1);
  static constexpr double LARGEST = (2 - 2 * ROUNDOFF) * power_of_two(BIAS);

  __device__ static Bits lane(u64 word, int k) { return word >> 8 * SIZE * k & ONES; }

  __device__ static Real decode(Bits bits) {
    if (SIZE == 8) return __longlong_as_double(bits);
    if (MANTISSA != 10) return __uint_as_float((unsigned)bits << (SIZE == 2 ? 16 : 0));
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"((unsigned short)bits));
    return number;
  }

  // Rounds a sum to the dtype. If `total` is NaN, the result is undefined.
  __device__ static Real rounded(Real total) {
    if (SIZE != 2) return total;
    unsigned bits = __float_as_uint(total);
    if (MANTISSA != 10) return __uint_as_float(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000);
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"((float)total));
    return decode(half);
  }

  __device__ static bool is_subnormal(Real number) { return fabs(number) < (Real)SMALLEST; }

  __device__ static bool equals(Real found, Real total) {
    return total != total ? found != found : found == rounded(total);
  }

  // Calls `add(k, term)` for each rank's term in each lane.
  template <class Add>
  __device__ static void for_each_term(const Word& word, Add add) {
#pragma unroll 1
    for (unsigned rank = 0; rank < (unsigned)word.values.ranks; rank++) {
      u64 terms = word.terms(rank);
#pragma unroll
      for (int k = 0; k < LANES; k++) add(k, lane(terms, k));
    }
  }

  // Returns a bit for each lane in which `is_right(k)` is false. So does each function whose name starts with `wrong`.
  template <class IsRight>
  __device__ static unsigned lanes_unless(IsRight is_right) {
    unsigned wrong = 0;
#pragma unroll
    for (int k = 0; k < LANES; k++) wrong |= is_right(k) ? 0 : 1 << k;
    return wrong;
  }

  __device__ static unsigned wrong_integer_sums(const Word& word, u64 found) {
    u64 signs = word.values.lowest * SIGN, total = 0;
#pragma unroll 1
    for (unsigned rank = 0; rank < (unsigned)word.values.ranks; rank++) {
      u64 terms = word.terms(rank, true);
      total = (total & ~signs) + (terms & ~signs) ^ (total ^ terms) & signs;  // No carry leaves its lane.
    }
    return total == found ? 0 : lanes_unless([&](int k) { return lane(total, k) == lane(found, k); });
  }

  __device__ static unsigned wrong_integer_extremes(const Word& word, u64 found) {
    // After an XOR with `flip`, the expected max or min is the largest of the terms as unsigned numbers.
    Bits flip = (word.values.is_signed ? SIGN : 0) ^ (word.values.op == MIN ? ONES : 0), largest[LANES] = {};
    for_each_term(word, [&](int k, Bits term) { largest[k] = max(largest[k], term ^ flip); });
    return lanes_unless([&](int k) { return (largest[k] ^ flip) == lane(found, k); });
  }

  __device__ static unsigned wrong_extremes(const Word& word, u64 found) {
    Bits flip = word.values.op == MIN ? SIGN : 0;
    Real largest[LANES];
#pragma unroll
    for (int k = 0; k < LANES; k++) largest[k] = decode(SIGN | INFINITE);
    for_each_term(word, [&](int k, Bits term) {
      Real number = decode(term ^ flip);
      largest[k] = number > largest[k] | number != number ? number : largest[k];  // A NaN stays.
    });
    return lanes_unless([&](int k) {
      Real number = decode(lane(found, k) ^ flip);
      return largest[k] != largest[k] | number == largest[k] | is_subnormal(number) & is_subnormal(largest[k]);
    });
  }

  __device__ static unsigned wrong_rounded_sums(const Word& word, u64 found) {
    u64 first = word.terms(0), second = word.values.ranks == 2 ? word.terms(1) : 0;
    auto is_exact = [&](int k) {
      return equals(decode(lane(found, k)), decode(lane(first, k)) + decode(lane(second, k)));
    };
    if (!lanes_unless(is_exact)) return 0;
    return lanes_unless([&](int k) {
      Real a = decode(lane(first, k)), b = decode(lane(second, k)), number = decode(lane(found, k));
      bool may_be_zero = is_subnormal(a + b) | is_subnormal(a) & is_subnormal(b);
      return is_exact(k) | may_be_zero & number == 0 | is_subnormal(a) & number == b | is_subnormal(b) & number == a;
    });
  }

  __device__ static unsigned wrong_bounded_sums(const Word& word, u64 found) {
    double total[LANES] = {}, sizes[LANES] = {};  // `sizes` leaves out the terms that are not finite.
    for_each_term(word, [&](int k, Bits term) {
      double number = decode(term);
      total[k] += number * SCALE, sizes[k] += fabs(number) <= LARGEST ? fabs(number) * SCALE : 0;
    });
    const Values& values = word.values;
    double share = values.op == AVG ? 1.0 / (unsigned)values.ranks : 1;
    double flushed = 2 * (unsigned)values.ranks * SMALLEST * SCALE;
    return lanes_unless([&](int k) {
      double number = decode(lane(found, k)) * SCALE, mean = total[k] * share;
      double error = sizes[k] * (values.growth * share);
      double half_ulp = __longlong_as_double(__double_as_longlong(fabs(mean) + error) & 0x7FFull << 52) * ROUNDOFF;
      bool is_finite = fabs(total[k]) <= 0x1p1023 * (2 - 0x1p-52), is_nan = number != number;
      bool may_overflow = sizes[k] * (1 + values.growth) >= LARGEST * SCALE;
      bool overflowed = may_overflow & (is_nan | is_finite & fabs(number) > LARGEST);
      bool is_close = is_finite & fabs(number - mean) <= error + half_ulp + flushed;
      return is_close | overflowed | !is_finite & (number == total[k] | is_nan & total[k] != total[k]);
    });
  }

  __device__ static unsigned wrong_lanes(const Word& word, u64 found) {
    bool is_sum = word.values.op == SUM;
    if (!MANTISSA) return is_sum ? wrong_integer_sums(word, found) : wrong_integer_extremes(word, found);
    if (is_sum && word.values.ranks <= 2) return wrong_rounded_sums(word, found);
    return is_sum || word.values.op == AVG ? wrong_bounded_sums(word, found) : wrong_extremes(word, found);
  }

  __device__ static u64 canonical(u64 word) {
    u64 result = 0;
#pragma unroll
    for (int k = 0; k < LANES; k++) {
      Bits size = lane(word, k) & ~SIGN;
      result |= (u64)(!size ? 0 : size > INFINITE ? ONES : lane(word, k)) << 8 * SIZE * k;
    }
    return MANTISSA ? result : word;
  }
};

template <class Use>
__device__ void with_format(const Values& values, Use use) {
  if (values.mantissa == 7) use(Format<2, 7>());
  else if (values.mantissa == 10) use(Format<2, 10>());
  else if (values.mantissa == 23) use(Format<4, 23>());
  else if (values.mantissa == 52) use(Format<8, 52>());
  else if (values.itemsize == 1) use(Format<1, 0>());
  else if (values.itemsize == 2) use(Format<2, 0>());
  else if (values.itemsize == 4) use(Format<4, 0>());
  else use(Format<8, 0>());
}

// Calls `visit(word, start, is_whole, bytes)` for each of this thread's words. `start` is the word's offset in the
// buffer, which for the first word may be negative. `is_whole` says that the word is aligned and inside the buffer.
// `bytes` is 0, or with LOADS the word's content, with zeros outside the buffer.
template <bool LOADS, class Visit>
__device__ void for_each_word(const u8* buffer, u64 nbytes, u64 offset, const Values& values, Visit visit) {
#pragma unroll
  for (int k = 0; k < 16; k++) specials[k] = values.specials[k];
  __syncthreads();
  // A word is whole if `start < whole_limit`. A negative start wraps around to a huge number, and so fails that test.
  u64 whole_limit = ((u64)buffer - offset) % 8 == 0 & nbytes >= 8 ? nbytes - 7 : 0;
  u64 stride = gridDim.x * blockDim.x, index = offset / 8 + blockIdx.x * blockDim.x + threadIdx.x;
  for (u64 start = index * 8 - offset; (long long)start < (long long)nbytes; index += stride, start += 8 * stride) {
    u64 bytes = 0;
    if (LOADS && start < whole_limit) {
      bytes = *(const u64*)(buffer + start);
    } else if (LOADS) {
#pragma unroll 1
      for (int k = 0; k < 8; k++) bytes |= start + k < nbytes ? (u64)buffer[start + k] << 8 * k : 0;
    }
    visit(Word(values, index), start, start < whole_limit, bytes);
  }
}

// Writes the block's row of the output. Words 0 and 1 are sums over its threads, and words 2 and 3 are maxima.
__device__ void write_row(u64* output, u64 sum, u64 wrong = 0, u64 first = 0, u64 stop = 0) {
  __shared__ u64 row[OUTPUT_WORDS];
  if (threadIdx.x < OUTPUT_WORDS) row[threadIdx.x] = 0;
  __syncthreads();
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(row, sum);
  if (wrong) atomicAdd(row + 1, wrong), atomicMax(row + 2, first), atomicMax(row + 3, stop);
  __syncthreads();
  if (threadIdx.x < OUTPUT_WORDS) output[blockIdx.x * OUTPUT_WORDS + threadIdx.x] = row[threadIdx.x];
}

extern "C" __global__ void fill_values(u8* buffer, u64 nbytes, u64 offset, u64 rank, Values values) {
  for_each_word<false>(buffer, nbytes, offset, values, [&](const Word& word, u64 start, bool is_whole, u64) {
    u64 terms = word.terms(rank, !values.mantissa && values.op == SUM);
    if (is_whole) {
      *(u64*)(buffer + start) = terms;
      return;
    }
#pragma unroll 1
    for (int k = 0; k < 8; k++)
      if (start + k < nbytes) buffer[start + k] = terms >> 8 * k;
  });
}

// Each block outputs what a block of `check_result` in terms.cu does. Every byte of a wrong element counts as wrong.
extern "C" __global__ void __launch_bounds__(256, 4)
check_values(u64* output, const u8* buffer, u64 nbytes, u64 offset, Values values) {
  u64 compared = 0, wrong = 0, first = ~0ull, stop = 0;
  with_format(values, [&](auto format) {
    for_each_word<true>(buffer, nbytes, offset, values, [&](const Word& word, u64 start, bool is_whole, u64 found) {
      constexpr int SIZE = 8 / decltype(format)::LANES;
      unsigned lanes = format.wrong_lanes(word, found);
      if (!lanes & is_whole) {
        compared += 8;
        return;
      }
#pragma unroll 1
      for (u64 at = start; at != start + 8; at += SIZE, lanes >>= 1) {
        if (at >= nbytes) continue;
        compared += SIZE;
        if (lanes & 1) wrong += SIZE, first = min(first, at), stop = at + SIZE;
      }
    });
  });
  write_row(output, compared, wrong, ~first, stop);
}

// Each block writes a partial digest to word 0 of its row of the output. The digest is the sum of those words.
extern "C" __global__ void digest_values(u64* output, const u8* buffer, u64 nbytes, Values values) {
  u64 digest = 0;
  with_format(values, [&](auto format) {
    for_each_word<true>(buffer, nbytes, 0, values, [&](const Word& word, u64, bool, u64 found) {
      u64 bits = format.canonical(found);
      digest += (bits ^ bits >> 32) * (word.random(0) | 1);
    });
  });
  write_row(output, digest);
}
