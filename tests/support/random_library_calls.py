"""Random arguments for the libraries' attention functions, and the comparison of a call with and without the patch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn

TOLERANCES = {"float32": 2e-5, "float16": 8e-3, "bfloat16": 5e-2}
JAX_NN_DTYPES = ("float32", "float32", "bfloat16")  # On a CPU it cannot compile float16.
NO_DROPS = 1e-7  # A rate that takes each path with dropout, and leaves results that can be compared.


def seeds(in_ci, in_all=100):
    return [pytest.param(seed, marks=pytest.mark.slow if seed < in_ci else pytest.mark.sweep) for seed in range(in_all)]


class Draw:
    """The sizes of one call, and arrays that fit them."""

    def __init__(self, seed, batches=((2,),), groups=(1,), dtypes=("float32", "float32", "bfloat16", "float16")):
        self.rng = np.random.default_rng(seed)
        self.batch, self.dtype = self.one_of(*batches), jnp.dtype(self.one_of(*dtypes))
        self.queries, self.keys, self.key_heads = self.one_of(1, 5, 7), self.one_of(3, 7), self.one_of(1, 2)
        self.heads = self.key_heads * self.one_of(*groups)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def inputs(self, value_head_dim=4):
        return {
            "query": self.normal(*self.batch, self.queries, self.heads, 4),
            "key": self.normal(*self.batch, self.keys, self.key_heads, 4),
            "value": self.normal(*self.batch, self.keys, self.key_heads, value_head_dim),
        }

    def broadcastable(self):
        """A shape for an array with an entry for each score."""
        batch = self.one_of(self.batch, (1,) * len(self.batch))
        return (*batch, self.one_of(1, self.heads), self.one_of(1, self.queries, self.queries), self.keys)

    def mask(self, shape, dtype=bool):
        """It hides some rows whole. If it is not boolean, it has values on both sides of 0.5 and of 0."""
        is_kept = (self.rng.random(shape) < 0.6) & (self.rng.random((*shape[:-1], 1)) < 0.7)
        return (is_kept * self.rng.choice([1, 1, 2, 0.5, 0.25, -1], shape)).astype(dtype)

    def bias(self):
        """Mostly with an additive mask, in one of the ways in which models write those."""
        shape, dtype = self.broadcastable(), self.one_of(self.dtype, self.dtype, np.float32)
        hidden = self.one_of(
            0, -np.inf, jnp.finfo(dtype).min, jnp.finfo(dtype).min, max(-1e9, float(jnp.finfo(dtype).min))
        )
        return np.where(self.mask(shape), self.normal(*shape).astype(np.float64), float(hidden)).astype(dtype)

    def flax_arguments(self, value_head_dim):
        """Those that linen and NNX share: with a gradient, without, and static."""
        inputs, fixed = self.inputs(value_head_dim), {"dropout_rng": jax.random.key(0)}
        static = {"dropout_rate": self.one_of(0.0, NO_DROPS), "deterministic": self.maybe(0.3)}
        static |= {"broadcast_dropout": self.maybe(), "precision": self.one_of(None, "highest")}
        if self.maybe(0.3):
            inputs["value"] = inputs["value"].astype(np.float32)
            static["dtype"] = self.dtype
        if self.maybe():
            inputs["bias"] = self.bias()
        if self.maybe(0.8):
            fixed["mask"] = self.mask(self.broadcastable(), self.one_of(bool, np.int32, np.float32))
        return inputs, fixed, static


def assert_the_patch_changes_nothing(function, inputs, fixed, dtype, implementation="cpu"):
    """`function(inputs, fixed)` has the same types, values and gradients for `inputs`, and runs on the kernels."""

    @jax.jit
    def with_gradients(inputs, fixed):
        results, pull_back = jax.vjp(lambda inputs: function(inputs, fixed), inputs)
        cotangents = jax.tree.map(lambda x: np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype), results)
        return results, pull_back(cotangents)[0]

    expected = with_gradients(inputs, fixed)
    with jax_attn.patch(report=True) as patch:
        got = with_gradients(inputs, fixed)
    assert {call.implementation for call in patch.calls} == {implementation}
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)

    tolerance = TOLERANCES[jnp.dtype(dtype).name]
    got, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (got, expected))
    for ours, theirs in zip(jax.tree.leaves(got[0]), jax.tree.leaves(expected[0]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    # A row of NaN spreads to gradients that a fused kernel may never have to touch.
    for ours, theirs in zip(jax.tree.leaves(got[1]), jax.tree.leaves(expected[1]), strict=True):
        is_number = ~np.isnan(theirs)
        scale = np.abs(theirs[is_number]).max(initial=1)
        np.testing.assert_allclose(ours[is_number], theirs[is_number], rtol=0, atol=tolerance * scale, equal_nan=False)
