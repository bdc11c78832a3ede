"""What `varlen_attention` refuses, and how it goes with JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import varlen_attention

pytestmark = pytest.mark.interface
X = np.random.default_rng(0).standard_normal((3, 3, 40, 2, 8), np.float32)  # Query, key and value, for three rows.
BOUNDS = np.array([[0, 5, 22, 40], [0, 0, 30, 31], [0, 1, 2, 3]], np.int32)


def one_by_one(query, key, value, bounds):
    """Each sequence by `jax.nn`."""
    output = jnp.zeros_like(query)
    for rows in (slice(*bounds[n : n + 2]) for n in np.flatnonzero(np.diff(bounds))):
        output = output.at[rows].set(jax.nn.dot_product_attention(query[rows], key[rows], value[rows], is_causal=True))
    return output


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens_q": [1, 5, 40]}, ValueError, "`cu_seqlens_q` must start at 0"),
        ({"cu_seqlens_q": [0, 9, 5, 40]}, ValueError, "`cu_seqlens_q`.*never fall"),
        ({"cu_seqlens_q": np.array([0, 9, 5], np.uint8)}, ValueError, "`cu_seqlens_q`.*never fall"),
        ({"cu_seqlens_q": [0, 2**32 + 5]}, ValueError, "within the 40 tokens of `query`"),
        ({"cu_seqlens_k": [0, 1, 2, 41]}, ValueError, "`cu_seqlens_k`.*40 tokens of `key`"),
        ({"key": X[0, 0, :30], "value": X[0, 0, :30]}, ValueError, "`cu_seqlens_q`.*30 tokens of `key`"),
        ({"cu_seqlens_k": [0, 40]}, ValueError, r"`cu_seqlens_k` must have the shape \[sequences \+ 1\]"),
        ({"cu_seqlens_q": BOUNDS}, ValueError, "`cu_seqlens_q` must have the shape"),
        ({"cu_seqlens_q": []}, ValueError, "`cu_seqlens_q` must have the shape"),
        ({"cu_seqlens_q": [0.0, 40.0]}, TypeError, "`cu_seqlens_q` must hold integers"),
        ({"query": X[0]}, ValueError, "`query` must have the shape .* `vmap`"),
        ({"max_seqlen_q": 18}, TypeError, "No longest length is needed"),
        ({"causal_alignment": "top_left"}, TypeError, "takes no `causal_alignment`. Its options are scale"),
        ({"alibi_slopes": np.ones((2, 2))}, ValueError, r"`alibi_slopes` .* \[sequences, heads\]"),
        ({"alibi_slopes": np.ones((3, 2)), "batch_invariant": True}, NotImplementedError, "Pass slopes of shape"),
        ({"mask_mod": lambda q, k: q > k}, TypeError, r"`mask_mod` must be a function of \(batch"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        varlen_attention(
            **dict(zip(("query", "key", "value"), X[:, 0], strict=True)) | {"cu_seqlens_q": BOUNDS[0]} | change
        )


@pytest.mark.parametrize(
    ("queries", "keys", "bounds"), [(40, 40, [0]), (40, 40, [0, 0]), (0, 40, [0, 0]), (40, 0, [0])]
)
def test_no_tokens_give_zeros(queries, keys, bounds):
    arrays = X[0, 0, :queries], X[1, 0, :keys], X[2, 0, :keys]
    output, pull_back = jax.vjp(jax.jit(lambda *arrays: varlen_attention(*arrays, bounds)), *arrays)
    assert output.shape == arrays[0].shape and not any(x.any() for x in (output, *pull_back(arrays[0])))


@pytest.mark.usefixtures("others_may_promote")
@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0, 0), (0, None, None, 0), (0, None, 0, None), (0, None, None, None)], ids=str
)
def test_gradients_under_vmap(in_axes):
    *arrays, bounds = (x if axis == 0 else x[0] for x, axis in zip((*X, BOUNDS), in_axes, strict=True))

    def mapped(*arrays):
        return jax.vmap(lambda *x: varlen_attention(*x, is_causal=True), in_axes)(*arrays, bounds)

    def looped(*arrays):
        rows = (
            [x[n] if axis == 0 else x for x, axis in zip((*arrays, bounds), in_axes, strict=True)] for n in range(3)
        )
        return jnp.stack([one_by_one(*row) for row in rows])

    def results(function):
        output, pull_back = jax.vjp(function, *arrays)
        return output, *pull_back(X[0])

    for got, expected in zip(*(jax.jit(results, static_argnums=0)(each) for each in (mapped, looped)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("others_may_promote")
def test_one_exported_program_serves_any_sizes():
    tokens, count = jax.export.symbolic_shape("tokens, count")
    types = *[jax.ShapeDtypeStruct((tokens, 2, 8), np.float32)] * 3, jax.ShapeDtypeStruct((count + 1,), np.int32)
    checks = [jax.export.DisabledSafetyCheck.custom_call("jax_attn_cpu_forward")]
    attend = jax.jit(lambda *x: varlen_attention(*x, is_causal=True))
    exported = jax.export.export(attend, platforms=["cpu"], disabled_checks=checks)(*types)
    for size, bounds in ((40, BOUNDS[0]), (33, BOUNDS[1, 1:])):
        arrays = X[:, 0, :size]
        np.testing.assert_allclose(exported.call(*arrays, bounds), one_by_one(*arrays, bounds), atol=1e-5)


def test_the_debuggers_stay_quiet():
    with jax.debug_nans(), jax.debug_infs():
        gradient = jax.jit(jax.grad(lambda x, bounds: varlen_attention(x, x, x, bounds).sum()))(X[0, 0], BOUNDS[1])
        eager = jax.grad(lambda x: varlen_attention(x, x, x, BOUNDS[1]).sum())(X[0, 0])
    np.testing.assert_array_equal(gradient, eager)


def test_explain_takes_its_arguments():
    found = jax_attn.explain(*X[:, 0], cu_seqlens_q=BOUNDS[0], arch="sm_80")
    assert found.implementation == "cuda_sm80" and "`cu_seqlens_q`" in found.passed_over["cudnn"]
