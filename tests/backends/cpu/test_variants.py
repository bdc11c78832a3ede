"""Every build of the CPU kernels against float64, and the division of their work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cpu import backend as cpu
from jax_attn._extension import native
from support import derivatives
from support.derivative_inputs import with_all_that_is_learned, with_lengths
from support.hard_gradients import dominant_key, large_means
from support.harness import Backend, check, make_inputs, run
from support.random_cases import by_both_tokens, random_case
from support.threads import check_on_threads

CPU = Backend("cpu")
sweep = pytest.mark.sweep
attend = jax_attn.dot_product_attention


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(seed, marks=sweep) for seed in range(102, 115))])
def test_random_options(seed):
    inputs, layout = random_case(seed, longest=300, dims=(1, 7, 16, 19, 33, 64, 80, 130, 300))
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        check(CPU, inputs, layout=layout)


@pytest.mark.parametrize(
    ("cpuinfo", "model"),
    [
        ("processor\t: 0\nmodel name\t: AMD EPYC 7B13\n" * 2, "AMD EPYC 7B13"),
        ("CPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: 0xd40\n" * 2, "Arm 0x41:0xd40"),
        ("".join(f"CPU implementer: 0x41\nCPU part: {part}\n" for part in (7, 5)), "Arm 0x41:5 and Arm 0x41:7"),
    ],
    ids=["x86", "Arm", "two kinds of core"],
)
def test_processors_are_told_apart(cpuinfo, model):
    """The tuning file keeps its choices under these names."""
    assert cpu._model_in(cpuinfo) == model


def test_every_variant_that_the_processor_can_run_is_found():
    """A build that finds only the portable one passes every other test, at a third of the speed."""
    needs = {"avx2": ["AVX2", "FMA3"], "avx512": ["AVX512_SKX"], "neon": ["ASIMD"]}
    needs["avx512_bf16"] = ["AVX512BF16", "AVX512VBMI"]
    has = np._core._multiarray_umath.__cpu_features__
    expected = {name for name, features in needs.items() if all(map(has.get, features))}
    assert {"portable", *expected} <= set(native.cpu.runnable_variants())


def test_the_preferred_variant_is_the_one_that_runs(variant):
    x = jax.ShapeDtypeStruct((1, 100, 2, 64), jnp.bfloat16)
    assert f"instruction set: {variant}" in jax_attn.explain(x, x, x).details


@pytest.mark.parametrize("case", [dominant_key, large_means])
def test_gradients_are_precise(variant, case):
    """The builds with bfloat16 products round the weights, and must allow for that in the output's remainder."""
    check(CPU, case())


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_number_passes_through_unchanged(variant, dtype):
    """With one key, the output is the value. Numbers below float32's normal range may be flushed to zero."""
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = numbers.astype(np.float32)
    value = np.where(np.isfinite(wide) & (np.abs(wide) >= 2.0**-126), numbers, 0).astype(dtype).reshape(512, 1, 1, 128)
    for queries in (1, 17):
        output = attend(np.zeros((512, queries, 1, 8), dtype), np.zeros((512, 1, 1, 8), dtype), value)
        np.testing.assert_array_equal(np.asarray(output)[:, -1:].view(np.uint16), value.view(np.uint16))


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [
        (400, 600, np.float32),
        pytest.param(700, 900, jnp.bfloat16, marks=sweep),
        (2, 9000, np.float32),
        (1, 20_000, jnp.bfloat16),
    ],
)
def test_no_bit_depends_on_the_number_of_threads(queries, keys, dtype):
    inputs = make_inputs(2, queries, keys, heads=4, key_heads=2, dim=32, dtype=dtype)
    inputs |= {"is_causal": True, "causal_alignment": "bottom_right"}
    inputs["bias"] = np.random.default_rng(0).standard_normal((queries, keys), np.float32)
    check_on_threads(inputs, (1, 2, 7, 64))


def test_nor_where_a_thread_takes_a_streak_of_heads():
    inputs = make_inputs(23, 70, heads=3, dim=16, dtype=jnp.bfloat16) | {"key_value_seq_lengths": np.arange(23) * 3}
    check_on_threads(inputs, (1, 2, 64))


def test_nor_does_one_of_a_learned_gradient():
    inputs = make_inputs(1, 700, heads=2, dim=32, dtype=np.float32) | {"score_mod": by_both_tokens}
    inputs["learned"] = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    inputs["mask_mod"] = lambda batch, head, query, key: (key < 128) | (query < 64)  # Later blocks finish first.
    results = set()
    for threads in (1, 2, 7, 64):
        native.cpu.assume_threads(threads)
        results.add(run(inputs)["d_learned"].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    "inputs",
    [
        with_lengths(jnp.bfloat16, 131, 700),
        pytest.param(with_lengths(np.float16, 2, 700), marks=sweep),
        pytest.param(with_all_that_is_learned(jnp.bfloat16, 131, 300), marks=sweep),
    ],
    ids=["plain", "short", "all that is learned"],
)
@pytest.mark.slow
def test_tangents_in_every_build_and_on_any_threads(inputs):
    orders = ("jvp", "jvp-of-vjp", "jvp-of-jvp")
    inputs = inputs | {"precise_gradients": False}  # Or the second derivatives would all run in float32.
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        native.cpu.assume_threads(1)
        alone = derivatives.check(CPU, inputs, orders)
    native.cpu.assume_threads(7)
    for name, x in derivatives.run(inputs, orders).items():
        assert x.tobytes() == alone[name].tobytes(), name


@pytest.mark.slow
def test_no_tangent_beyond_a_length_comes_from_the_call_before():
    inputs = make_inputs(1, 16, heads=1, dim=8, dtype=np.float32)
    native.cpu.assume_threads(1)
    derivatives.run(inputs | {"query": inputs["query"] * np.nan}, ["jvp"])
    found = derivatives.run(inputs | {"query_seq_lengths": np.array([13]), "sinks": np.zeros(1, np.float32)}, ["jvp"])
    assert np.isfinite(found["jvp log_sum_exp"]).all()


def test_hostile_integers_stay_in_bounds(variant):
    """Under the sanitizers, any stray access ends the run."""
    extremes = np.array([-(2**31), -(2**31) + 1, -1, 0, 1, 70, 2**31 - 2, 2**31 - 1], np.int32)
    rng = np.random.default_rng(0)
    for queries in (2, 70):
        inputs = make_inputs(24, queries, 130, heads=1, dim=8, dtype=jnp.bfloat16)
        inputs |= {name: rng.choice(extremes, 24) for name in ("query_seq_lengths", "key_value_seq_lengths")}
        inputs |= {"query_offset": rng.choice(extremes[2:6], 24), "local_window_size": (2**31 - 1, 40)}
        inputs["query_offset"][:2] = extremes[[0, -1]]
        inputs["query_segment_ids"] = rng.choice(extremes[[0, -1]], (24, queries))
        inputs["key_value_segment_ids"] = rng.choice(extremes[[0, -1]], (24, 130))
        check(CPU, inputs)
