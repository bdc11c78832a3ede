"""The AMX build. Without AMX, the stand-in of tile_unit.h takes the place of the tile instructions.

With AVX512-BF16, which the rest of the build needs, the extension's own machine code runs through trap.cc. On every
processor, portable_gemm.cc runs the GEMM, which is all that the build does not share with `avx512_bf16`.
"""

import ctypes
import itertools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._extension import native
from jax_attn._tools.tuner import trials
from support import derivatives, pools
from support.derivative_inputs import with_lengths
from support.hard_gradients import dominant_key, large_means
from support.harness import Backend, check, make_inputs
from support.ptx_simulator.build import COMPILER
from support.random_cases import random_case

CPU = Backend("cpu")
HERE = Path(__file__).parent
X = jax.ShapeDtypeStruct((1, 100, 2, 64), jnp.bfloat16)
sweep = pytest.mark.sweep


def build(source, folder):
    library = folder / "library.so"
    options = ["-std=c++20", "-O2", "-ftree-vectorize", "-shared", "-fPIC", f"-I{HERE.parents[3] / 'csrc'}"]
    subprocess.run([*COMPILER, *options, HERE / source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    if sys.platform != "linux" or "avx512_bf16" not in native.cpu.runnable_variants():
        pytest.skip("the AMX build needs Linux and AVX512-BF16")
    return build("trap.cc", tmp_path_factory.mktemp("trap"))


@pytest.fixture
def with_amx(trap):
    is_native, products = "amx_bf16" in native.cpu.runnable_variants(), trap.count_products()
    trap.start()
    native.cpu.assume_amx(True)
    yield lambda: is_native or trap.count_products() > products
    native.cpu.assume_amx(False)
    trap.stop()
    assert trap.count_configured_threads() == 0, "a thread has not released its tile registers"


@pytest.fixture
def on_amx(with_amx):
    native.cpu.prefer_variant("amx_bf16")
    yield
    assert with_amx(), "no AMX product ran"


def test_the_gemm_at_every_edge(tmp_path):
    """Small integers multiply exactly. NaN surrounds the operands, and nothing around the result may change."""
    multiply, rng = build("portable_gemm.cc", tmp_path).multiply, np.random.default_rng(0)
    sizes = itertools.product((1, 15, 16, 17, 32, 33, 64), (16, 32, 48, 80), (1, 15, 16, 33, 64, 150))
    for (rows, columns, words), is_transposed, kind in itertools.product(sizes, (False, True), range(3)):
        lhs, rhs = (rng.integers(-4, 5, (n, words, 2)).astype(jnp.bfloat16) for n in (rows, columns))
        left, right = (np.full((192, 208), np.uint32(0x7FC07FC0)) for _ in range(2))
        (left.T if is_transposed else left)[:rows, :words] = lhs.view(np.uint32)[..., 0]
        right[:words, :columns] = rhs.view(np.uint32)[..., 0].T
        result, factors = (rng.integers(2, 9, shape).astype(np.float32) for shape in ((80, 112), 64))

        expected = result.copy()
        old, product = expected[:rows, :columns], np.einsum("iwe,jwe->ij", lhs.astype(float), rhs.astype(float))
        old[:] = (factors[0] * product, old + factors[0] * product, old * factors[:rows, None] + product)[kind]
        strides = (1, 208) if is_transposed else (208, 1)
        arguments = (result, 112, left, *strides, right, 208, rows, columns, words, kind, factors)
        multiply(*(x.ctypes if isinstance(x, np.ndarray) else ctypes.c_int64(x) for x in arguments))
        np.testing.assert_array_equal(result, expected, f"{rows=} {columns=} {words=} {is_transposed=} {kind=}")


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim"), [(131, 197, 72, 40), (40, 33, 160, 130), (9, 600, 64, 64)]
)
def test_both_passes(on_amx, queries, keys, dim, value_dim):
    inputs = make_inputs(2, queries, keys, heads=4, key_heads=1, dim=dim, value_dim=value_dim, dtype=jnp.bfloat16)
    lengths = np.array([keys, keys - 20])
    check(CPU, inputs | {"is_causal": True, "causal_alignment": "bottom_right", "key_value_seq_lengths": lengths})


@pytest.mark.parametrize("case", [dominant_key, pytest.param(large_means, marks=sweep)])
def test_gradients_are_precise(on_amx, case):
    check(CPU, case())


@pytest.mark.parametrize("stored", [None, pools.INT8], ids=str)
def test_a_paged_latent_cache(on_amx, stored):
    sizes = {"heads": 20, "key_heads": 1, "dim": 144, "value_dim": 128, "latent": True}
    pool = pools.Pool([601, 78], [1, 20], dtype=jnp.bfloat16, stored=stored, scales=stored and "tokens", **sizes)
    pool.check(CPU, ragged=True)


@pytest.mark.slow
def test_tangents(on_amx):
    inputs = with_lengths(jnp.bfloat16, 70, 90) | {"precise_gradients": False}
    derivatives.check(CPU, inputs, ("jvp", "jvp-of-vjp"))


@sweep
@pytest.mark.parametrize("seed", range(200, 240))
def test_random_options(with_amx, seed):
    native.cpu.prefer_variant("amx_bf16")
    inputs, layout = random_case(seed, dtypes=[jnp.bfloat16], longest=200, dims=(1, 7, 19, 33, 64, 80, 130))
    check(CPU, inputs, layout=layout)


def test_it_is_not_the_default_and_never_takes_a_batch_invariant_call(with_amx):
    def build_for(**options):
        return jax_attn.explain(X, X, X, **options).details[0]

    default = build_for()
    native.cpu.prefer_variant("amx_bf16")
    assert default != build_for() == "instruction set: amx_bf16"
    assert build_for(batch_invariant=True) == default


@pytest.mark.slow
def test_tune_may_choose_it(with_amx, monkeypatch, tmp_path, capsys):
    def only_amx(call, attempts, winners_of=trials.winners_of):
        return winners_of(call, [x for x in attempts if ("instruction_set", "amx_bf16") in x.candidate.settings])

    monkeypatch.setenv("JAX_ATTN_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(sys.modules["jax_attn._tools.tuner.tune"], "winners_of", only_amx)
    monkeypatch.setattr(trials, "_SECONDS", 0)
    jax_attn.tune(jax_attn.dot_product_attention, X, X, X)
    assert "WRONG" not in capsys.readouterr().out
    assert "instruction set: amx_bf16" in jax_attn.explain(X, X, X).details
