// The kernels of the built-in tests. kernels.py has the Python versions that the simulator runs.
typedef unsigned long long u64;
typedef unsigned char u8;

enum Outcome : u64 { DONE = 1, ALONE, EXPIRED };

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Sets the flag with release semantics, so a kernel that acquires the flag sees every earlier write of this block.
__device__ void release(u64* flag, u64 value) {
  __syncthreads();
  if (!threadIdx.x) asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ bool acquire(const u64* flag, u64 value, u64 timeout) {
  u64 seen = 0;
  if (!threadIdx.x)
    for (u64 start = nanoseconds(); seen < value && nanoseconds() - start < timeout;)
      asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  return __syncthreads_or(seen >= value);
}

// Tests release and acquire between two GPUs. Launch one block on each GPU, with `side` 0 and 1. The sides take turns:
// one writes a chunk into the other's inbox and releases a flag, and the other acquires the flag and copies the chunk
// to `kept`. With `waits` 0, the receiver skips the acquire, so the test can show that it would notice a race. Side 0
// starts `lag` nanoseconds late, so that such a receiver reads too early.
// `status` is four words of host memory: whether each side is running, and then each side's `Outcome`. The outcome is
// ALONE if the other side never started, and EXPIRED if a flag did not arrive within `timeout` nanoseconds.
extern "C" __global__ void ping_pong(u8* their_inbox, u64* their_flag, const u8* inbox, const u64* flag,
                                     const u8* outgoing, u8* kept, u64* status, u64 side, u64 chunk, u64 turns,
                                     u64 waits, u64 lag, u64 timeout) {
  release(status + side, 1);
  Outcome outcome = acquire(status + 1 - side, 1, timeout) ? DONE : ALONE;
  for (u64 start = nanoseconds(); !side && nanoseconds() - start < lag;) {}
  for (u64 turn = 0; turn < turns && outcome == DONE; turn++) {
    u64 at = turn / 2 * chunk;
    if (turn % 2 == side) {
      for (u64 i = threadIdx.x; i < chunk; i += blockDim.x) their_inbox[i] = outgoing[at + i];
      release(their_flag, turn + 1);
    } else if (!waits || acquire(flag, turn + 1, timeout)) {
      for (u64 i = threadIdx.x; i < chunk; i += blockDim.x) kept[at + i] = inbox[i];
    } else {
      outcome = EXPIRED;
    }
  }
  release(status + 2 + side, outcome);
}

extern "C" __global__ void take_tickets(u64* tickets, u64 count, u64* counter) {
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < count; i += gridDim.x * (u64)blockDim.x)
    tickets[i] = atomicAdd_system(counter, 1);
}

// These two kernels show whether the work of several streams overlapped. Each stream runs `mark_started` before its
// work and `count_started` after it. Launch each kernel with one thread. The flags are in host memory, and need no
// acquire or release.
extern "C" __global__ void mark_started(volatile u64* started) { *started = 1; }

extern "C" __global__ void count_started(u64* seen, const volatile u64* started, u64 streams) {
  u64 count = 0;
  for (u64 i = 0; i < streams; i++) count += started[i];
  *seen = count;
}
