"""The kernels for tiny sequences, which take one in each lane of a vector."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._extension import native
from support import derivatives
from support.harness import Backend, check, details, make_inputs, run
from support.random_cases import by_distance, random_tiny_case
from support.threads import check_on_threads

CPU = Backend("cpu")
sweep = pytest.mark.sweep


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=sweep) for seed in range(2, 40))])
def test_tiny_random_options(seed):
    inputs, layout = random_tiny_case(seed)
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        check(CPU, inputs, layout=layout)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "is_tiny"),
    [
        (32, 32, 12, True),
        (32, 32, 13, False),
        (33, 1, 1, False),
        (1, 33, 1, False),
        (1, 1, 64, True),
        (1, 1, 65, False),
    ],
)
def test_explain_names_them(queries, keys, dim, is_tiny):
    assert ("tiny sequences" in details(make_inputs(1, queries, keys, dim=dim, dtype=np.float32))) == is_tiny


def test_tiny_jobs_keep_their_own_lengths_and_scales_and_nan(variant):
    inputs = make_inputs(7, 6, 21, heads=6, key_heads=3, dim=12, value_dim=5, dtype=np.float32)
    inputs["query_seq_lengths"] = np.array([6, 0, 3, 6, 1, 6, 5])
    inputs["key_value_seq_lengths"] = np.array([21, 9, 21, 0, 4, 16, 17])
    inputs["scale"] = np.array(0.4, np.float32)
    clean = check(CPU, inputs)
    inputs["value"][2, 0, 1] = np.nan
    spoilt = run(inputs)
    for name in ("output", "d_query", "d_key"):
        assert np.isnan(spoilt[name][2]).any()
        np.testing.assert_array_equal(np.delete(spoilt[name], 2, 0), np.delete(clean[name], 2, 0))


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), pytest.param((1500, 1, 5, 7), marks=sweep)], ids=str)
def test_what_tiny_jobs_share_is_summed_in_one_order_on_any_threads(shape):
    inputs = make_inputs(1500, 5, 7, heads=3, dim=4, dtype=np.float32) | {"score_mod": by_distance}
    rng = np.random.default_rng(0)
    inputs |= {"bias": rng.standard_normal(shape, np.float32), "learned": rng.standard_normal((3, 16), np.float32)}
    inputs["query_seq_lengths"] = np.where(np.arange(1500) % 96 < 48, 5, 0)  # Some items end before earlier ones.
    check_on_threads(inputs, (1, 2, 7))


@sweep
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("queries", [2, 19])
def test_the_tangent_kernels_find_the_tiny_kernels_scores(variant, queries, dtype):
    """With scores in the billions, a weight overflows if its score is rounded otherwise than in the forward pass."""
    inputs = make_inputs(3, queries, 9, dim=40, dtype=dtype)
    derivatives.check(CPU, inputs, ("jvp", "jvp-of-vjp"))
    found = derivatives.run(inputs | {"scale": 1e9}, ("jvp",))
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in found.values())
