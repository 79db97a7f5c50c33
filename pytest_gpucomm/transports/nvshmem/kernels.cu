// Kernels that call NVSHMEM's device API. `get_kernel` and `put_kernel` move 4 KiB with each call, and the scalar
// kernels move one int or one byte with each call. device/compile.py puts NVSHMEM's headers in front of this file.
typedef unsigned long long u64;

constexpr u64 PIECE = 4096;

__device__ inline u64 thread_index() { return blockIdx.x * (u64)blockDim.x + threadIdx.x; }
__device__ inline u64 thread_count() { return gridDim.x * (u64)blockDim.x; }

// The number of 4-byte words to transfer as ints, as most programs do. It is 0 unless both pointers are aligned. The
// scalar kernels transfer the remainder byte by byte.
__device__ inline u64 whole_words(const char* dst, const char* src, u64 nbytes) {
  return ((u64)dst | (u64)src) % sizeof(int) ? 0 : nbytes / sizeof(int);
}

__device__ void put_pieces(char* dst, const char* src, u64 nbytes, int pe) {
  for (u64 at = thread_index() * PIECE; at < nbytes; at += thread_count() * PIECE)
    nvshmem_putmem(dst + at, src + at, min(PIECE, nbytes - at), pe);
}

extern "C" __global__ void get_kernel(char* dst, const char* src, u64 nbytes, int pe) {
  for (u64 at = thread_index() * PIECE; at < nbytes; at += thread_count() * PIECE)
    nvshmem_getmem(dst + at, src + at, min(PIECE, nbytes - at), pe);
}

extern "C" __global__ void put_kernel(char* dst, const char* src, u64 nbytes, int pe) { put_pieces(dst, src, nbytes, pe); }

extern "C" __global__ void get_scalar(char* dst, const char* src, u64 nbytes, int pe) {
  u64 words = whole_words(dst, src, nbytes);
  for (u64 i = thread_index(); i < words; i += thread_count()) ((int*)dst)[i] = nvshmem_int_g((const int*)src + i, pe);
  for (u64 i = words * sizeof(int) + thread_index(); i < nbytes; i += thread_count()) dst[i] = nvshmem_char_g(src + i, pe);
}

extern "C" __global__ void put_scalar(char* dst, const char* src, u64 nbytes, int pe) {
  u64 words = whole_words(dst, src, nbytes);
  for (u64 i = thread_index(); i < words; i += thread_count()) nvshmem_int_p((int*)dst + i, ((const int*)src)[i], pe);
  for (u64 i = words * sizeof(int) + thread_index(); i < nbytes; i += thread_count()) nvshmem_char_p(dst + i, src[i], pe);
}

// Launch this kernel with one block, so that __syncthreads() orders the puts of every thread before the fence.
extern "C" __global__ void put_fence_flag(char* dst, const char* src, u64 nbytes, uint64_t* flag, u64 value, int pe) {
  put_pieces(dst, src, nbytes, pe);
  __syncthreads();
  if (threadIdx.x) return;
  nvshmem_fence();
  nvshmemx_signal_op(flag, value, NVSHMEM_SIGNAL_SET, pe);
}

extern "C" __global__ void fetch_add(u64* tickets, u64 count, u64* counter, int pe) {
  for (u64 i = thread_index(); i < count; i += thread_count()) tickets[i] = nvshmem_ulonglong_atomic_fetch_add(counter, 1, pe);
}

extern "C" __global__ void wait_signal(uint64_t* signal, u64 value, u64 timeout) {
  if (threadIdx.x) return;
  u64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  while (!nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, value)) {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (now - start > timeout) {
      printf("gpucomm: a signal did not reach %llu in %llu s\n", value, timeout / 1000000000);
      __trap();
    }
  }
}
