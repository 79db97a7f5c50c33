// Every wait is bounded, so that no mistake can hang the GPU.
__device__ __forceinline__ unsigned long long now() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
  return time;
}

__device__ __forceinline__ void wait_for(volatile int* flag, int value) {
  for (unsigned long long end = now() + 3000000000ull; *flag < value && now() < end;) {}
  __threadfence_system();
}

__device__ __forceinline__ void signal(volatile int* flag, int value) {
  __threadfence_system();
  *flag = value;
}

// Stands for work that is slow enough to hide a race.
__device__ __forceinline__ void other_work() {
  for (unsigned long long end = now() + 300000; now() < end;) {}
}

// Stands for the unrolled loops of a large kernel: 400 loads and stores that have no race.
__device__ __forceinline__ void many_accesses(volatile int* own) {
#pragma unroll
  for (int turn = 0; turn < 200; ++turn) *own = *own + 1;
}

extern "C" __global__ void add_one(int* out, const int* in) { out[threadIdx.x] = in[threadIdx.x] + 1; }

// Block 0 sends, and block 1 receives.
extern "C" __global__ void flag_before_all_warps(volatile int* data, int* flag, int* out, int fixed) {
  if (blockIdx.x == 0) {
    data[threadIdx.x] = 7;  // delayed
    if (fixed) __syncthreads();
    if (threadIdx.x == 0) signal(flag, 1);
  } else {
    wait_for(flag, 1);
    other_work();
    out[threadIdx.x] = data[threadIdx.x];
  }
}

// Blocks 0 to 3 send, and block 4 receives.
extern "C" __global__ void flag_before_all_blocks(volatile int* data, int* flag, int* out, int fixed) {
  if (blockIdx.x < 4) {
    data[blockIdx.x * blockDim.x + threadIdx.x] = 7;  // delayed
    __syncthreads();
    __threadfence();
    if (threadIdx.x == 0 && (fixed || blockIdx.x == 0)) atomicAdd(flag, fixed ? 1 : 4);
  } else {
    wait_for(flag, 4);
    other_work();
    for (int index = threadIdx.x; index < 4 * blockDim.x; index += blockDim.x) out[index] = data[index];
  }
}

// Each block reads what the next block wrote.
extern "C" __global__ void wait_on_the_wrong_flag(volatile int* data, int* flags, int* out, int fixed) {
  int next = (blockIdx.x + 1) % gridDim.x;
  data[blockIdx.x * blockDim.x + threadIdx.x] = 7;  // delayed
  __syncthreads();
  if (threadIdx.x == 0) signal(flags + blockIdx.x, 1);
  wait_for(flags + (fixed ? next : blockIdx.x), 1);
  other_work();
  out[blockIdx.x * blockDim.x + threadIdx.x] = data[next * blockDim.x + threadIdx.x];
}

// Block 0 sends through one slot, and overwrites the slot once block 1 has acknowledged.
extern "C" __global__ void slot_reused_too_soon(volatile int* slot, int* flags, int* out, int fixed) {
  if (blockIdx.x == 0) {
    slot[threadIdx.x] = 7;
    __syncthreads();
    if (threadIdx.x == 0) signal(flags, 1);
    wait_for(flags + 1, 1);
    other_work();
    slot[threadIdx.x] = 8;
  } else {
    wait_for(flags, 1);
    if (!fixed && threadIdx.x == 0) signal(flags + 1, 1);
    out[threadIdx.x] = slot[threadIdx.x];  // delayed
    __syncthreads();
    if (fixed && threadIdx.x == 0) signal(flags + 1, 1);
  }
}

// The block that finishes last copies the results of all blocks.
extern "C" __global__ void last_block_counts_too_soon(volatile int* data, int* count, int* out, int fixed) {
  __shared__ bool is_last;
  data[blockIdx.x * blockDim.x + threadIdx.x] = 7;  // delayed
  __threadfence();
  if (fixed) __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(count, 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  other_work();
  for (int index = threadIdx.x; index < gridDim.x * blockDim.x; index += blockDim.x) out[index] = data[index];
}

__device__ __forceinline__ void all_reduce(int* own, int* peer, int* out, int fixed);

extern "C" __global__ void all_reduce_without_end_barrier(int* own, int* peer, int* out, int fixed) {
  all_reduce(own, peer, out, fixed);
}

extern "C" __global__ void large_all_reduce_without_end_barrier(int* own, int* peer, int* out, int fixed) {
  many_accesses(out + threadIdx.x);
  all_reduce(own, peer, out, fixed);
}

// Two ranks add their inputs. A rank's memory has its input, and after that its two flags. This function comes after
// its two kernels, because `grading.py` takes the first marked line that follows a kernel's name.
__device__ __forceinline__ void all_reduce(int* own, int* peer, int* out, int fixed) {
  volatile int* theirs = peer;
  if (threadIdx.x == 0) signal(peer + blockDim.x, 1);
  wait_for(own + blockDim.x, 1);
  out[threadIdx.x] = own[threadIdx.x] + theirs[threadIdx.x];  // delayed
  if (!fixed) return;
  __syncthreads();
  if (threadIdx.x == 0) signal(peer + blockDim.x + 1, 1);
  wait_for(own + blockDim.x + 1, 1);
}

// Writes to a peer's memory, and then to the flag behind that memory.
extern "C" __global__ void put_signals_too_soon(volatile int* peer, int fixed) {
  peer[threadIdx.x] = 7;  // delayed
  if (fixed) __syncthreads();
  if (threadIdx.x == 0) signal(peer + blockDim.x, 1);
}

// The race of `flag_before_all_warps`, in the middle of a large kernel.
extern "C" __global__ void flag_in_a_large_kernel(volatile int* data, int* flag, int* out, int fixed) {
  if (blockIdx.x == 0) {
    data[threadIdx.x] = 7;  // delayed
    if (fixed) __syncthreads();
    if (threadIdx.x == 0) signal(flag, 1);
  }
  many_accesses(data + blockDim.x + threadIdx.x);
  if (blockIdx.x == 0) return;
  wait_for(flag, 1);
  out[threadIdx.x] = data[threadIdx.x];
}

// With a programmatic dependent launch, the next kernel may start as soon as this one says so.
extern "C" __global__ void dependent_launch_is_released_early(volatile int* data, int fixed) {
#if __CUDA_ARCH__ >= 900
  if (!fixed) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  data[threadIdx.x] = 7;  // delayed
}

extern "C" __global__ void copy_later(int* out, volatile int* data) {
  other_work();
  out[threadIdx.x] = data[threadIdx.x];
}

// This kernel is not in the corpus. It is the bug that compute-sanitizer's racecheck must report in `tool_controls.py`.
extern "C" __global__ void shared_memory_race(int* out) {
  __shared__ volatile int values[256];
  values[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = values[255 - threadIdx.x];
}
