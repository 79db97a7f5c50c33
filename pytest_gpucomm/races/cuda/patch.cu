// The function that an instrumented kernel calls before each access to global memory. `patches.py` has the same layout.
typedef unsigned long long u64;

constexpr unsigned SLOTS = 1024;

struct Slot {            // one instruction
  u64 key;               // its offset in the kernel, plus 1; 0 marks a free slot
  u64 release_time;      // set by the first warp that waits here
  unsigned warps;        // the classes of warps that were seen, or that are to be held
  unsigned flags;        // 1 if it reads, and 2 if it writes
  unsigned executions;   // how often the first block executed it, summed over its threads
  unsigned microseconds; // of the hold
};

struct LaunchPlan {
  u64 kernel_start;
  u64 has_holds; // 0 in a survey, which fills the slots
  Slot slots[SLOTS];
};

__device__ __forceinline__ u64 clock_time() {
  u64 time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
  return time;
}

__device__ __forceinline__ unsigned block_classes() { return blockIdx.x | blockIdx.y | blockIdx.z ? 0b1100 : 0b0011; }

__device__ __forceinline__ unsigned warp_class() {
  bool is_first_warp = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z) < 32;
  return block_classes() & (is_first_warp ? 0b0101 : 0b1010);
}

__device__ __forceinline__ Slot* find_slot(LaunchPlan* plan, u64 key, bool may_add) {
  for (unsigned probe = 0; probe < SLOTS; ++probe) {
    Slot* slot = &plan->slots[(key / 16 + probe) % SLOTS];
    u64 found = slot->key;
    if (!found && may_add) found = atomicCAS(&slot->key, 0, key);
    if (found == key) return slot;
    if (!found) return may_add ? slot : nullptr;
  }
  return nullptr;
}

extern "C" __device__ __noinline__ __attribute__((used))
int gpucomm_before_access(void* data, u64 pc, void*, unsigned, unsigned flags, const void*) {
  LaunchPlan* plan = static_cast<LaunchPlan*>(data);
  if (!plan) return 0;
  bool is_survey = !plan->has_holds;
  Slot* slot = find_slot(plan, pc - plan->kernel_start + 1, is_survey);
  if (!slot) return 0;
  if (is_survey) {
    if (block_classes() & 1) atomicAdd(&slot->executions, 1);
    if (!(*(volatile unsigned*)&slot->warps & warp_class())) {
      atomicOr(&slot->flags, flags & 3);
      atomicOr(&slot->warps, warp_class());
    }
  } else if (slot->warps & warp_class() || !(slot->warps & block_classes())) {
    u64 nanoseconds = slot->microseconds * 1000ull;
    // Blocks with no held warp wait for 1/16 of the hold. This lets the free warps of the held blocks run first.
    u64 early = slot->warps & warp_class() ? 0 : nanoseconds - nanoseconds / 16;
    // All warps share one release time, so a loop or a large grid is delayed only once.
    u64 release_time = *(volatile u64*)&slot->release_time;
    if (!release_time) {
      u64 proposed = clock_time() + nanoseconds;
      release_time = atomicCAS(&slot->release_time, 0, proposed);
      if (!release_time) release_time = proposed;
    }
    while (clock_time() < release_time - early) {
#if __CUDA_ARCH__ >= 700
      __nanosleep(2000);
#endif
    }
  }
  return 0;
}
