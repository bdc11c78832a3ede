"""PTX from the CuTe DSL, with the forms that Triton does not emit, gives the right answers here and raises no alarm."""

import itertools
import json
import lzma
import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from jax_attn._backends.cuda import nvrtc
from support.ptx_simulator import SimulatorError, encode_tensor_map, launch

FIXTURES = json.loads(lzma.decompress(Path(__file__).with_name("cute.json.xz").read_bytes()))["fixtures"]
SHARED_BYTES = 48 * 1024  # Enough for any of them.

# As in make_cute_fixtures.py, but in NumPy's order of axes.
BOX = (2, 2, 8, 32)
CORNERS = [(0, 1, 3, 4), (2, 0, 16, 32)]
TENSOR = (3, 3, 21, 56)  # The second box overhangs it along three axes.

# The DSL's spelling, the kernels' spelling, and operands for either: a global address, a shared one, an int, a float.
SPELLINGS = {
    "expect_tx": ("mbarrier.expect_tx.relaxed.cta.shared.b64", "mbarrier.expect_tx.shared::cta.b64", "[%1], %2"),
    "tma": (
        "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes",
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "[%1], [%0, {%2, %2, %2, %2}], [%1+1024]",
    ),
    "red": ("red.relaxed.gpu.global.add.f32", "red.global.add.f32", "[%0], %3"),
    "red.v4": ("red.relaxed.gpu.global.add.v4.f32", "red.global.add.v4.f32", "[%0], {%3, %3, %3, %3}"),
    "wait_all": ("cp.async.commit_group; cp.async.wait_group 0", "cp.async.wait_all", ""),
}
seeds = pytest.mark.parametrize("seed", range(4))


def edited(fixture, old, new=""):
    ptx, count = re.subn(old, new, fixture["ptx"])
    assert count, old
    return fixture | {"ptx": ptx}


def in_both_spellings(name, *forms):
    respelled = FIXTURES[name]
    for theirs, ours, _ in (SPELLINGS[form] for form in forms):
        respelled = edited(respelled, r"\s+".join(map(re.escape, theirs.split())), ours)
    return pytest.mark.parametrize("fixture", [FIXTURES[name], respelled], ids=["as compiled", "respelled"])


def as_compiled(name):
    return pytest.mark.parametrize("fixture", [FIXTURES[name]], ids=["as compiled"])


def run(fixture, *arrays, mapped=(), seed=0):
    """Every parameter is a pointer. `mapped` holds the arrays that the kernel reaches through a tensor map."""
    return launch(
        fixture["ptx"],
        fixture["kernel"],
        grid=(fixture["blocks"], 1, 1),
        block=(fixture["threads"], 1, 1),
        shared_bytes=SHARED_BYTES,
        parameters=np.array([array.ctypes.data for array in arrays], np.uint64).tobytes(),
        memory=[*arrays, *mapped],
        seed=seed,
    )


def integers(dtype, *shape):
    """Small whole numbers, whose products and sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tensor_map_of(tensor):
    """Of float32, with the 128-byte swizzle, and aligned in global memory."""
    layout = tensor.shape[::-1], tensor.strides[-2::-1], BOX[::-1], [1] * 4
    space = np.zeros(192, np.uint8)
    aligned = space[-space.ctypes.data % 64 :][:128]
    aligned[:] = np.frombuffer(encode_tensor_map(7, tensor.ctypes.data, *layout, 0, 3, 0, 0), np.uint8)
    return aligned


def window(corner):
    return tuple(slice(start, start + extent) for start, extent in zip(corner, BOX, strict=True))


def padded(tensor):
    return np.pad(tensor, [(0, extent) for extent in BOX])


@seeds
@as_compiled("exchange")
def test_named_barriers(fixture, seed):
    x, out = noise(5, 256), np.zeros((5, 256), np.float32)
    report = run(fixture, x, out, seed=seed)
    np.testing.assert_array_equal(out, x[:, ::-1])
    assert report.instructions["bar.arrive"] == 5 * 2 * 8


@seeds
@as_compiled("compact")
def test_votes_and_an_atomic_counter(fixture, seed):
    x, drawn = integers(np.int32, 24, 32), np.zeros(1, np.uint32)
    x[:5], x[5] = np.arange(1, 33), -1
    x[1, 0] = x[2, 31] = 0
    out, whole = np.zeros_like(x), np.full_like(x, -1)
    run(fixture, x, drawn, out, whole, seed=seed)
    np.testing.assert_array_equal(out, [np.pad(row[row > 0], (0, (row <= 0).sum())) for row in x])
    np.testing.assert_array_equal(whole, np.broadcast_to((x > 0).all(1, keepdims=True), x.shape))
    assert drawn[0] == 24 + 2 * 3  # Each warp draws one too many.


@in_both_spellings("column_sums", "red", "red.v4")
def test_reductions_from_registers(fixture):
    x, singly, in_fours = integers(np.float32, 7, 128), np.ones(128, np.float32), np.ones(128, np.float32)
    report = run(fixture, x, singly, in_fours, seed=1)
    np.testing.assert_array_equal([singly, in_fours], [1 + x.sum(0)] * 2)
    assert report.unordered_additions == 6 * 2 * 128
    once, together = (16 + (sums.ctypes.data % 32 > 0) for sums in (singly, in_fours))  # Sectors of one instruction.
    assert (report.added_bytes, report.added_sectors) == (7 * 2 * 512, 7 * (4 * once + together))


@seeds
@as_compiled("last_sums_all")
def test_a_count_of_finished_blocks(fixture, seed):
    x, out = integers(np.float32, 6, 32), np.zeros(32, np.float32)
    run(fixture, x, np.zeros_like(x), np.zeros(1, np.uint32), np.zeros(1, np.int32), out, seed=seed)
    np.testing.assert_array_equal(out, 2 * x.sum(0))


@seeds
@in_both_spellings("reverse", "wait_all")
def test_waiting_for_every_copy(fixture, seed):
    x, out = noise(128, 4), np.zeros((128, 4), np.float32)
    run(fixture, x, out, seed=seed)
    np.testing.assert_array_equal(out, x[::-1])


@seeds
@in_both_spellings("load_boxes", "expect_tx", "tma")
def test_tma_loads(fixture, seed):
    x, out = noise(*TENSOR), np.ones((2, *BOX), np.float32)
    report = run(fixture, tensor_map_of(x), out, mapped=[x], seed=seed)
    np.testing.assert_array_equal(out, [padded(x)[window(corner)] for corner in CORNERS])
    assert report.instructions["prefetch.tensormap"] == 1


@seeds
@as_compiled("add_in_turn")
def test_tma_reductions_in_turn(fixture, seed):
    x, drawn, turn, total = noise(5, 2, *BOX), np.zeros(1, np.uint32), np.zeros(1, np.int32), noise(*TENSOR)
    expected = padded(total)
    for boxes in x:  # These sums round, so that another order would show.
        for corner, box in zip(CORNERS, boxes, strict=True):
            expected[window(corner)] += box
    report = run(fixture, x, drawn, turn, tensor_map_of(total), mapped=[total], seed=seed)
    np.testing.assert_array_equal(total, expected[tuple(map(slice, TENSOR))])
    assert (turn[0], report.unordered_additions) == (5, 0)
    assert report.instructions["fence.proxy.async.global"] == 5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ld.acquire", "ld.relaxed"),
        ("st.release", "st.relaxed"),
        (r"cp.async.bulk.wait_group\s+0;", ""),
        ("fence.proxy.async.global;", ""),
    ],
    ids=["no acquire", "no release", "only the reads are waited for", "no proxy fence"],
)
def test_tma_reductions_are_unordered_without_their_synchronisation(old, new):
    x, drawn, turn, total = noise(5, 2, *BOX), np.zeros(1, np.uint32), np.zeros(1, np.int32), noise(*TENSOR)
    fixture = edited(FIXTURES["add_in_turn"], old, new)
    report = run(fixture, x, drawn, turn, tensor_map_of(total), mapped=[total])
    assert report.unordered_additions == 4 * sum(total[window(corner)].size for corner in CORNERS)


@pytest.mark.parametrize(
    ("test", "name", "old", "new", "message"),
    [
        (test_named_barriers, "exchange", r"bar.arrive[^;]*;", "", "deadlock"),
        (test_named_barriers, "exchange", r"bar.arrive", "bar.sync", "deadlock"),
        (test_named_barriers, "exchange", r"bar.(arrive|sync)[^;]*;", "", "race on shared"),
        (test_named_barriers, "exchange", r"(st.shared[^;]*;)\s*(bar.arrive[^;]*;)", r"\2\1", "race on shared"),
        (test_waiting_for_every_copy, "reverse", r"cp.async.wait_group[^;]*;", "", "race on shared.*by a cp.async"),
        (test_waiting_for_every_copy, "reverse", r"cp.async.commit_group;", "", "race on shared.*by a cp.async"),
        (test_a_count_of_finished_blocks, "last_sums_all", "red.release", "red.relaxed", "race on byte"),
        (test_tma_loads, "load_boxes", r"mbarrier.expect_tx[^;]*;", "", "wrong byte count"),
        (test_tma_reductions_in_turn, "add_in_turn", r"cp.async.bulk.wait_group.read[^;]*;", "", "race on shared"),
        (test_tma_reductions_in_turn, "add_in_turn", r"st.release[^;]*;", "", "endless spin"),
    ],
)
def test_a_fixture_fails_without_its_synchronisation(test, name, old, new, message):
    with pytest.raises(SimulatorError, match=message):
        test(edited(FIXTURES[name], old, new), seed=0)


@pytest.mark.parametrize(
    ("n", "major"), [*itertools.product(range(16, 257, 16), ["k", "mn"]), *itertools.product([24, 40, 56], ["k"])]
)
def test_wgmma_widths(n, major):
    """B is K-major, or else MN-major with A in registers."""
    a, b, c = integers(bfloat16, 64, 64), integers(bfloat16, 64, n), np.zeros((n, 64), np.float32)
    report = run(FIXTURES[f"matmul-{n}-{major}"], np.ascontiguousarray(a.T), b, c)
    np.testing.assert_array_equal(c.T, a.astype(np.float64) @ b.astype(np.float64))
    assert report.instructions[f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16"] == 4 * 4


@pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")
@pytest.mark.parametrize(("theirs", "ours", "operands"), SPELLINGS.values(), ids=SPELLINGS)
def test_ptxas_assembles_both_spellings_alike(theirs, ours, operands):
    def cubin(statement):
        source = f"""extern "C" __global__ void probe(float* global, unsigned shared, int i, float x) {{
          asm volatile("cp.async.cg.shared.global [%1], [%0], 16; {statement}"
                       ::"l"(global), "r"(shared), "r"(i), "f"(x));
        }}"""
        return nvrtc.compile_kernel(source, "probe", "sm_90a").cubin

    assert cubin(f"{theirs} {operands};") == cubin(f"{ours} {operands};") != cubin("")
