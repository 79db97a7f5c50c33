typedef unsigned long long u64;

__device__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Thread `r` writes this rank's count of barriers to rank `r`, and waits for that rank's count.
// `flags[r]` is rank r's array, with a word for each rank. Only the bits in `mask` are compared.
extern "C" __global__ void barrier(volatile u64* const* flags, int rank, u64 mask) {
  u64 count = flags[rank][rank] + 1;
  __syncthreads();
  __threadfence_system();
  flags[threadIdx.x][rank] = count;
  u64 start = nanoseconds();
  while ((flags[rank][threadIdx.x] & mask) < (count & mask) && nanoseconds() - start < 30'000'000'000) {}
  __threadfence_system();
}

__device__ float to_bfloat16(float number) {
  unsigned bits = __float_as_uint(number);
  return __uint_as_float(number != number ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000);
}

// Adds the arrays at `offset` in every rank's pool, starting with rank `first`.
extern "C" __global__ void add(void* sums, const char* const* pools, u64 offset, u64 count, int ranks, int first,
                               int is_bfloat16, int rounds_each_sum, int clamps) {
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    float sum = 0;
    for (int k = 0; k < ranks; k++) {
      const char* terms = pools[(first + k) % ranks] + offset;
      sum += is_bfloat16 ? __uint_as_float(((const unsigned short*)terms)[i] << 16) : ((const float*)terms)[i];
      if (rounds_each_sum) sum = to_bfloat16(sum);
    }
    if (clamps) sum = fminf(fmaxf(sum, -0x1.fffffep127f), 0x1.fffffep127f);
    if (is_bfloat16) ((unsigned short*)sums)[i] = __float_as_uint(to_bfloat16(sum)) >> 16;
    else ((float*)sums)[i] = sum;
  }
}

struct Page { char* dst; const char* src; u64 nbytes; };

extern "C" __global__ void copy_pages(const Page* pages, int count) {
  for (int number = 0; number < count; number++) {
    Page page = pages[number];
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < page.nbytes; i += gridDim.x * blockDim.x)
      page.dst[i] = page.src[i];
  }
}
