"""What NVRTC emits for ordinary code computes what the C++ says, on each generation of its back end."""

import ctypes
import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16

from support.ptx_simulator import build
from support.ptx_simulator.tests.probes import KERNELS, run, run_body

ARCHITECTURES = ["sm_80", "sm_120", *(pytest.param(arch, marks=pytest.mark.sweep) for arch in ("sm_90a", "sm_100"))]
COUNT = 1024


def integer_operands():
    rng = np.random.default_rng(0)
    edges = [0, 1, 2, 31, 32, 33, 63, 64, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    values = rng.integers(0, 2**64, (3, COUNT), np.uint64)
    values[:, COUNT // 2 :] >>= rng.integers(0, 64, (3, COUNT // 2), np.uint64)
    values[:2, :256] = np.reshape(np.meshgrid(np.array(edges, np.uint64), np.array(edges, np.uint64)), (2, -1))
    return values


def float_operands():
    rng = np.random.default_rng(0)
    edges = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 65520, 3.4e38, 1 + 2**-8, 1 + 2**-11]
    values = rng.standard_normal((3, COUNT)) * 2.0 ** rng.integers(-28, 18, (3, COUNT))
    values[:, -256:] = 3 * rng.standard_normal((3, 256))
    values[:2, :256] = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return values.astype(np.float32)


@pytest.fixture(scope="module")
def host_results(tmp_path_factory):
    """kernels/scalars.cu, as the host's compiler runs it."""
    library = tmp_path_factory.mktemp("host") / "scalars.so"
    flags = ["-xc++", "-std=c++20", "-shared", "-fPIC", "-ffp-contract=off"]
    subprocess.run([*build.COMPILER, *flags, KERNELS / "scalars.cu", "-o", library], check=True)
    arrays = integer_operands(), float_operands(), np.zeros((COUNT, 128), np.uint64)
    ctypes.CDLL(str(library)).probe(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
    return arrays[-1]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_scalar_code_agrees_with_the_host_compiler(arch, host_results):
    results, source = np.zeros_like(host_results), (KERNELS / "scalars.cu").read_text()
    run(source, integer_operands(), float_operands(), results, arch=arch, blocks=COUNT // 128, threads=128)
    expressions = [line.strip() for line in source.splitlines() if line.strip().startswith("*out++")]
    assert results[:, len(expressions) - 1].any()
    assert [text for i, text in enumerate(expressions) if (results[:, i] != host_results[:, i]).any()] == []


def evaluate(table, ctype, operands, arch):
    """Yields (expression, simulated, expected), for a table from expressions in a, b and c to NumPy functions."""
    statements = "".join(f"out[{i * COUNT} + t] = {expression};" for i, expression in enumerate(table))
    source = f"""
        #define ASM(text, type, kind, ...) [&] {{ type r; asm(text : "=" kind(r) : __VA_ARGS__); return r; }}()
        #define F(text) ASM("{{ .reg .b16 h, l; .reg .b32 w; " text "; }}", float, "f", "f"(a), "f"(b), "f"(c))
        #define U(text) ASM(text ";", unsigned, "r", "r"(a), "r"(b), "r"(c))
        extern "C" __global__ void probe(const {ctype}* in, {ctype}* out) {{
            const int t = threadIdx.x + 128 * blockIdx.x, lane = t % 32;
            const {ctype} a = in[t], b = in[{COUNT} + t], c = in[{2 * COUNT} + t];
            {statements}
        }}"""
    results = np.zeros((len(table), COUNT), operands.dtype)
    run(source, operands, results, arch=arch, blocks=COUNT // 128, threads=128)
    wide = operands.astype(np.float64 if ctype == "float" else np.int64)
    with np.errstate(all="ignore"):
        expected = [np.asarray(function(*wide)).astype(operands.dtype) for function in table.values()]
    return zip(table, results, expected, strict=True)


def flushed(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x)


def rounded_down(x, dtype=np.float32):
    nearest = x.astype(dtype)
    return np.where(nearest.astype(np.float64) > x, np.nextafter(nearest, dtype(-np.inf)), nearest)


def tf32(x):
    fraction, exponent = np.frexp(x)
    exponent = np.maximum(exponent, -125)
    return np.ldexp(np.trunc(np.ldexp(x, 11 - exponent) + np.copysign(0.5, fraction)), exponent - 11)


EXACT = {
    'F("cvt.rn.bf16x2.f32 w, %1, %2; mov.b32 {l, h}, w; mov.b32 %0, {0, h}")': lambda a, b, c: a.astype(bfloat16),
    'F("cvt.rn.bf16x2.f32 w, %1, %2; shl.b32 %0, w, 16")': lambda a, b, c: b.astype(bfloat16),
    'F("cvt.rn.f16x2.f32 w, %1, %2; mov.b32 {l, h}, w; cvt.f32.f16 %0, h")': lambda a, b, c: a.astype(np.float16),
    'F("cvt.rm.f16.f32 h, %1; cvt.f32.f16 %0, h")': lambda a, b, c: rounded_down(a, np.float16),
    'F("cvt.rn.satfinite.f16.f32 h, %1; cvt.f32.f16 %0, h")': lambda a, b, c: a.clip(-65504, 65504).astype(np.float16),
    'F("cvt.rna.tf32.f32 w, %1; mov.b32 %0, w")': lambda a, b, c: tf32(a),
    'F("cvt.rn.f16x2.f32 w, %1, %2; mul.f16x2 w, w, w; mov.b32 {l, h}, w; cvt.f32.f16 %0, h")': lambda a, b, c: (
        a.astype(np.float16) ** 2
    ),
    'F("mul.ftz.f32 %0, %1, %2")': lambda a, b, c: flushed(flushed(a) * flushed(b)),
    'F("max.NaN.f32 %0, %1, %2")': lambda a, b, c: np.maximum(a, b),
    "__fmul_rd(a, b)": lambda a, b, c: rounded_down(a * b),
    "__double2float_rd(double(a) * b)": lambda a, b, c: rounded_down(a * b),
    "__saturatef(a)": lambda a, b, c: np.nan_to_num(a).clip(0, 1),
    "__float2int_rn(a * 1e5f)": lambda a, b, c: np.rint(np.nan_to_num(np.float32(a * 1e5)).astype(float)).clip(
        -(2**31), 2**31 - 1
    ),
    "__float2uint_ru(a)": lambda a, b, c: np.ceil(np.nan_to_num(a)).clip(0, 2**32 - 1),
    "fmodf(a, b)": lambda a, b, c: np.fmod(a, b),
}
# NVIDIA's maths library leans on directed rounding, saturation, bit fields, tables and local memory.
CLOSE = {
    "expf(a)": lambda a, b, c: np.exp(a),
    "logf(a)": lambda a, b, c: np.log(a),
    "log1pf(a)": lambda a, b, c: np.log1p(a),
    "tanhf(a)": lambda a, b, c: np.tanh(a),
    "sinf(a)": lambda a, b, c: np.sin(a),
    "powf(a, b)": lambda a, b, c: np.power(a, b),
    "exp(double(a))": lambda a, b, c: np.exp(a),
    "exp2f(a)": lambda a, b, c: np.exp2(a),
    "rsqrtf(a)": lambda a, b, c: 1 / np.sqrt(a),
    'F("ex2.approx.ftz.f32 %0, %1")': lambda a, b, c: flushed(np.exp2(a)),
    'F("lg2.approx.ftz.f32 %0, %1")': lambda a, b, c: np.log2(flushed(a)),
    'F("rcp.approx.ftz.f32 %0, %1")': lambda a, b, c: flushed(1 / flushed(a)),
}
COARSE = {'F("tanh.approx.f32 %0, %1")': lambda a, b, c: np.tanh(a)}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_floating_point_intrinsics(arch):
    for expression, simulated, expected in evaluate(EXACT | CLOSE | COARSE, "float", float_operands(), arch):
        tolerance = 0 if expression in EXACT else 2**-22 if expression in CLOSE else 2**-11
        np.testing.assert_allclose(simulated, expected, tolerance, tolerance * 2.0**-126, err_msg=expression)


def test_pairs_of_floats():
    pairs = "{ .reg .b64 x, y; mov.b64 x, {%1, %2}; mov.b64 y, {%2, %3}; OP; mov.b64 HALF, x; }"
    table = {
        "add.f32x2 x, x, y": ("{%0, _}", lambda a, b, c: a + b),
        "sub.f32x2 x, x, y": ("{_, %0}", lambda a, b, c: b - c),
        "mul.f32x2 x, x, y": ("{_, %0}", lambda a, b, c: b * c),
        "fma.rn.f32x2 x, x, y, y": ("{%0, _}", lambda a, b, c: a * b + b),
    }
    table = {f'F("{pairs.replace("OP", op).replace("HALF", half)} mov.b32 w, 0")': f for op, (half, f) in table.items()}
    for expression, simulated, expected in evaluate(table, "float", float_operands(), "sm_100"):
        np.testing.assert_array_equal(simulated, expected, expression)


LANE = np.arange(COUNT) % 32


def from_lane(x, lane):
    return x[np.arange(COUNT) - LANE + lane]


def per_warp(function, x, width=32):
    return np.repeat(function(x.reshape(-1, width), axis=1), width)


def bit_length(x):
    return np.frexp(x)[1]


def permuted(a, b, selectors):
    source, result = np.array([*(a >> i for i in (0, 8, 16, 24)), *(b >> i for i in (0, 8, 16, 24))]) & 255, 0
    for i in range(4):
        byte = np.choose(selectors >> 4 * i & 7, source)
        result |= np.where(selectors >> 4 * i & 8, byte // 128 * 255, byte) << 8 * i
    return result


def field(start, length):
    return (1 << length % 40) - 1 << start % 20


INTEGER = {
    'U("prmt.b32 %0, %1, %2, %3")': permuted,
    'U("lop3.b32 %0, %1, %2, %3, 0xCA")': lambda a, b, c: a & b | ~a & c,
    'U("shl.b32 %0, %1, %2")': lambda a, b, c: np.where(b < 32, a << b % 32, 0),
    'U("shr.s32 %0, %1, %2")': lambda a, b, c: a.astype(np.int32) >> np.minimum(b, 31),
    'U("bfind.u32 %0, %1")': lambda a, b, c: bit_length(a) - 1,
    'ASM("bfi.b32 %0, %1, %2, %3, %4;", unsigned, "r", "r"(a), "r"(b), "r"(c % 20), "r"(b % 40))': lambda a, b, c: (
        b & ~field(c, b) | a << c % 20 & field(c, b)
    ),
    'ASM("bfe.u32 %0, %1, %2, %3;", unsigned, "r", "r"(a), "r"(c % 20), "r"(b % 40))': lambda a, b, c: (
        (a & field(c, b)) >> c % 20
    ),
    "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "__funnelshift_rc(a, b, c)": lambda a, b, c: (b << 32 | a) >> np.minimum(c, 32),
    "__clz(a)": lambda a, b, c: 32 - bit_length(a),
    "__ffs(a)": lambda a, b, c: bit_length(a & -a),
    "__popc(a)": lambda a, b, c: np.bitwise_count(a),
    "__brev(a)": lambda a, b, c: [int(f"{x:032b}"[::-1], 2) for x in a],
    "__shfl_sync(~0u, a, b, 8)": lambda a, b, c: from_lane(a, LANE // 8 * 8 + b % 8),
    "__shfl_up_sync(~0u, a, 3, 16)": lambda a, b, c: from_lane(a, LANE - 3 * (LANE % 16 >= 3)),
    "__shfl_down_sync(~0u, a, 3, 16)": lambda a, b, c: from_lane(a, LANE + 3 * (LANE % 16 < 13)),
    "__shfl_xor_sync(~0u, a, 5)": lambda a, b, c: from_lane(a, LANE ^ 5),
    "__ballot_sync(~0u, a & 1)": lambda a, b, c: per_warp(np.sum, (a & 1) << LANE),
    "__any_sync(~0u, a == 2)": lambda a, b, c: per_warp(np.any, a == 2),
    "__all_sync(0xffff << (lane & 16), b > 31)": lambda a, b, c: per_warp(np.all, b > 31, 16),
    "__reduce_min_sync(~0u, int(a))": lambda a, b, c: per_warp(np.min, a.astype(np.int32)),
    "__reduce_max_sync(~0u, a)": lambda a, b, c: per_warp(np.max, a),
    "__reduce_or_sync(0xff << (lane & 24), b)": lambda a, b, c: per_warp(np.bitwise_or.reduce, b, 8),
    "__syncthreads_count(a & 1)": lambda a, b, c: per_warp(np.sum, a & 1, 128),
    "__syncthreads_or(a == 2)": lambda a, b, c: per_warp(np.any, a == 2, 128),
    "__syncthreads_and(a != 2)": lambda a, b, c: per_warp(np.all, a != 2, 128),
    "__ldg(in + t) + __ldcs(in + (t ^ 1))": lambda a, b, c: a + from_lane(a, LANE ^ 1),
}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_integer_and_warp_intrinsics(arch):
    for expression, simulated, expected in evaluate(INTEGER, "unsigned", integer_operands().astype(np.uint32), arch):
        np.testing.assert_array_equal(simulated, expected, expression)


def test_a_multiply_add_carries_into_the_next_word():
    data = np.random.default_rng(0).integers(0, 2**32, (32, 4), np.uint32)
    expected = [(a * b + (high << 32 | low)) % 2**64 for a, b, low, high in data.tolist()]
    run_body(
        """int* x = data + 4 * t;
        asm("mad.lo.cc.u32 %0, %2, %3, %0; madc.hi.u32 %1, %2, %3, %1;"
            : "+r"(x[2]), "+r"(x[3]) : "r"(x[0]), "r"(x[1]));""",
        data,
    )
    assert data.view(np.uint64)[:, 1].tolist() == expected
