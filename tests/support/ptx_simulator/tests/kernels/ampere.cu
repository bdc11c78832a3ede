// Sums eight tiles of 64 x 4 integers through a two-stage cp.async pipeline. Each thread adds up what a thread of the
// other warp copied, then trades its sum with its neighbour through shared memory.
enum Bug {
  kNone,
  kNoWait,
  kShortWait,
  kNoCommit,
  kNoBarrierBeforeRead,
  kNoBarrierBeforeReuse,
  kNoWarpSync,
  kCopyAtExit,
  kCopyPastTheEnd,
  kMisalignedCopy,
  kSharedOverrun
};

extern __shared__ int4 stages[][64];

extern "C" __global__ void probe(const int4* tiles, int* sums, int bug) {
  const int t = threadIdx.x;
  const auto copy = [&](int tile) {
    const int stage = bug == kSharedOverrun ? tile : tile % 2;
    const char* source = reinterpret_cast<const char*>(tiles + 64 * tile + t) + 4 * (bug == kMisalignedCopy);
    const int bytes = tile < 8 || bug == kCopyPastTheEnd ? 16 : 0;
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(int(__cvta_generic_to_shared(&stages[stage][t]))),
        "l"(source), "r"(bytes)
        : "memory");
    if (bug != kNoCommit) asm volatile("cp.async.commit_group;" ::: "memory");
  };
  int sum = 0;
  copy(0);
#pragma unroll 1
  for (int tile = 0; tile < 9; ++tile) {  // The ninth is zero fill, from beyond the array.
    if (tile < 8) {
      copy(tile + 1);
    } else {
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
    if (bug == kShortWait) {
      asm volatile("cp.async.wait_group 2;" ::: "memory");
    } else if (bug != kNoWait) {
      asm volatile("cp.async.wait_group 1;" ::: "memory");
    }
    if (bug != kNoBarrierBeforeRead) __syncthreads();
    const int4 value = stages[tile % 2][63 - t];
    sum += value.x + value.y + value.z + value.w;
    if (bug != kNoBarrierBeforeReuse) __syncthreads();
  }
  stages[1][t].x = sum;
  if (bug != kNoWarpSync) __syncwarp();
  sums[t] = stages[1][t ^ 1].x;
  if (bug == kCopyAtExit) copy(0);
}
