// A copy by the Tensor Memory Accelerator: bulk loads into shared memory, and bulk stores out of it.
#if __CUDA_ARCH__ >= 900
typedef unsigned long long u64;

// The GPUs of sm_120 emulate a load into a cluster's shared memory, so such a load does not test their TMA. A load into
// the block's own shared memory is native everywhere, but compilers accept it only from CUDA 12.8.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define LOAD_TARGET "shared::cta"
#else
#define LOAD_TARGET "shared::cluster"
#endif

constexpr unsigned TILE = 16384;  // kernels.py has the same number
constexpr unsigned UNIT = 16;     // Every address and size of a bulk copy is a multiple of this.
constexpr u64 TIMEOUT = 10'000'000'000;

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void start_load(char* tile, const char* src, unsigned nbytes, unsigned barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(nbytes) : "memory");
  asm volatile("cp.async.bulk." LOAD_TARGET ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(tile)), "l"(src), "r"(nbytes), "r"(barrier) : "memory");
}

__device__ bool has_loaded(unsigned barrier, unsigned phase) {
  unsigned done = 0;
  for (u64 start = nanoseconds(); !done && nanoseconds() - start < TIMEOUT;)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
  return done;
}

__device__ void store(char* dst, const char* tile, unsigned nbytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(dst), "r"(shared_address(tile)), "r"(nbytes) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

extern "C" __global__ void copy_by_tma(char* dst, const char* src, u64 nbytes) {
  __shared__ alignas(128) char loaded[TILE + UNIT];
  __shared__ alignas(128) char shifted[TILE];
  __shared__ alignas(8) u64 arrivals;

  // A bulk copy needs aligned addresses. If `src` and `dst` are aligned differently, each load starts `skew` bytes
  // early, and the block shifts the tile in shared memory before storing it. The bulk copies then leave out `margin`
  // more bytes at each end of the buffer, so that no load reads outside the source. Ordinary loads and stores move the
  // bytes before `head` and from `tail` on.
  unsigned skew = ((u64)src - (u64)dst) % UNIT, margin = skew ? UNIT : 0;
  u64 head = min(nbytes, -(u64)dst % UNIT + margin);
  u64 tail = head + (max(nbytes - head, (u64)margin) - margin) / UNIT * UNIT;
  if (!blockIdx.x && threadIdx.x < head) dst[threadIdx.x] = src[threadIdx.x];
  if (!blockIdx.x && tail + threadIdx.x < nbytes) dst[tail + threadIdx.x] = src[tail + threadIdx.x];

  unsigned barrier = shared_address(&arrivals), phase = 0;
  if (!threadIdx.x) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
  __syncthreads();
  for (u64 at = head + blockIdx.x * (u64)TILE; at < tail; at += gridDim.x * (u64)TILE, phase ^= 1) {
    unsigned size = min(tail - at, (u64)TILE);
    if (!threadIdx.x) start_load(loaded, src + at - skew, size + margin, barrier);
    if (!__syncthreads_and(has_loaded(barrier, phase))) return;  // The check then finds the tile unwritten.
    for (unsigned i = threadIdx.x; skew && i < size; i += blockDim.x) shifted[i] = loaded[i + skew];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    if (!threadIdx.x) store(dst + at, skew ? shifted : loaded, size);
  }
}
#endif
