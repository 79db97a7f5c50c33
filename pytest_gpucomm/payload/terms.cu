// Writes one rank's input to an exact reduction (`fill_terms`), and checks a reduction's result (`check_result`).
//
// A term is one rank's input for one element, and the members are the ranks that take part. Each thread handles eight
// elements at a time. For each member, the thread computes one 64-bit word of that member's payload, and turns the
// word's eight bytes into eight terms. It reduces those terms over the members, and writes or compares the result.
// terms.py defines the terms exactly, and has the NumPy versions of these kernels.
typedef unsigned long long u64;
typedef unsigned short u16;
typedef unsigned char u8;

constexpr int OUTPUT_WORDS = 6, MAX_RANKS = 1024, SENDER_SHIFT = 54;
constexpr int LANES = 8;  // A word of a rank's sequence gives the terms of this many elements.
enum Op : u64 { SUM, MAX, MIN };
enum Encoding : u64 { INTEGER, FLOAT, BFLOAT };

struct Terms {
  u64 mul, add, largest, is_signed, scale, op, itemsize, encoding, members[MAX_RANKS / 64];
};

__shared__ u64 adds[MAX_RANKS];  // the addend of each member's sequence, in any order
__shared__ unsigned members;

__device__ inline void list_members(const Terms& terms) {
  if (!threadIdx.x) members = 0;
  __syncthreads();
#pragma unroll
  for (u64 word = 0; word < MAX_RANKS / 64; word++)
    if (threadIdx.x < 64 && terms.members[word] >> threadIdx.x & 1)
      adds[atomicAdd(&members, 1)] = terms.add + (word * 64 + threadIdx.x << SENDER_SHIFT) * terms.mul;
  __syncthreads();
}

__device__ inline u64 mix(u64 x) {
  x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
  return x ^ x >> 32;
}

// Scales byte `lane` of `word` to the range 0 to span - 1. __dp4a selects and multiplies the byte in one instruction.
__device__ inline int level(u64 word, int lane, unsigned span) {
  return __dp4a((unsigned)(word >> lane / 4 * 32), span << lane % 4 * 8, 0u) >> 8;
}

template <Op Join>
__device__ inline void join_levels(int (&values)[LANES], u64 code, unsigned span, unsigned count) {
  u64 word = mix(code + adds[0]);
  for (int k = 0; k < LANES; k++) values[k] = level(word, k, span);
#pragma unroll 1
  for (unsigned member = 1; member < count; member++) {
    word = mix(code + adds[member]);
    for (int k = 0; k < LANES; k++) {
      int next = level(word, k, span);
      values[k] = Join == SUM ? values[k] + next : Join == MAX ? max(values[k], next) : min(values[k], next);
    }
  }
}

// `code` is the word's index times `mul`, and `count` is the number of members.
__device__ inline void reduce(int (&values)[LANES], const Terms& terms, u64 code, unsigned count) {
  unsigned span = terms.is_signed ? 2 * terms.largest + 1 : terms.largest, scale = terms.scale;
  unsigned lowest = (terms.is_signed ? -terms.largest : 1) * (terms.op == SUM ? count : 1) * scale;
  if (count == 1 || terms.op == SUM) join_levels<SUM>(values, code, span, count);
  else if (terms.op == MAX) join_levels<MAX>(values, code, span, count);
  else join_levels<MIN>(values, code, span, count);
  for (int k = 0; k < LANES; k++) values[k] = values[k] * scale + lowest;
}

template <class Bits, Encoding As>
__device__ inline Bits encode(int value) {
  if (As == INTEGER) return (long long)value;
  if (As == BFLOAT) return __float_as_uint(value) >> 16;
  if (sizeof(Bits) == 8) return __double_as_longlong(value);
  if (sizeof(Bits) == 4) return __float_as_uint(value);
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"((float)value));
  return half;
}

// The eight elements that come from one word of the sequence. They stay packed in 32-bit words, because unpacking would
// wait for the load. The thread can then compute the expected values while the load is in flight.
template <class Bits>
struct alignas(sizeof(Bits) == 1 ? 8 : 16) Vector {
  static constexpr int WORDS = LANES * sizeof(Bits) / 4, PACKED = sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1;
  unsigned words[WORDS];

  __device__ Bits get(int lane) const {
    if (sizeof(Bits) == 8) return words[2 * lane % WORDS] | (u64)words[(2 * lane + 1) % WORDS] << 32;
    return words[lane / PACKED] >> lane % PACKED * 8 * sizeof(Bits);
  }
  // The element in this lane must still be zero, because a narrow element is ORed into its word.
  __device__ void set(int lane, Bits bits) {
    if (sizeof(Bits) == 8) words[2 * lane % WORDS] = bits, words[(2 * lane + 1) % WORDS] = (u64)bits >> 32;
    else words[lane / PACKED] |= (unsigned)bits << lane % PACKED * 8 * sizeof(Bits);
  }
};

struct Tally {
  u64 compared = 0, wrong = 0, first = ~0ull, stop = 0;
};

// Each thread handles the eight elements of one word at a time. If `tally` is null, the thread writes the elements to
// the buffer. Otherwise it compares them with the buffer, and counts the differences in `tally`.
template <class Bits, Encoding As>
__device__ inline void visit(Tally* tally, u8* buffer, u64 nbytes, u64 offset, const Terms& terms) {
  constexpr u64 SIZE = sizeof(Bits);
  constexpr Bits SIGN = As == INTEGER ? 0 : 1ull << SIZE * 8 - 1;
  bool is_aligned = (u64)buffer % SIZE == 0;
  unsigned count = members;
  u64 stride = gridDim.x * (u64)blockDim.x, index = offset / SIZE / LANES + blockIdx.x * (u64)blockDim.x + threadIdx.x;
  // The first word may start before the buffer. `start` then wraps to a huge value, which the bounds checks reject.
  u64 start = index * LANES * SIZE - offset;
  for (u64 code = index * terms.mul; (long long)start < (long long)nbytes;
       start += stride * LANES * SIZE, code += stride * terms.mul) {
    bool whole = start < nbytes && start + LANES * SIZE <= nbytes && ((u64)buffer + start) % alignof(Vector<Bits>) == 0;
    Vector<Bits> found = {}, right = {};
    if (tally && whole) found = *(const Vector<Bits>*)(buffer + start);

    int values[LANES];
    reduce(values, terms, code, count);
    u64 signs = tally || count > 1 ? 0 : mix(code + adds[0]);  // A negative zero is written only in an input.
    for (int k = 0; k < LANES; k++) right.set(k, !values[k] && signs >> k * 8 & 1 ? SIGN : encode<Bits, As>(values[k]));
    unsigned differs = 0;
    for (int k = 0; k < right.WORDS; k++) differs |= found.words[k] ^ right.words[k];

    if (whole && !tally) {
      *(Vector<Bits>*)(buffer + start) = right;
    } else if (whole && !differs) {
      tally->compared += LANES * SIZE;
    } else {
#pragma unroll
      for (int k = 0; k < LANES; k++) {
        u64 at = start + k * SIZE;
        if (at >= nbytes) continue;
        Bits bits = tally ? found.get(k) : right.get(k);
        if (!tally) {
          if (is_aligned) *(Bits*)(buffer + at) = bits;
          else for (int i = 0; i < SIZE; i++) buffer[at + i] = (u64)bits >> 8 * i;
          continue;
        }
        if (!whole && is_aligned) bits = *(const Bits*)(buffer + at);
        else if (!whole) for (int i = 0; i < SIZE; i++) bits |= (u64)buffer[at + i] << 8 * i;
        tally->compared += SIZE;
        if (u64 wrong = (Bits)((bits ^ right.get(k)) & (values[k] ? ~(Bits)0 : ~SIGN))) {
          tally->wrong += (__popc(__vcmpne4(wrong, 0)) + __popc(__vcmpne4(wrong >> 32, 0))) / 8;
          tally->first = min(tally->first, at), tally->stop = at + SIZE;
        }
      }
    }
  }
}

__device__ __forceinline__ void visit_any(Tally* tally, u8* buffer, u64 nbytes, u64 offset, const Terms& terms) {
  list_members(terms);
  bool is_integer = terms.encoding == INTEGER;
  if (terms.encoding == BFLOAT) visit<u16, BFLOAT>(tally, buffer, nbytes, offset, terms);
  else if (terms.itemsize == 1) visit<u8, INTEGER>(tally, buffer, nbytes, offset, terms);
  else if (terms.itemsize == 2 && is_integer) visit<u16, INTEGER>(tally, buffer, nbytes, offset, terms);
  else if (terms.itemsize == 2) visit<u16, FLOAT>(tally, buffer, nbytes, offset, terms);
  else if (terms.itemsize == 4 && is_integer) visit<unsigned, INTEGER>(tally, buffer, nbytes, offset, terms);
  else if (terms.itemsize == 4) visit<unsigned, FLOAT>(tally, buffer, nbytes, offset, terms);
  else if (is_integer) visit<u64, INTEGER>(tally, buffer, nbytes, offset, terms);
  else visit<u64, FLOAT>(tally, buffer, nbytes, offset, terms);
}

extern "C" __global__ void fill_terms(u8* buffer, u64 nbytes, u64 offset, Terms terms) {
  visit_any(nullptr, buffer, nbytes, offset, terms);
}

// Each block outputs the same row as a block of `check` in kernels.cu, except that no guard bytes are checked. The
// start and the end of the wrong range are rounded outwards to whole elements.
extern "C" __global__ void __launch_bounds__(256, 3)
check_result(u64* output, u8* buffer, u64 nbytes, u64 offset, Terms terms) {
  __shared__ u64 total[OUTPUT_WORDS];
  if (threadIdx.x < OUTPUT_WORDS) total[threadIdx.x] = 0;
  Tally tally;
  visit_any(&tally, buffer, nbytes, offset, terms);

  for (int lanes = 16; lanes; lanes /= 2) tally.compared += __shfl_down_sync(~0u, tally.compared, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, tally.compared);
  if (tally.wrong) atomicAdd(total + 1, tally.wrong), atomicMax(total + 2, ~tally.first), atomicMax(total + 3, tally.stop);
  __syncthreads();
  if (threadIdx.x < OUTPUT_WORDS) output[blockIdx.x * OUTPUT_WORDS + threadIdx.x] = total[threadIdx.x];
}
