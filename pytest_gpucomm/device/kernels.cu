typedef unsigned long long u64;

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void delay(u64 duration) {
  for (u64 start = nanoseconds(); nanoseconds() - start < duration;) {}
}

// Holds its stream until the host sets the flag, which is in pinned memory, or until the timeout has passed.
extern "C" __global__ void wait_at_gate(const volatile u64* open, u64 timeout) {
  for (u64 start = nanoseconds(); !*open && nanoseconds() - start < timeout;) {}
}

// Launch one block with a thread for each byte of a guard. On each side, thread 0 writes the byte next to the buffer.
extern "C" __global__ void write_guards(unsigned char* buffer, u64 nbytes, u64 before, u64 after) {
  unsigned shift = threadIdx.x % 8 * 8;
  buffer[-1 - (int)threadIdx.x] = before >> shift;
  buffer[nbytes + threadIdx.x] = after >> shift;
}

template <class Unit>
__device__ void copy_in_units(char* dst, const char* src, u64 nbytes) {
  u64 thread = blockIdx.x * (u64)blockDim.x + threadIdx.x, stride = gridDim.x * (u64)blockDim.x;
  u64 head = min(nbytes, -(u64)dst % sizeof(Unit)), units = (nbytes - head) / sizeof(Unit);
  u64 tail = head + units * sizeof(Unit);
  for (u64 i = thread; i < units; i += stride) ((Unit*)(dst + head))[i] = ((const Unit*)(src + head))[i];
  if (thread < head) dst[thread] = src[thread];
  if (tail + thread < nbytes) dst[tail + thread] = src[tail + thread];
}

extern "C" __global__ void copy_bytes(char* dst, const char* src, u64 nbytes) {
  u64 skew = (u64)dst - (u64)src;
  if (skew % 16 == 0) copy_in_units<uint4>(dst, src, nbytes);
  else if (skew % 4 == 0) copy_in_units<unsigned>(dst, src, nbytes);
  else copy_in_units<char>(dst, src, nbytes);
}
