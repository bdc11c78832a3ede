// Blocks add their 64 numbers to a total, each in its turn: a counter admits block b once it reaches b.
enum Bug { kNone, kNoTurns, kNoBarrierAfterAcquire, kNoBarrierBeforeRelease, kRelaxedLoad, kRelaxedAdd, kWaitForLater };

extern "C" __global__ void probe(const float* terms, float* total, int* turn, int atomic, int bug) {
  const int t = threadIdx.x, admitted_at = blockIdx.x + (bug == kWaitForLater);
  for (int seen = -1; t == 0 && bug != kNoTurns && seen != admitted_at;) {
    if (bug == kRelaxedLoad) {
      asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
    } else {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
    }
  }
  if (bug != kNoBarrierAfterAcquire) __syncthreads();
  if (atomic) {
    atomicAdd(total + t, terms[64 * blockIdx.x + t]);
  } else {
    total[t] += terms[64 * blockIdx.x + t];
  }
  if (bug != kNoBarrierBeforeRelease) __syncthreads();
  if (t == 0) {
    if (bug != kRelaxedAdd) __threadfence();
    atomicAdd(turn, 1);
  }
}
