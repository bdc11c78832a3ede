"""`return_max_logit` and `precise_gradients`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
import reference
from harness import check, make_inputs, run

BF16 = jnp.bfloat16


@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (1, 1600), (3, 0)], ids=["tiles", "splits", "no keys"])
def test_the_largest_score_leaves_out_the_sink_and_what_is_hidden(backend, queries, keys):
    inputs = make_inputs(3, queries, keys, dtype=BF16) | {
        "query_seq_lengths": np.array([queries, 0, 1 + queries // 2], np.int32),
        "sinks": np.array([50, -np.inf], np.float32),
        "bias": np.where(np.arange(keys) % 2, -20, 100).astype(np.float32),
        "mask": np.arange(keys) % 2 == 1,
        "return_max_logit": True,
    }
    largest = check(backend, inputs, time_major=True)["max_logit"]
    assert largest.dtype == np.float32 and (largest < 0).all() and (largest[1] == -np.inf).all()


def test_the_largest_score_has_no_gradient_and_changes_nothing_else(backend):
    query, key, value, _ = make_inputs(queries=20, dtype=BF16).values()
    attend = functools.partial(jax_attn.dot_product_attention, key=key[0], value=value[0], sinks=jnp.ones(2))
    output, largest = attend(query[0], return_max_logit=True)
    assert largest.shape == (2,)
    np.testing.assert_array_equal(output, attend(query[0]))
    assert not jax.jit(jax.grad(lambda x: attend(x, return_max_logit=True)[1].sum()))(query[0]).any()


def dominant_key():
    """As trained models attend."""
    inputs = make_inputs(queries=256, dtype=BF16) | {"is_causal": True}
    inputs["query"] += 1
    inputs["key"][:, 0] = 1.6
    return inputs, "d_key"


def large_means():
    inputs = make_inputs(queries=80, dim=32, dtype=BF16) | {"is_causal": False}
    inputs["key"] += 8
    inputs["value"] += 8
    return inputs, "d_query"


@pytest.mark.parametrize("case", [dominant_key, large_means])
def test_precise_gradients_are_nearly_as_good_as_those_of_jax_nn(backend, case):
    inputs, worst = case()
    truth = reference.attention(**inputs).values

    def errors(got):
        return {
            name: np.linalg.norm(np.float64(got[name]) - truth[name]) / np.linalg.norm(truth[name]) for name in names
        }

    names = ("d_query", "d_key", "d_value")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        theirs = functools.partial(jax.nn.dot_product_attention, is_causal=inputs["is_causal"])
        pull_back = jax.vjp(theirs, inputs["query"], inputs["key"], inputs["value"])[1]
        allowed = errors(dict(zip(names, pull_back(jnp.asarray(inputs["d_output"])), strict=True)))
    default, precise = errors(run(inputs)), errors(run(inputs | {"precise_gradients": True}))
    print(f"{worst}: jax.nn {allowed[worst]:.2%}, by default {default[worst]:.2%}, precise {precise[worst]:.2%}")
    assert all(precise[name] <= 3 * allowed[name] for name in names), (precise, allowed)
    if backend.implementation not in ("xla", "blockwise"):  # These do not start from the rounded output.
        assert default[worst] > 3 * allowed[worst], "the case is too easy"


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"), [(150, 150, BF16), (1, 1600, np.float16)], ids=["tiles", "splits"]
)
def test_precise_gradients_with_other_options(backend, queries, keys, dtype):
    options = {"sinks": np.array([2, -1], np.float32), "dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
    options |= {"key_value_seq_lengths": np.array([keys - 7, 0], np.int32), "precise_gradients": True}
    check(backend, make_inputs(2, queries, keys, dtype=dtype) | options)


def test_the_gradients_that_a_single_key_cancels_are_only_rounding_noise(backend):
    """The exception in docs/api.md: naive attention is exact here."""
    dtype, dim = backend.dtypes[-1], 128
    inputs = make_inputs(1, 1024, 1, heads=1, dim=dim, dtype=dtype)
    rounding = 2.0**-10 if backend.has_tf32 else 2.0**-23  # float16's and TF32's
    got, sizes = run(inputs), reference.attention(**inputs).sizes
    for name in ("d_query", "d_key"):
        assert np.abs(got[name]).max() <= dim**0.5 * rounding * sizes[name].max(), name
