"""Compiles the kernels below with Triton, into the triton.json.xz that test_calibration.py runs.

Triton's PTX runs correctly on real GPUs and was not written with this simulator in mind, so it tests the simulator's
reading of the PTX manual. Compiling needs no GPU:

    uv run --no-project --with triton==3.9.0 python tests/support/ptx_simulator/tests/make_triton_fixtures.py
"""

import json
import lzma
import math
import os
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr):
    """Pipelined with cp.async, so that Triton computes each swizzle in software. TA and TB: stored transposed."""
    i = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    j = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        ka, kb = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        left = tl.load(a + (ka * m + i if TA else i * k + ka), (i < m) & (ka < k), 0.0)
        right = tl.load(b + (j * k + kb if TB else kb * n + j), (j < n) & (kb < k), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + i * n + j, total.to(c.dtype.element_ty), (i < m) & (j < n))


@triton.jit
def attention(q, k, v, out, length, D: tl.constexpr, TV: tl.constexpr):
    """Causal. The weights feed the second product from registers. TV: the values are stored transposed."""
    rows, d = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, D)[None, :]
    query = tl.load(q + rows * D + d, rows < length, 0.0)
    peak, mass = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    total = tl.zeros((64, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 64, 64):
        keys = start + tl.arange(0, 64)[:, None]
        scores = tl.dot(query, tl.load(k + keys * D + d, keys < length, 0.0).T) * D**-0.5
        scores = tl.where(rows >= keys.T, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + (d * length + keys if TV else keys * D + d), keys < length, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + rows * D + d, (total / mass[:, None]).to(out.dtype.element_ty), rows < length)


@triton.jit
def column_sums(x, sums, count, peak):
    columns = tl.arange(0, 512)
    row = tl.load(x + tl.program_id(0) * 512 + columns)
    tl.atomic_add(sums + columns, row, sem="relaxed")
    tl.atomic_add(count, tl.sum((row > 0).to(tl.int32)), sem="relaxed")
    tl.atomic_max(peak, tl.max((row * 1000).to(tl.int32)), sem="relaxed")


@triton.jit
def tma_matmul(a, b, c, k, BK: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, BK):
        total = tl.dot(a.load([tl.program_id(0) * 64, start]), b.load([tl.program_id(1) * 64, start]).T, total)
    c.store([tl.program_id(0) * 64, tl.program_id(1) * 64], total.to(c.dtype))


@triton.jit
def tma_box(tensor, flat, i0, i1, i2, i3, i4, RANK: tl.constexpr, SIZE: tl.constexpr, ACTION: tl.constexpr):
    """Moves one box between a tensor map and a plain array, so that an error in TMA's layout cannot cancel."""
    corner = (i0, i1, i2, i3, i4)[:RANK]
    if ACTION == "load":
        tl.store(flat + tl.arange(0, SIZE), tensor.load(corner).reshape(SIZE))
    elif ACTION == "store":
        tensor.store(corner, tl.load(flat + tl.arange(0, SIZE)).reshape(tensor.block_shape))
    else:
        tensor.atomic_add(corner, tl.load(flat + tl.arange(0, SIZE)).reshape(tensor.block_shape))


@gluon.jit
def _tile(pointer, ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    return pointer + rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def wgmma_layouts(a, b, c, A: gl.constexpr, B: gl.constexpr):
    """64 x 64 by 64 x 128, in layouts that Triton does not pick by itself: operands many swizzle spans wide."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    left, right = gl.load(_tile(a, 64, 64, blocked)), gl.load(_tile(b, 64, 128, blocked))
    left = gl.allocate_shared_memory(left.dtype, [64, 64], A, left)
    right = gl.allocate_shared_memory(right.dtype, [64, 128], B, right)
    hopper.fence_async_shared()
    gl.store(_tile(c, 64, 128, mma), hopper.warpgroup_mma(left, right, gl.zeros((64, 128), gl.float32, mma)))


@gluon.jit
def transpose(x, out):
    """In by a cp.async that signals an mbarrier, through registers, and back to shared memory by stmatrix.trans."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    rows = gl.allocate_shared_memory(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16))
    columns = gl.allocate_shared_memory(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16, transposed=True))
    landed = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(landed, 128)
    hopper.async_copy.async_load(rows, _tile(x, 64, 64, blocked))
    hopper.async_copy.mbarrier_arrive(landed, increment_count=False)
    hopper.mbarrier.wait(landed, 0)
    columns.store(rows.load(mma))
    gl.store(_tile(out, 64, 64, blocked), columns.permute((1, 0)).load(blocked))


@gluon.jit
def _produce(a, b, left, right, full, empty, steps):
    for step in range(steps):
        stage = step % 2
        hopper.mbarrier.wait(empty.index(stage), (step // 2 & 1) ^ 1)
        hopper.mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        hopper.tma.async_load(a, [0, step * 64], full.index(stage), left.index(stage))
        hopper.tma.async_load(b, [step * 64, 0], full.index(stage), right.index(stage))


@gluon.jit
def _consume(c, left, right, full, empty, steps):
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros((64, 64), gl.float32, mma)
    for step in range(steps):
        stage = step % 2
        hopper.mbarrier.wait(full.index(stage), step // 2 & 1)
        total = hopper.warpgroup_mma(left.index(stage), right.index(stage), total)
        hopper.mbarrier.arrive(empty.index(stage))
    gl.store(_tile(c, 64, 64, mma), total)


@gluon.jit
def specialised_matmul(a, b, c, steps):
    """A producer warp and a consumer warpgroup, around a ring of two stages."""
    left = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        hopper.mbarrier.init(full.index(stage), 1)
        hopper.mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (c, left, right, full, empty, steps)), (_produce, (a, b, left, right, full, empty, steps))],
        [1],
        [24],
    )


def fixture(kernel, arch, types, aligned=True, options=None, **constants):
    """`aligned` promises that integer arguments are multiples of 16, as pointers always are."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    hinted = [i for i, name in enumerate(types) if name[0] == "*" or (aligned and name == "i32")]
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    compiled = triton.compile(
        source(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in hinted}),
        target=GPUTarget("cuda", arch, 32),
        options=options,
    )
    return {
        "kernel": compiled.metadata.name,
        "arch": arch,
        "types": types,
        "constants": {name: value for name, value in constants.items() if isinstance(value, int | str)},
        "threads": 32 * compiled.metadata.num_warps,
        "shared_bytes": compiled.metadata.shared,
        "tensor_maps": compiled.metadata.tensordesc_meta,
        "ptx": re.sub(r"[ \t]*//.*", "", compiled.asm["ptx"]),
    }


def descriptor(dtype, box, layout=""):
    return f"tensordesc<{dtype}[{','.join(map(str, box))}]{layout}>"


def shared_layout(swizzle, shape, transposed):
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, 16, transposed=transposed)
    # Without a swizzle, wgmma reads dense 8 x 8 matrices.
    fast, slow = (0, 1) if transposed else (1, 0)
    bits = [(axis, bit) for axis in (fast, slow) for bit in range(3)]
    bits += [(axis, bit) for axis in (fast, slow) for bit in range(3, shape[axis].bit_length() - 1)]
    return gl.SharedLinearLayout([[(axis == each) << bit for each in (0, 1)] for axis, bit in bits], alignment=128)


def fixtures():
    for arch, dtype, bm, bn, bk, ta, tb in [
        (80, "bf16", 64, 64, 32, False, False),
        (80, "fp16", 32, 16, 16, True, True),
        (80, "fp32", 64, 32, 32, False, True),
        (90, "bf16", 128, 256, 64, False, False),
        (90, "fp16", 64, 128, 64, True, True),
        (90, "fp16", 64, 32, 32, False, True),
        (90, "bf16", 64, 16, 16, False, True),
        (90, "fp32", 64, 64, 32, False, True),
    ]:
        types = [f"*{dtype}"] * 3 + ["i32"] * 3
        options = {"num_warps": 8 if bm == 128 else 4}
        name = f"matmul-sm{arch}-{dtype}-{bm}x{bn}x{bk}"
        yield name, fixture(matmul, arch, types, options=options, BM=bm, BN=bn, BK=bk, TA=ta, TB=tb)
    for arch, dtype, d, tv in [(80, "bf16", 64, False), (90, "bf16", 128, False), (90, "fp16", 64, True)]:
        yield f"attention-sm{arch}-{dtype}", fixture(attention, arch, [f"*{dtype}"] * 4 + ["i32"], D=d, TV=tv)
    for arch in (80, 90):
        yield f"column_sums-sm{arch}", fixture(column_sums, arch, ["*fp32", "*fp32", "*i32", "*i32"])
    for bk in (16, 32, 64):
        types = [descriptor("bf16", (64, bk))] * 2 + [descriptor("bf16", (64, 64)), "i32"]
        yield f"tma_matmul-{bk}", fixture(tma_matmul, 90, types, BK=bk)
    for action, dtype, box in [
        ("load", "fp16", (32, 8)),
        ("load", "fp16", (32, 16)),
        ("load", "fp16", (2, 16, 32)),
        ("load", "fp16", (2, 2, 8, 64)),
        ("load", "fp32", (2, 2, 2, 8, 32)),
        ("store", "fp16", (32, 16)),
        ("store", "fp16", (2, 2, 8, 64)),
        ("add", "fp32", (16, 16)),
        ("add", "fp32", (2, 2, 8, 32)),
    ]:
        types = [descriptor(dtype, box), f"*{dtype}", *["i32"] * 5]
        constants = {"RANK": len(box), "SIZE": math.prod(box), "ACTION": action}
        yield f"tma_box-{action}-{'x'.join(map(str, box))}", fixture(tma_box, 90, types, aligned=False, **constants)
    for swizzle in (0, 32, 64, 128):
        for major, ta, tb in [("k", False, True), ("mn", True, False)]:
            layouts = {"A": shared_layout(swizzle, (64, 64), ta), "B": shared_layout(swizzle, (64, 128), tb)}
            yield f"wgmma_layouts-{swizzle}-{major}", fixture(wgmma_layouts, 90, ["*bf16", "*bf16", "*fp32"], **layouts)
    yield "transpose", fixture(transpose, 90, ["*bf16", "*bf16"])
    tile = descriptor("bf16", (64, 64), f",{gl.NVMMASharedLayout(128, 16)!r}")
    types = [tile, tile, "*fp32", "i32"]
    yield "specialised_matmul", fixture(specialised_matmul, 90, types, aligned=False, options={"maxnreg": 128})


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    text = json.dumps({"triton": triton.__version__, "fixtures": dict(fixtures())})
    Path(__file__).with_name("triton.json.xz").write_bytes(lzma.compress(text.encode(), preset=9))
