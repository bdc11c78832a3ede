"""Compiles the kernels below with NVIDIA's CuTe DSL, into the cute.json.xz that test_cute_calibration.py runs.

They use forms of instructions that Triton does not emit. None has inline PTX: the DSL spells each instruction, orders
its operands, and computes the swizzles, descriptors and fragment layouts. Compiling needs no GPU. In this folder:

    uv run --no-project --with nvidia-cutlass-dsl==4.9.0 --with numpy python make_cute_fixtures.py
"""

import json
import lzma
import math
import re
import tempfile
from pathlib import Path

import cutlass
from cutlass import AddressSpace, BFloat16, Constexpr, Float32, Int32, Uint32, cute
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.experimental import primitives
from cutlass.memory import SmemAllocator
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import hopper_helpers

BOX = (32, 8, 2, 2)  # Innermost first, as is every shape here.
BOX_BYTES = 4 * math.prod(BOX)
CORNERS = [[4, 3, 1, 0], [32, 16, 0, 2]]


@cute.kernel
def exchange(x: cute.Tensor, out: cute.Tensor):
    """Two warpgroups swap halves of each row. Each signals the other before it waits, so an arrival must not block."""
    thread = arch.thread_idx()[0]
    mine, theirs = thread // 128, 1 - thread // 128
    written, read = 1, 3  # Each warpgroup has a barrier of either kind.
    buffer = SmemAllocator().allocate_tensor(Float32, cute.make_layout(256))
    for row in range(x.shape[1]):
        buffer[thread] = x[thread, row]
        arch.barrier_arrive(barrier_id=written + theirs, number_of_threads=256)
        arch.barrier(barrier_id=written + mine, number_of_threads=256)
        out[thread, row] = buffer[255 - thread]
        arch.barrier_arrive(barrier_id=read + theirs, number_of_threads=256)
        arch.barrier(barrier_id=read + mine, number_of_threads=256)


@cute.kernel
def compact(x: cute.Tensor, drawn: cute.Tensor, out: cute.Tensor, whole: cute.Tensor):
    """Warps draw rows from a counter, move each row's positive values to its front, and note whether that is all."""
    lane = arch.lane_idx()
    row = _draw(drawn)
    while row < x.shape[1]:
        positive = x[lane, row] > 0
        before = arch.vote_ballot_sync(positive) & ((1 << lane) - 1)
        whole[lane, row] = Int32(arch.vote_all_sync(positive))
        if positive:
            out[arch.popc(before), row] = x[lane, row]
        row = _draw(drawn)


@cute.jit
def _draw(counter: cute.Tensor):
    ticket = Uint32(0)
    if arch.lane_idx() == 0:
        ticket = arch.atomic_add(counter.iterator, Uint32(1))
    return Int32(arch.shuffle_sync(ticket, 0))


@cute.kernel
def column_sums(x: cute.Tensor, singly: cute.Tensor, in_fours: cute.Tensor):
    thread, row = arch.thread_idx()[0], arch.block_idx()[0]
    for i in cutlass.range_constexpr(4):
        arch.red(
            singly.iterator + 4 * thread + i, x[i, thread, row], op="add", dtype=Float32, sem="relaxed", scope="gpu"
        )
    arch.red(
        in_fours.iterator + 4 * thread,
        x[None, thread, row].load().ir_value(),
        op="add",
        dtype=Float32,
        sem="relaxed",
        scope="gpu",
    )


@cute.kernel
def last_sums_all(x: cute.Tensor, doubled: cute.Tensor, drawn: cute.Tensor, written: cute.Tensor, out: cute.Tensor):
    """Each block doubles a row and counts itself. The last to start waits for the full count, and sums the rows."""
    lane, ticket = arch.thread_idx()[0], _draw(drawn)
    rows = cute.size(x, [1])
    doubled[lane, ticket] = 2 * x[lane, ticket]
    arch.sync_warp()
    if lane == 0:
        arch.red(written.iterator, Int32(1), op="add", dtype=Int32, sem="release", scope="gpu")
    if ticket == rows - 1:
        while arch.load(written.iterator, Int32, sem="acquire", scope="gpu") != rows:
            pass
        total = Float32(0)
        for row in cutlass.range_constexpr(rows):
            total += doubled[lane, row]
        out[lane] = total


@cute.kernel
def reverse(x: cute.Tensor, out: cute.Tensor):
    """Each thread brings in 16 bytes by cp.async, and takes out another's."""
    thread = arch.thread_idx()[0]
    buffer = SmemAllocator().allocate_tensor(Float32, x.layout, 16)
    atom = cute.make_copy_atom(cpasync.CopyG2SOp(), Float32, num_bits_per_copy=128)
    cute.copy(atom, x[None, thread], buffer[None, thread])
    arch.cp_async_commit_group()
    arch.cp_async_wait_group(0)
    arch.sync_threads()
    out[None, thread].store(buffer[None, 127 - thread].load())


def _address(tensor, space):
    return cute.make_ptr(cutlass.Uint8, tensor.iterator.toint(), space).llvm_ptr


def _box_layout():
    """The 128-byte swizzle."""
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout(BOX))


def _allocate(allocator, dtype, layout):
    return allocator.allocate_tensor(dtype, layout.outer, 1024, swizzle=layout.inner)


@cute.kernel
def load_boxes(tensor_map: cute.Tensor, out: cute.Tensor):
    """Two boxes land on one mbarrier, which is told of each one's bytes separately, and of the arrival after that."""
    thread, allocator = arch.thread_idx()[0], SmemAllocator()
    tiles = [_allocate(allocator, Float32, _box_layout()) for _ in range(2)]
    landed = allocator.allocate_array(cutlass.Int64, 1)
    if thread == 0:
        arch.prefetch(_address(tensor_map, AddressSpace.generic), tensormap=True)
        arch.mbarrier_init(landed, 1)
    arch.mbarrier_init_fence()
    arch.sync_threads()
    if thread == 0:
        for i in cutlass.range_constexpr(2):
            arch.mbarrier_expect_tx(landed, BOX_BYTES)
            primitives.cp_async_bulk_tensor_shared_cluster_global(
                _address(tiles[i], AddressSpace.dsmem),
                _address(tensor_map, AddressSpace.generic),
                CORNERS[i],
                landed.llvm_ptr,
                [],
            )
        arch.mbarrier_arrive(landed)
    arch.mbarrier_wait(landed, 0)
    for i in cutlass.range_constexpr(2):
        for element in range(thread, cute.size(BOX), 128):
            out[element, i] = tiles[i][element]


@cute.kernel
def add_in_turn(x: cute.Tensor, drawn: cute.Tensor, turn: cute.Tensor, tensor_map: cute.Tensor):
    """Blocks of one warp add two boxes each, through one tile, in the order of the tickets that they draw."""
    lane, ticket = arch.lane_idx(), _draw(drawn)
    tile = _allocate(SmemAllocator(), Float32, _box_layout())
    while not arch.vote_all_sync(arch.load(turn.iterator, Int32, sem="acquire", scope="gpu") == ticket):
        pass
    arch.fence_proxy("async.global")
    for i in cutlass.range_constexpr(2):
        for element in range(lane, cute.size(BOX), 32):
            tile[element] = x[element, i, ticket]
        arch.fence_proxy("async.shared", space="cta")
        arch.sync_warp()
        if lane == 0:
            primitives.cp_async_bulk_tensor_reduce(
                _address(tensor_map, AddressSpace.generic), tile.iterator.llvm_ptr, primitives.TMARedux.ADD, CORNERS[i]
            )
            arch.cp_async_bulk_commit_group()
            arch.cp_async_bulk_wait_group(0, read=True)
        arch.sync_warp()
    if lane == 0:
        arch.cp_async_bulk_wait_group(0)
        arch.store(turn.iterator, ticket + 1, sem="release", scope="gpu")


@cute.kernel
def matmul(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, MAJOR: Constexpr, A_IN_REGISTERS: Constexpr):
    """64 x 64 by 64 x N. Ordinary stores fill shared memory, so the swizzle is computed in software."""
    thread, allocator, n = arch.thread_idx()[0], SmemAllocator(), cute.size(b, [0])
    order = LayoutEnum.ROW_MAJOR if MAJOR == "k" else LayoutEnum.COL_MAJOR
    source = warpgroup.OperandSource.RMEM if A_IN_REGISTERS else warpgroup.OperandSource.SMEM
    mma = hopper_helpers.make_trivial_tiled_mma(
        BFloat16, BFloat16, OperandMajorMode.K, order.sm90_mma_major_mode(), Float32, (1, 1, 1), (64, n), source
    )
    left = _allocate(
        allocator, BFloat16, hopper_helpers.make_smem_layout_a(LayoutEnum.ROW_MAJOR, (64, n, 64), BFloat16, 1)
    )
    right = _allocate(allocator, BFloat16, hopper_helpers.make_smem_layout_b(order, (64, n, 64), BFloat16, 1))
    for element in range(thread, cute.size(a), 128):
        left[element] = a[element]
    for element in range(thread, cute.size(b), 128):
        right[element] = b[element]
    arch.fence_proxy("async.shared", space="cta")
    arch.sync_threads()

    mine, group = mma.get_slice(thread), mma.get_slice(0)
    if cutlass.const_expr(A_IN_REGISTERS):
        left_operand = mma.make_fragment_A(mma.partition_shape_A((64, 64)))
        left_operand.store(mine.partition_A(a).load())
    else:
        left_operand = mma.make_fragment_A(group.partition_A(left[None, None, 0]))
    right_operand = mma.make_fragment_B(group.partition_B(right[None, None, 0]))
    total = cute.make_rmem_tensor(mine.partition_C(c).shape, Float32)
    warpgroup.fence()
    for step in cutlass.range_constexpr(4):
        mma.set(warpgroup.Field.ACCUMULATE, step > 0)
        cute.gemm(mma, total, left_operand[None, None, step], right_operand[None, None, step], total)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    mine.partition_C(c).store(total.load())


@cute.jit
def launch(KERNEL: Constexpr, BLOCKS: Constexpr, THREADS: Constexpr, CONSTANTS: Constexpr, tensors):
    """Never run, but the DSL compiles a kernel only with its launch, and for that grid."""
    KERNEL(*tensors, *CONSTANTS).launch(grid=(BLOCKS, 1, 1), block=(THREADS, 1, 1))


def tensor(dtype, *shape):
    """Its shape is static, so that it reaches the kernel as a bare pointer."""
    order = tuple(range(len(shape)))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def fixture(kernel, threads, tensors, *constants, blocks=1):
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        ptx = cute.compile(launch, kernel, blocks, threads, constants, tensors, options=options).__ptx__
    entry = re.search(r"\.entry (\w+)", ptx)[1]  # It spells out every argument's type.
    ptx = re.sub(r"[ \t]*//.*", "", ptx.replace(entry, kernel.__name__)).rstrip("\0")
    return {"kernel": kernel.__name__, "blocks": blocks, "threads": threads, "ptx": ptx}


def fixtures():
    yield "exchange", fixture(exchange, 256, [tensor(Float32, 256, 5)] * 2)
    rows = tensor(Int32, 32, 24)
    yield "compact", fixture(compact, 96, [rows, tensor(Uint32, 1), rows, rows], blocks=2)
    yield "column_sums", fixture(column_sums, 32, [tensor(Float32, 4, 32, 7), *[tensor(Float32, 128)] * 2], blocks=7)
    tensors = [*[tensor(Float32, 32, 6)] * 2, tensor(Uint32, 1), tensor(Int32, 1), tensor(Float32, 32)]
    yield "last_sums_all", fixture(last_sums_all, 32, tensors, blocks=6)
    yield "reverse", fixture(reverse, 128, [tensor(Float32, 4, 128)] * 2)
    tensor_map = tensor(cutlass.Uint8, 128)
    yield "load_boxes", fixture(load_boxes, 128, [tensor_map, tensor(Float32, math.prod(BOX), 2)])
    tensors = [tensor(Float32, math.prod(BOX), 2, 5), tensor(Uint32, 1), tensor(Int32, 1), tensor_map]
    yield "add_in_turn", fixture(add_in_turn, 32, tensors, blocks=5)
    for n in (*range(16, 64, 8), *range(64, 257, 16)):
        for major, in_registers in [("k", False), ("mn", True)][: 1 + (n % 16 == 0)]:
            tensors = [tensor(BFloat16, 64, 64), tensor(BFloat16, n, 64), tensor(Float32, 64, n)]
            yield f"matmul-{n}-{major}", fixture(matmul, 128, tensors, major, in_registers)


if __name__ == "__main__":
    text = json.dumps({"cute": cutlass.__version__, "fixtures": dict(fixtures())})
    Path(__file__).with_name("cute.json.xz").write_bytes(lzma.compress(text.encode(), preset=9))
