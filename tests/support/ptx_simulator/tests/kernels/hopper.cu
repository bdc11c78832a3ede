// Two consumer warpgroups each add A x (the sum of six 16 x 64 tiles) to the output, where A is all ones. A producer
// loads the tiles by TMA into a ring of two stages, and the results leave by a bulk reduction.
enum Bug {
  kNone,
  kNoBarrierAfterInit,
  kFewBytes,
  kManyBytes,
  kFewArrivals,
  kManyArrivals,
  kNoFullWait,
  kWrongParity,
  kNoEmptyWait,
  kEarlyRelease,
  kLappedWaiter,
  kNoWgmmaFence,
  kNoFenceAfterWrite,
  kReadAccumulator,
  kOverwriteA,
  kWarpSkipsWgmma,
  kNoProxyFence,
  kNoBarrierBeforeStore,
  kUnevenBarrier,
  kReuseBeforeStoreRead,
  kStoreAtExit,
  kLoadAtExit,
  kGreedyRegisters,
  kRiseToFewerRegisters,
  kStoreOverMbarrier
};

struct alignas(64) Parameters {
  char tiles[128];
  float* out;
  int bug;
};

struct Shared {
  char stages[2][16 * 128];
  float results[2][4][128];
  unsigned long long full[2], empty[2];
};
extern __shared__ __align__(1024) Shared shared[];

#define PTX(text, ...) asm volatile(text::__VA_ARGS__ : "memory")

__device__ int Address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void Wait(const void* barrier, int parity) {
  PTX("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }",
      "r"(Address(barrier)), "r"(parity));
}

__device__ void Produce(const Parameters& p) {
  PTX("setmaxnreg.dec.sync.aligned.u32 24;");
  if (threadIdx.x != 0 && !(p.bug == kLappedWaiter && threadIdx.x == 32)) return;
  PTX("prefetch.tensormap [%0];", "l"(p.tiles));
  for (int tile = 0; tile < 6 + (p.bug == kLoadAtExit); ++tile) {
    const int stage = tile % 2, full = Address(&shared->full[stage]);
    if (p.bug != kNoEmptyWait) Wait(&shared->empty[stage], tile / 2 % 2 ^ 1);
    if (threadIdx.x != 0) continue;
    const int bytes = p.bug == kFewBytes ? 1024 : p.bug == kManyBytes ? 4096 : 2048;
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(full), "r"(bytes));
    PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];",
        "r"(Address(shared->stages[stage])), "l"(p.tiles), "r"(16 * tile), "r"(full));
  }
}

__device__ void Consume(const Parameters& p, int group, int t) {
  const int bug = p.bug;
  if (bug == kGreedyRegisters) {
    PTX("setmaxnreg.inc.sync.aligned.u32 248;");
  } else if (bug == kRiseToFewerRegisters) {
    PTX("setmaxnreg.inc.sync.aligned.u32 160;");
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 240;");
  }
  float d[4] = {};
  unsigned a = 0x3f803f80;
#pragma unroll 1
  for (int tile = 0; tile < 6; ++tile) {
    const int stage = tile % 2;
    const auto release = [&] {
      if (t == 0) PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(Address(&shared->empty[stage])));
    };
    if (bug != kNoFullWait) Wait(&shared->full[stage], tile / 2 % 2 ^ (bug == kWrongParity));
    if (bug != kNoWgmmaFence) PTX("wgmma.fence.sync.aligned;");
    if (bug == kNoFenceAfterWrite) asm volatile("add.f32 %0, %0, %0;" : "+f"(d[0]));
    // MN-major with the 128-byte swizzle. Only the first eight of the 64 columns are used.
    const unsigned long long b = 1ull << 62 | 1024ull / 16 << 32 | Address(shared->stages[stage]) / 16;
    if (bug != kWarpSkipsWgmma || t >= 32) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1, 1, 1, 1;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+r"(a)
                   : "l"(b));
    }
    PTX("wgmma.commit_group.sync.aligned;");
    if (bug == kEarlyRelease) release();
    if (bug == kReadAccumulator) p.out[t] = d[3];
    if (bug == kOverwriteA) asm volatile("xor.b32 %0, %0, 1;" : "+r"(a));
    asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])::"memory");
    if (bug != kEarlyRelease) release();
  }

  for (int i = 0; i < 4; ++i) shared->results[group][i][t] = d[i];
  if (bug != kNoProxyFence) PTX("fence.proxy.async;");
  if (bug != kNoBarrierBeforeStore)
    PTX("bar.sync %0, %1;", "r"(1 + group), "r"(bug == kUnevenBarrier && t < 32 ? 256 : 128));
  if (t != 0) return;
  PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 2048;", "l"(p.out),
      "r"(Address(shared->results[group])));
  PTX("cp.async.bulk.commit_group;");
  if (bug == kReuseBeforeStoreRead) shared->results[group][0][0] = -1;
  if (bug != kStoreAtExit) PTX("cp.async.bulk.wait_group.read 0;");
}

extern "C" __global__ __launch_bounds__(384, 1) void probe(const __grid_constant__ Parameters p) {
  if (threadIdx.x < 2) {
    PTX("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(Address(&shared->full[threadIdx.x])));
    PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(Address(&shared->empty[threadIdx.x])),
        "r"(2 + (p.bug == kFewArrivals) - (p.bug == kManyArrivals)));
    PTX("fence.mbarrier_init.release.cluster;");
    if (p.bug == kStoreOverMbarrier) shared->full[threadIdx.x] = 0;
  }
  if (p.bug != kNoBarrierAfterInit) __syncthreads();
  threadIdx.x < 128 ? Produce(p) : Consume(p, threadIdx.x / 128 - 1, threadIdx.x % 128);
}
