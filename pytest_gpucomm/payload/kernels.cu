// Writes a payload to a buffer, and compares a buffer with a payload.
//
// Any 64-bit word of a payload can be computed from its index, so a check computes the expected bytes and reads only
// the buffer. The kernels access most of a buffer as aligned 16-byte vectors, and the few bytes at each end one by one.
// sequence.py defines the words, and the runs of fixed patterns that may replace some of them. kernels.py has the NumPy
// versions of these kernels.
typedef unsigned long long u64;
typedef unsigned char u8;

constexpr int GUARD = 256, OUTPUT_WORDS = 6;
constexpr int FILL_BATCH = 4, CHECK_BATCH = 8;  // vectors that a thread takes at a time; scanner.py has the same numbers
constexpr u64 NONE = ~0ull;
constexpr int INDEX_BITS = 36;

// The loops over vectors are compiled once for each form, so that a sequence without runs never tests for them.
// SKEWED means that the buffer's vectors do not start on a word of the sequence.
enum Form { ALIGNED, SKEWED, WITH_RUNS };

struct ByteSequence {
  u64 mul, add, flip, run_bits;

  template <bool MayHaveRuns>
  __device__ u64 word(u64 index) const {
    if (u64 block = (index >> run_bits) + (add >> INDEX_BITS); MayHaveRuns && run_bits && block % 2) {
      u64 kind = block / 2 % 4, odd = index % 2;
      return (kind < 2 ? -kind : kind == 2 ? -odd : 0x5555555555555555ull << odd) ^ flip;
    }
    u64 x = index * mul + add;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    return x ^ x >> 32 ^ flip;
  }
  __device__ u8 byte(u64 at) const { return word<true>(at / 8) >> at % 8 * 8; }

  __device__ Form form(u64 at) const { return run_bits ? WITH_RUNS : at % 8 ? SKEWED : ALIGNED; }

  template <Form F>
  __device__ ulonglong2 vector(u64 at) const {
    constexpr bool runs = F == WITH_RUNS;
    u64 a = word<runs>(at / 8), b = word<runs>(at / 8 + 1);
    unsigned skew = at % 8 * 8;
    if (F == ALIGNED || (runs && !skew)) return {a, b};
    return {a >> skew | b << 64 - skew, b >> skew | word<runs>(at / 8 + 2) << 64 - skew};
  }

  __device__ ulonglong2 any_vector(u64 at) const {
    return run_bits ? vector<WITH_RUNS>(at) : at % 8 ? vector<SKEWED>(at) : vector<ALIGNED>(at);
  }
};

// Divides a buffer into a head of single ("loose") bytes, aligned 16-byte vectors, and a tail of single bytes. The
// vectors start on a 128-byte cache line, so that a warp's accesses do not straddle lines.
struct Split {
  u64 head, vectors, tail;

  __device__ Split(const u8* buffer, u64 nbytes)
      : head(min(nbytes, -(u64)buffer % 128)), vectors((nbytes - head) / 16), tail(head + vectors * 16) {}

  // Returns the offset of the loose byte that this thread handles. If it has none, the offset is outside the buffer.
  __device__ u64 loose() const {
    if (blockIdx.x) return NONE;
    return threadIdx.x < head ? threadIdx.x : tail + threadIdx.x - head;
  }
};

__device__ inline u64 first_of_thread(int batch) { return blockIdx.x * (u64)blockDim.x * batch + threadIdx.x; }
__device__ inline u64 batch_stride(int batch) { return gridDim.x * (u64)blockDim.x * batch; }

template <Form F>
__device__ void fill_vectors(ulonglong2* out, u64 count, ByteSequence sequence, u64 offset) {
  for (u64 first = first_of_thread(FILL_BATCH); first < count; first += batch_stride(FILL_BATCH)) {
#pragma unroll
    for (int k = 0; k < FILL_BATCH; k++) {
      u64 i = first + k * blockDim.x;
      if (i < count) out[i] = sequence.vector<F>(offset + i * 16);
    }
  }
}

extern "C" __global__ void fill(u8* buffer, u64 nbytes, u64 mul, u64 add, u64 flip, u64 run_bits, u64 offset) {
  ByteSequence sequence{mul, add, flip, run_bits};
  Split split(buffer, nbytes);
  ulonglong2* out = (ulonglong2*)(buffer + split.head);
  Form form = sequence.form(offset + split.head);
  if (form == WITH_RUNS) fill_vectors<WITH_RUNS>(out, split.vectors, sequence, offset + split.head);
  else if (form == SKEWED) fill_vectors<SKEWED>(out, split.vectors, sequence, offset + split.head);
  else fill_vectors<ALIGNED>(out, split.vectors, sequence, offset + split.head);
  if (u64 at = split.loose(); at < nbytes) buffer[at] = sequence.byte(offset + at);
}

struct Tally {
  u64 compared = 0, wrong = 0, first = NONE, stop = 0;

  __device__ void note(u64 at, u64 difference) {
    if (!difference) return;
    wrong += (__popc(__vcmpne4(difference, 0)) + __popc(__vcmpne4(difference >> 32, 0))) / 8;
    first = min(first, at + (__ffsll(difference) - 1) / 8);
    stop = max(stop, at + 8 - __clzll(difference) / 8);
  }
};

template <Form F>
__device__ void check_vectors(Tally& tally, const u8* buffer, Split split, ByteSequence sequence, u64 offset) {
  const ulonglong2* in = (const ulonglong2*)(buffer + split.head);
  for (u64 first = first_of_thread(CHECK_BATCH); first < split.vectors; first += batch_stride(CHECK_BATCH)) {
    ulonglong2 found[CHECK_BATCH];  // all loads are in flight before the first is used
#pragma unroll
    for (int k = 0; k < CHECK_BATCH; k++)
      if (u64 i = first + k * blockDim.x; i < split.vectors) found[k] = __ldg(in + i);
#pragma unroll
    for (int k = 0; k < CHECK_BATCH; k++) {
      u64 i = first + k * blockDim.x, at = split.head + i * 16;
      if (i >= split.vectors) break;
      ulonglong2 expected = sequence.vector<F>(offset + at);
      u64 low = found[k].x ^ expected.x, high = found[k].y ^ expected.y;
      tally.compared += 16;
      if (low | high) tally.note(at, low), tally.note(at + 8, high);
    }
  }
}

// Each block outputs a row of five counts: the bytes compared, the wrong bytes, the bitwise complement of the offset of
// the first wrong byte, the offset just past the last wrong byte, and the wrong guard bytes. The complement lets a
// maximum find the lowest offset. `before` and `after` are the words that fill the guard bytes on each side of the
// buffer. If `before` is 0, the buffer has no guards.
extern "C" __global__ void __launch_bounds__(GUARD, 3)
check(u64* output, const u8* buffer, u64 nbytes, u64 mul, u64 add, u64 flip, u64 run_bits, u64 offset, u64 before, u64 after) {
  __shared__ u64 total[OUTPUT_WORDS];
  if (threadIdx.x < OUTPUT_WORDS) total[threadIdx.x] = 0;
  __syncthreads();

  ByteSequence sequence{mul, add, flip, run_bits};
  Split split(buffer, nbytes);
  Tally tally;
  Form form = sequence.form(offset + split.head);
  if (form == WITH_RUNS) check_vectors<WITH_RUNS>(tally, buffer, split, sequence, offset);
  else if (form == SKEWED) check_vectors<SKEWED>(tally, buffer, split, sequence, offset);
  else check_vectors<ALIGNED>(tally, buffer, split, sequence, offset);
  if (u64 at = split.loose(); at < nbytes) tally.compared++, tally.note(at, buffer[at] ^ sequence.byte(offset + at));
  if (before && !blockIdx.x) {
    unsigned shift = threadIdx.x % 8 * 8;
    if (buffer[-1 - (int)threadIdx.x] != (u8)(before >> shift)) atomicAdd(total + 4, 1);
    if (buffer[nbytes + threadIdx.x] != (u8)(after >> shift)) atomicAdd(total + 4, 1);
  }

  for (int lanes = 16; lanes; lanes /= 2) tally.compared += __shfl_down_sync(~0u, tally.compared, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, tally.compared);
  if (tally.wrong) {
    atomicAdd(total + 1, tally.wrong);
    atomicMax(total + 2, ~tally.first);
    atomicMax(total + 3, tally.stop);
  }
  __syncthreads();
  if (threadIdx.x < OUTPUT_WORDS && total[threadIdx.x])
    output[blockIdx.x * OUTPUT_WORDS + threadIdx.x] = total[threadIdx.x];
}

// Each block looks for the first aligned 16-byte vector that matches the sequence. It outputs the bitwise complement of
// that vector's offset, or 0 if it finds none.
extern "C" __global__ void
find_match(u64* output, const u8* buffer, u64 nbytes, u64 mul, u64 add, u64 flip, u64 run_bits, u64 offset) {
  __shared__ u64 best;
  if (!threadIdx.x) best = 0;
  __syncthreads();
  ByteSequence sequence{mul, add, flip, run_bits};
  u64 stride = gridDim.x * (u64)blockDim.x * 16;
  for (u64 at = -(u64)buffer % 16 + (blockIdx.x * (u64)blockDim.x + threadIdx.x) * 16; at + 16 <= nbytes; at += stride) {
    ulonglong2 found = *(const ulonglong2*)(buffer + at);
    ulonglong2 expected = sequence.any_vector(offset + at);
    if (found.x == expected.x && found.y == expected.y) {
      atomicMax(&best, ~at);
      break;
    }
  }
  __syncthreads();
  if (!threadIdx.x) output[blockIdx.x * OUTPUT_WORDS] = best;
}

// One of many small destinations in a buffer (see pieces.py). `start` is its position in the buffer, and `offset` is
// its position in the payload. One block handles each piece. `check_pieces` adds its counts to the last three fields.
struct Piece {
  u64 start, offset, nbytes, compared, wrong, wrong_guards;
};

__device__ inline u64 loose_of_piece(Split split) {
  return threadIdx.x < split.head ? threadIdx.x : split.tail + threadIdx.x - split.head;
}

extern "C" __global__ void __launch_bounds__(GUARD)
prepare_pieces(const Piece* table, u64 count, u8* buffer, u64 mul, u64 add, u64 flip, u64 run_bits, u64 before, u64 after) {
  Piece piece = table[blockIdx.x];
  ByteSequence sequence{mul, add, flip, run_bits};
  u8* bytes = buffer + piece.start;
  Split split(bytes, piece.nbytes);
  for (u64 at = split.head + threadIdx.x * 16; at < split.tail; at += GUARD * 16)
    *(ulonglong2*)(bytes + at) = sequence.any_vector(piece.offset + at);
  if (u64 at = loose_of_piece(split); at < piece.nbytes) bytes[at] = sequence.byte(piece.offset + at);
  unsigned shift = threadIdx.x % 8 * 8;
  bytes[-1 - (int)threadIdx.x] = before >> shift;
  bytes[piece.nbytes + threadIdx.x] = after >> shift;
}

extern "C" __global__ void __launch_bounds__(GUARD)
check_pieces(Piece* table, u64 count, const u8* buffer, u64 mul, u64 add, u64 flip, u64 run_bits, u64 before, u64 after) {
  Piece* piece = table + blockIdx.x;
  u64 offset = piece->offset, nbytes = piece->nbytes;
  ByteSequence sequence{mul, add, flip, run_bits};
  const u8* bytes = buffer + piece->start;
  Split split(bytes, nbytes);
  Tally tally;
#pragma unroll 4
  for (u64 at = split.head + threadIdx.x * 16; at < split.tail; at += GUARD * 16) {
    ulonglong2 found = __ldg((const ulonglong2*)(bytes + at)), expected = sequence.any_vector(offset + at);
    tally.compared += 16, tally.note(at, found.x ^ expected.x), tally.note(at + 8, found.y ^ expected.y);
  }
  if (u64 at = loose_of_piece(split); at < nbytes) tally.compared++, tally.note(at, bytes[at] ^ sequence.byte(offset + at));
  unsigned shift = threadIdx.x % 8 * 8;
  u64 wrong_guards = (bytes[-1 - (int)threadIdx.x] != (u8)(before >> shift)) + (bytes[nbytes + threadIdx.x] != (u8)(after >> shift));

  for (int lanes = 16; lanes; lanes /= 2) tally.compared += __shfl_down_sync(~0u, tally.compared, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(&piece->compared, tally.compared);
  if (tally.wrong) atomicAdd(&piece->wrong, tally.wrong);
  if (wrong_guards) atomicAdd(&piece->wrong_guards, wrong_guards);
}
