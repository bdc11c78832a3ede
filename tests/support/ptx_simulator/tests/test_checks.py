"""Each check fires on a kernel with one fault, under every schedule tried, and is quiet once the fault is mended."""

import re
import struct

import numpy as np
import pytest
from ml_dtypes import bfloat16

from jax_attn._backends.cuda import nvrtc
from support.ptx_simulator import SimulatorError, encode_tensor_map, launch
from support.ptx_simulator.tests.probes import Faulty, run, run_body

SEEDS = range(8)
AMPERE, BLOCKS, HOPPER = Faulty("ampere.cu"), Faulty("blocks.cu"), Faulty("hopper.cu")


def ampere(bug, seed):
    tiles, sums = np.arange(8 * 64 * 4, dtype=np.int32).reshape(8, 64, 4), np.zeros(64, np.int32)
    # A gap after the tiles, so that an overrun cannot land in another array.
    tiles = np.concatenate([tiles, tiles])[:8]
    run(AMPERE.source, tiles, sums, threads=64, shared_bytes=2048, extra=AMPERE.code(bug), seed=seed)
    np.testing.assert_array_equal(sums, tiles.sum((0, 2))[63 - (np.arange(64) ^ 1)])


def blocks(bug, seed, atomic=False):
    terms = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    total, turn = np.zeros(64, np.float32), np.zeros(2, np.int32)
    extra = struct.pack("i", atomic) + BLOCKS.code(bug)
    report = run(BLOCKS.source, terms, total, turn, blocks=5, threads=64, extra=extra, seed=seed)
    np.testing.assert_array_equal(total, sum(terms))
    return report


def hopper(bug, seed, **options):
    tiles = np.random.default_rng(0).integers(-4, 5, (6 * 16, 64)).astype(bfloat16)
    out = np.zeros((4, 128), np.float32)
    tensor_map = encode_tensor_map(9, tiles.ctypes.data, (64, 96), (128,), (64, 16), (1, 1), 0, 3, 0, 0)
    launch(
        nvrtc.compile_kernel(HOPPER.source, "probe", "sm_90a").ptx,
        "probe",
        grid=(1, 1, 1),
        block=(384, 1, 1),
        shared_bytes=8192 + 32,
        parameters=(tensor_map + struct.pack("Q", out.ctypes.data) + HOPPER.code(bug)).ljust(192, b"\0"),
        memory=[tiles, out],
        seed=seed,
        **options,
    )
    columns = 2 * (np.arange(128) % 4) + np.arange(4)[:, None] % 2
    np.testing.assert_array_equal(out, 2 * tiles.astype(np.float32).sum(0)[columns])


RACE_BETWEEN_BLOCKS = r"block (\d) .*race on byte \d+ of memory\[1\].* by block (?!\1)"
FAULTS = {
    ampere: {
        "NoWait": r"race on shared.* by a cp.async of warp \d",
        "ShortWait": r"race on shared.* by a cp.async of warp \d",
        "NoCommit": r"race on shared.* by a cp.async of warp \d",
        "NoBarrierBeforeRead": r"race on shared",
        "NoBarrierBeforeReuse": r"race on shared.*(this write after the read by warp|after the write by a cp.async)",
        "NoWarpSync": r"warp (\d), lane 0, .*race on shared.*this read after the write by warp \1, lane 1",
        "CopyAtExit": r"exit while the cp.async at line",
        "CopyPastTheEnd": r"out of bounds: 16 bytes at global .* in memory\[0\]",
        "MisalignedCopy": r"misaligned: 16 bytes at global",
        "SharedOverrun": r"out of bounds: 16 bytes at shared",
    },
    blocks: {
        "NoTurns": RACE_BETWEEN_BLOCKS,
        "NoBarrierAfterAcquire": RACE_BETWEEN_BLOCKS,
        "NoBarrierBeforeRelease": RACE_BETWEEN_BLOCKS,
        "RelaxedLoad": RACE_BETWEEN_BLOCKS,
        "RelaxedAdd": RACE_BETWEEN_BLOCKS,
        "WaitForLater": r"ld.acquire.*endless spin",
    },
    hopper: {
        "NoBarrierAfterInit": r"not initialised",
        "FewBytes": r"wrong byte count.* 1024 bytes more",
        "ManyBytes": r"(?s)deadlock.*lacks 0 of 1 arrivals and 2048 bytes",
        "FewArrivals": r"(?s)deadlock.*lacks 1 of 3 arrivals",
        "ManyArrivals": r"too many arrivals|race on shared.*by a wgmma|lapped",
        "NoFullWait": r"race on shared|too many arrivals|lapped",
        "WrongParity": r"race on shared|too many arrivals|lapped|deadlock",
        "NoEmptyWait": r"too many arrivals|race on shared",
        "EarlyRelease": r"race on shared.*this write after the read by a wgmma of warpgroup",
        "LappedWaiter": r"lapped.* warp 1 |(?s:deadlock.*warp 1, lane 0)",
        "NoWgmmaFence": r"missing wgmma.fence before the first",
        "NoFenceAfterWrite": r"missing wgmma.fence between .* `add.f32",
        "ReadAccumulator": r"st.global.*uses a result of the wgmma at .*in flight",
        "OverwriteA": r"xor.b32.*overwrites a register of the wgmma",
        "WarpSkipsWgmma": r"(?s)deadlock.*waits for the other warps of its warpgroup|lapped|race on shared",
        "NoProxyFence": r"missing fence.proxy.async between this read .* `st.shared",
        "NoBarrierBeforeStore": r"race on shared",
        "UnevenBarrier": r"barrier \d has a thread count of (128|256) here, and of (256|128)",
        "ReuseBeforeStoreRead": r"race on shared.*after the read by a bulk store",
        "StoreAtExit": r"exit while the bulk store",
        "LoadAtExit": r"exit while the bulk load",
        "GreedyRegisters": r"(?s)deadlock.*setmaxnreg asks for more than have been given up",
        "RiseToFewerRegisters": r"has 168 registers a thread, so it cannot rise to 160",
        "StoreOverMbarrier": r"mbarrier at shared address \d+ was overwritten",
    },
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_mended_kernel_is_right_and_raises_no_alarm(kernel):
    for seed in SEEDS:
        kernel("None", seed)


@pytest.mark.parametrize(("kernel", "bug"), [(kernel, bug) for kernel, bugs in FAULTS.items() for bug in bugs])
def test_fault_is_found(kernel, bug):
    for seed in SEEDS:
        with pytest.raises(SimulatorError, match=FAULTS[kernel][bug]):
            kernel(bug, seed)


def test_waiting_by_the_block_index_works_only_while_blocks_start_in_order():
    for seed in (0, 2, 4, 6):
        blocks("NoTicket", seed)
    for seed in (1, 3):
        with pytest.raises(SimulatorError, match="endless spin"):
            blocks("NoTicket", seed)


MEET = "atomicAdd(data, 1); while (*(volatile int*)data < gridDim.x);"


@pytest.mark.parametrize("resident", [1, 2, 3, 4])
def test_so_many_blocks_are_resident_and_no_more(resident):
    run_body(MEET, blocks=resident, threads=1, seed=2 * resident - 2)
    with pytest.raises(SimulatorError, match="endless spin"):
        run_body(MEET, blocks=resident + 1, threads=1, seed=2 * resident - 2)


def test_message_locates_both_parties_of_a_race():
    with pytest.raises(SimulatorError) as caught:
        ampere("NoWarpSync", 0)
    lines = nvrtc.compile_kernel(AMPERE.source, "probe", "sm_80").ptx.splitlines()
    quoted = re.findall(r"line (\d+) `(.*?)`", str(caught.value))
    assert str(caught.value).startswith("probe: block 0 (0, 0, 0), warp ")
    assert [text[:9] for _, text in quoted] == ["ld.shared", "st.shared"]
    assert all(lines[int(number) - 1].split() == text.split() for number, text in quoted)


def test_registers_at_entry_set_the_budget():
    with pytest.raises(SimulatorError, match="setmaxnreg asks for more"):
        hopper("None", 0, registers=160)
    with pytest.raises(SimulatorError, match="384 threads of 176 registers exceed"):
        hopper("None", 0, registers=176)


@pytest.mark.parametrize(
    ("bug", "unordered"), [("None", 0), ("NoTurns", 4 * 64), ("NoBarrierAfterAcquire", 4 * 63), ("RelaxedAdd", 4 * 64)]
)
def test_additions_that_could_come_in_either_order_are_counted(bug, unordered):
    assert blocks(bug, 0, atomic=True).unordered_additions == unordered


BULK_ADD_IN_TURN = """
    const int barrier = 1024 + 128, mine = 64 + 32 * blockIdx.x;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 128, [%0];"
                 "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                 :: "r"(barrier), "r"(1024), "l"(data + mine) : "memory");
    for (int turn = -1; turn != blockIdx.x;) asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(turn) : "l"(data));
    asm volatile("FENCE; cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 128;"
                 "cp.async.bulk.commit_group; cp.async.bulk.WAIT 0; red.release.gpu.add.s32 [%2], 1;"
                 :: "l"(data + 32), "r"(1024), "l"(data) : "memory");"""


@pytest.mark.parametrize(
    ("fence", "wait", "unordered"),
    [
        ("fence.proxy.async", "wait_group", 0),
        ("fence.proxy.async.global", "wait_group", 0),
        ("fence.proxy.async.shared::cta", "wait_group", 2 * 32),
        ("fence.proxy.async", "wait_group.read", 2 * 32),
    ],
)
def test_bulk_reductions_of_two_blocks_are_ordered_by_a_full_wait_and_a_proxy_fence(fence, wait, unordered):
    data = np.zeros((5, 32), np.float32)
    data[2:] = np.arange(3 * 32).reshape(3, 32)
    body = BULK_ADD_IN_TURN.replace("FENCE", fence).replace("WAIT", wait)
    report = run_body(body, data, arch="sm_90a", blocks=3, threads=1, shared_bytes=136)
    np.testing.assert_array_equal(data[1], data[2:].sum(0))
    assert report.unordered_additions == unordered


def test_odd_seeds_shuffle_the_blocks():
    def order(seed):
        data = np.zeros(9, np.int32)
        run_body("data[atomicAdd(data + 8, 1)] = blockIdx.x;", data, blocks=8, threads=1, seed=seed)
        return tuple(data[:8])

    assert order(0) == order(8) == tuple(range(8))
    assert order(1) == order(1)
    assert len({order(seed) for seed in (0, 1, 3, 5)}) == 4


def test_seeds_vary_the_order_of_warps():
    def order(seed):
        data = np.zeros(9, np.int32)
        run_body("if (t % 32 == 0) data[atomicAdd(data + 8, 1)] = t;", data, threads=256, seed=seed)
        return tuple(data)

    assert len({order(seed) for seed in range(4)}) == 4


LDMATRIX = 'asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(data[t]) : "r"(1024 + 16 * t));'
INIT = 'if (!t) asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(1024), "r"(data[0] + COUNT));'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("data[0] = t;", r"lane 1, .*race on byte 0 of memory\[0\].*by block 0, warp \d, lane 0"),
        ("if (!t) data[0] = 1;", r"block 1 .*race on byte 0 of memory\[0\].*by block 0"),
        ("if (!t) blockIdx.x ? data[1] = atomicAdd(data, 1) : data[0] = 1;", r"block 1 .*race on byte 0"),
        ("if (!t) blockIdx.x ? data[0] = 1 : data[1] = data[0];", r"this write after the read by block 0"),
        ("data[t + 1] = 0;", r"warp 1, lane 31, .*out of bounds.*byte 256 of the 256"),
        ("if (!t) *(long long*)(data + 1) = 0;", r"misaligned: 8 bytes"),
        ("int own[4] = {t, 1, 2, 3}; own[data[1]] = 5; data[t] = own[data[0] + 4];", r"out of bounds.*local memory"),
        ("data[t] = t; __syncthreads(); shared[t] = __ldg(data + 63 - t);", r"non-coherent load.*`st.global"),
        ("shared[0] = t;", r"race on shared address 1024"),
        ("shared[t] = t;" + LDMATRIX, r"ldmatrix.*race on shared|race on shared.*ldmatrix"),
        (f"if (t % 32) {LDMATRIX}", r"needs a whole warp|diverged"),
        ("if (t % 32) data[t] = __shfl_sync(~0u, t, 1); __syncthreads();", r"(?s)deadlock.*diverged"),
        ("data[t] = __shfl_sync(0xffff, t, 1);", r"lane 16, .*not in its member mask"),
        ('asm volatile("bar.sync %0, 64;" :: "r"(t / 32));', r"(?s)deadlock.*barrier 1 has 32 of 64 threads"),
        ('asm volatile("bar.sync 1, %0;" :: "r"(data[0] + 96));', r"from 32 to the block's 64; got 96"),
        ('asm volatile("bar.sync %0;" :: "r"(data[0] + 16));', r"there are 16 barriers"),
        ('if (t < 32) asm volatile("bar.arrive 1, 64; bar.arrive 1, 64;");', r"arrives at barrier 1 twice"),
        (INIT.replace("COUNT", "(1 << 20)"), r"count must be 1 to 1048575"),
        (INIT.replace("COUNT", "1") * 2, r"still valid"),
        ("while (!*(volatile int*)data);", r"endless spin"),
        ("if (t == 37) __trap();", r"warp 1, lane 5, line \d+ `trap;`"),
    ],
)
def test_small_fault_is_found(body, message):
    with pytest.raises(SimulatorError, match=message):
        run_body(body, blocks=2, threads=64, shared_bytes=1024)


def test_write_to_a_read_only_array():
    data = np.zeros(64, np.int32)
    data.flags.writeable = False
    with pytest.raises(SimulatorError, match=r"write to byte 0 of memory\[0\], which is read-only"):
        run_body("data[t] = 1;", data)


T = np.arange(64)
COPY_AND_ARRIVE = """
    if (!t) asm volatile("mbarrier.init.shared.b64 [%0], 32;" :: "r"(1536));
    data[t] = t;
    __syncthreads();
    if (t < 32) asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [%2];"
                             :: "r"(1024 + 4 * t), "l"(data + t), "r"(1536) : "memory");
    asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                 :: "r"(1536) : "memory");
    data[t] = shared[31 - t % 32];"""
HAND_OVER = """
    if (t < 32) { shared[t] = t; data[t] = 0; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
    else { asm volatile("bar.sync 1, 64;" ::: "memory"); data[t] = shared[63 - t]; }"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("data[t] = shared[t];", -1),  # All ones, which is NaN.
        ('shared[t / 32] = 7; asm volatile("" ::: "memory"); data[t] = shared[t / 32];', 7),
        ("((char*)shared)[t] = t; __syncthreads(); data[t] = ((char*)shared)[63 - t];", 63 - T),
        ("shared[t] = t; __syncwarp(0xffff << (t & 16)); data[t] = shared[t ^ 15];", T ^ 15),
        ("if (!t) *shared = 0; __syncthreads(); atomicAdd(shared, t); __syncthreads(); data[t] = *shared;", T.sum()),
        ("if (t >= 40) return; shared[t] = t; __syncthreads(); data[t] = shared[39 - t];", (39 - T) * (T < 40)),
        ("if (t == 63) atomicExch(data, 5); while (!*(volatile int*)data); if (t) data[t] = 5;", 5),
        ("for (int i = 0; i < t; ++i) data[t] += i * data[t] % 3 + 1; data[t] = __shfl_xor_sync(~0u, t, 1);", T ^ 1),
        (HAND_OVER, (63 - T) * (T >= 32)),
        (COPY_AND_ARRIVE, 31 - T % 32),
    ],
)
def test_legal_pattern_raises_no_alarm(body, expected):
    for seed in SEEDS:
        data = np.zeros(64, np.int32)
        run_body(body, data, threads=64, shared_bytes=1024, seed=seed)
        np.testing.assert_array_equal(data, expected)
