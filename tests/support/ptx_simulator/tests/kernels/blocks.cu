// Blocks draw tickets, and add that row of 64 numbers to a total in turn: a counter admits ticket n once it reaches n.
enum Bug {
  kNone,
  kNoTurns,
  kNoBarrierAfterAcquire,
  kNoBarrierBeforeRelease,
  kRelaxedLoad,
  kRelaxedAdd,
  kWaitForLater,
  kNoTicket
};

extern "C" __global__ void probe(const float* terms, float* total, int* turn, int atomic, int bug) {
  __shared__ int ticket;
  const int t = threadIdx.x;
  if (t == 0) ticket = bug == kNoTicket ? blockIdx.x : atomicAdd(turn + 1, 1);
  __syncthreads();
  const int admitted_at = ticket + (bug == kWaitForLater);
  for (int seen = -1; t == 0 && bug != kNoTurns && seen != admitted_at;) {
    if (bug == kRelaxedLoad) {
      asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
    } else {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
    }
  }
  if (bug != kNoBarrierAfterAcquire) __syncthreads();
  if (atomic) {
    atomicAdd(total + t, terms[64 * ticket + t]);
  } else {
    total[t] += terms[64 * ticket + t];
  }
  if (bug != kNoBarrierBeforeRelease) __syncthreads();
  if (t == 0) {
    if (bug != kRelaxedAdd) __threadfence();
    atomicAdd(turn, 1);
  }
}
