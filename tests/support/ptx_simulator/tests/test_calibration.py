"""PTX from Triton, which is known to work on hardware, gives the right answers here and raises no alarm."""

import json
import lzma
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from support.ptx_simulator import SimulatorError, encode_tensor_map, launch

FIXTURES = json.loads(lzma.decompress(Path(__file__).with_name("triton.json.xz").read_bytes()))["fixtures"]
DTYPES = {"bf16": bfloat16, "fp16": np.float16, "fp32": np.float32}


def fixtures_of(kernel):
    chosen = {name: fixture for name, fixture in FIXTURES.items() if fixture["kernel"] == kernel}
    assert chosen
    return pytest.mark.parametrize("fixture", chosen.values(), ids=chosen)


def dtype_of(fixture):
    return DTYPES[re.search("|".join(DTYPES), fixture["types"][0])[0]]


def run(fixture, grid, *arguments, seed=0):
    """Passes arguments as Triton's launcher does."""
    parameters, maps = bytearray(), iter(fixture["tensor_maps"] or [])

    def append(data, alignment):
        parameters.extend(bytes(-len(parameters) % alignment) + data)

    for kind, argument in zip(fixture["types"], arguments, strict=True):
        if kind == "i32":
            append(struct.pack("i", argument), 4)
        elif kind[0] == "*":
            append(struct.pack("Q", argument.ctypes.data), 8)
        else:
            meta = next(maps)
            layout = argument.shape[::-1], argument.strides[-2::-1], meta["block_size"][::-1], [1] * argument.ndim
            data_type = {np.float16: 6, np.float32: 7, bfloat16: 9}[argument.dtype.type]
            tensor_map = encode_tensor_map(data_type, argument.ctypes.data, *layout, 0, meta["swizzle"], 0, 0)
            append(tensor_map, int(re.search(r"\.align (\d+) \.b8 \w+\[128\]", fixture["ptx"])[1]))
            append(np.array(argument.shape, np.int32).tobytes(), 4)
            append((np.array(argument.strides, np.int64) // argument.itemsize).tobytes(), 8)
    append(bytes(16), 8)  # Two unused scratch pointers.
    return launch(
        fixture["ptx"],
        fixture["kernel"],
        grid=(*grid, 1, 1)[:3],
        block=(fixture["threads"], 1, 1),
        shared_bytes=fixture["shared_bytes"],
        parameters=parameters,
        memory=[argument for argument in arguments if isinstance(argument, np.ndarray)],
        seed=seed,
    )


def integers(dtype, *shape):
    """Small whole numbers, whose products and sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def product(a, b, dtype):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


def stored(matrix, transposed):
    return np.ascontiguousarray(matrix.T if transposed else matrix)


@fixtures_of("matmul")
def test_matmul(fixture):
    dtype, constants = dtype_of(fixture), fixture["constants"]
    m, n, k = constants["BM"] + 16, constants["BN"] + 32, 5 * constants["BK"] + 16
    a, b, c = integers(dtype, m, k), integers(dtype, k, n), np.zeros((m, n), dtype)
    # The tensor cores ignore the low 13 bits of a float32.
    noisy = (a.view(np.uint32) | 0x1FFF).view(dtype) if dtype == np.float32 else a
    run(fixture, (2, 3), stored(noisy, constants["TA"]), stored(b, constants["TB"]), c, m, n, k)
    np.testing.assert_array_equal(c, product(a, b, dtype))


@pytest.mark.parametrize("seed", [0, 1])
@fixtures_of("attention")
def test_attention(fixture, seed):
    dtype, length, d = dtype_of(fixture), 208, fixture["constants"]["D"]
    q, k, v = np.random.default_rng(seed).standard_normal((3, length, d)).astype(dtype)
    out = np.zeros_like(q)
    run(fixture, (4,), q, k, stored(v, fixture["constants"]["TV"]), out, length, seed=seed)
    weights = np.tril(np.exp(product(q, k.T, np.float64) / d**0.5))
    expected = product(weights / weights.sum(1, keepdims=True), v, np.float64)
    ulp = 2**-7 if dtype == bfloat16 else 2**-10
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=ulp, atol=ulp / 2)


@pytest.mark.parametrize(
    ("name", "removed", "message"),
    [
        ("attention-sm80-bf16", r"bar.sync", "race on shared"),
        ("attention-sm80-bf16", r"cp.async.wait_group", "race on shared.*by a cp.async"),
        ("attention-sm90-bf16", r"fence.proxy.async", "missing fence.proxy.async"),
        ("attention-sm90-bf16", r"wgmma.wait_group", "in flight"),
    ],
)
def test_attention_fails_without_its_synchronisation(name, removed, message):
    with pytest.raises(SimulatorError, match=message):
        test_attention(FIXTURES[name] | {"ptx": re.sub(rf"{removed}[^;]*;", "", FIXTURES[name]["ptx"])}, seed=0)


@fixtures_of("column_sums")
def test_atomics(fixture):
    x, sums = integers(np.float32, 7, 512), np.ones(512, np.float32)
    count, peak = np.zeros(1, np.int32), np.full(1, -1, np.int32)
    report = run(fixture, (7,), x, sums, count, peak, seed=1)
    np.testing.assert_array_equal(sums, 1 + x.sum(0))
    assert (count[0], peak[0]) == ((x > 0).sum(), 1000 * x.max())
    assert report.unordered_additions == 6 * 512


@fixtures_of("tma_matmul")
def test_tma_matmul(fixture):
    a, b, c = integers(bfloat16, 100, 328), integers(bfloat16, 72, 328), np.zeros((100, 72), bfloat16)
    run(fixture, (2, 2), a, b, c, 336)
    np.testing.assert_array_equal(c, product(a, b.T, bfloat16))


@fixtures_of("tma_box")
def test_tma_box_that_overhangs_the_tensor(fixture):
    dtype, action = dtype_of(fixture), fixture["constants"]["ACTION"]
    box = json.loads(re.search(r"\[.*?\]", fixture["types"][0])[0])
    corner = [*range(1, len(box)), 16]
    shape = [start + extent for start, extent in zip(corner, box, strict=True)]
    shape[-2] -= 3
    shape[-1] -= 8 * (box[-1] > 8)
    tensor, flat = integers(dtype, *shape), integers(dtype, *box)
    expected_tensor, expected_flat = tensor.copy(), flat.copy()
    window = expected_tensor[tuple(slice(start, None) for start in corner)]
    inside = tuple(slice(extent) for extent in window.shape)
    if action == "load":
        expected_flat[...] = 0
        expected_flat[inside] = window
    else:
        window[...] = flat[inside] + (window if action == "add" else 0)
    run(fixture, (1,), tensor, flat, *[*corner, 0, 0, 0][:5])
    np.testing.assert_array_equal(tensor, expected_tensor)
    np.testing.assert_array_equal(flat, expected_flat)


@pytest.mark.parametrize(
    ("name", "corner", "message"),
    [
        ("tma_box-load-32x16", (0, 4), "starts 8 bytes into a row"),
        ("tma_box-store-32x16", (-1, 0), "cannot be negative"),
    ],
)
def test_tma_refuses_a_corner_that_faults_on_hardware(name, corner, message):
    with pytest.raises(SimulatorError, match=message):
        run(FIXTURES[name], (1,), integers(np.float16, 64, 64), integers(np.float16, 32, 16), *corner, 0, 0, 0)


@fixtures_of("wgmma_layouts")
def test_wgmma_layouts(fixture):
    a, b, c = integers(bfloat16, 64, 64), integers(bfloat16, 64, 128), np.zeros((64, 128), np.float32)
    run(fixture, (1,), a, b, c)
    np.testing.assert_array_equal(c, product(a, b, np.float32))


@fixtures_of("transpose")
def test_transpose(fixture):
    x, out = integers(bfloat16, 64, 64), np.zeros((64, 64), bfloat16)
    report = run(fixture, (1,), x, out)
    np.testing.assert_array_equal(out, x.T)
    assert report.instructions["stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"]
    assert not any(line.excess_wavefronts for line in report.bank_conflicts.values())


@pytest.mark.parametrize("seed", range(4))
@fixtures_of("specialised_matmul")
def test_warp_specialisation(fixture, seed):
    a, b, c = integers(bfloat16, 64, 7 * 64), integers(bfloat16, 7 * 64, 64), np.zeros((64, 64), np.float32)
    report = run(fixture, (1,), a, b, c, 7, seed=seed)
    np.testing.assert_array_equal(c, product(a, b, np.float32))
    assert report.instructions["wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"] == 7 * 4 * 4
    assert report.instructions["setmaxnreg.inc.sync.aligned.u32"]
