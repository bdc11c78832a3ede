"""Dense attention that JAX differentiates by its own rules, and the comparison of the library's derivatives with it."""

import jax
import jax.numpy as jnp
import numpy as np

from support import harness
from support.random_programs import LEARNED

BATCH, TOKENS, HEADS, DIM = 1, 6, 2, 8
EVERYTHING = ("query", "key", "value", "learned")
SCALE = 0.5


def point(seed):
    """Multiples of 1/2, so that every implementation finds the same scores, and many lie exactly on a kink."""
    rng = np.random.default_rng(seed)
    shapes = dict.fromkeys(EVERYTHING[:3], (BATCH, TOKENS, HEADS, DIM)) | {"learned": (HEADS, LEARNED)}
    return {name: np.float32(rng.integers(-2, 3, shape) / 2) for name, shape in shapes.items()}


def dense_attention(query, key, value, learned, score_mod, scale):
    scores = jnp.einsum("btnd,bsnd->bnts", query, key, precision="highest") * scale
    indices = (each.ravel() for each in np.indices(scores.shape, np.int32))
    scores = jax.vmap(lambda *each: score_mod(learned, *each))(scores.ravel(), *indices).reshape(scores.shape)
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), value, precision="highest")


def _tangent(function, names):
    def derivative(at):
        varied = {name: at[name] for name in names}
        direction = {name: point(len(names) + 100)[name] for name in names}
        return jax.jvp(lambda varied: function(at | varied), (varied,), (direction,))[1]

    return derivative


def _gradient(function, names):
    def derivative(at):
        results, pull_back = jax.vjp(lambda varied: function(at | varied), {name: at[name] for name in names})
        return pull_back(jax.tree.map(jnp.cos, results))[0]

    return derivative


def derivative(attention, score_mod, modes, at):
    """`modes` has "jvp" or "vjp" with the names to differentiate by, for each order, from the innermost."""

    def function(at):
        return attention(**at, score_mod=score_mod, scale=SCALE)

    for mode, names in modes:
        function = (_tangent if mode == "jvp" else _gradient)(function, names)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.jit(function)(at))])


def assert_as_in_jax(backend, score_mod, *modes, seed=0):
    """Wherever JAX's derivative is finite. Returns the share of it that is."""
    at = point(seed)
    got = derivative(harness.attention, score_mod, modes, at)
    with jax.numpy_dtype_promotion("standard"):  # Some of JAX's own rules need it.
        expected = derivative(dense_attention, score_mod, modes, at)
    is_finite = np.isfinite(expected)
    tolerance = (2e-2 if backend.has_tf32 else 2e-4) * max(1, abs(expected[is_finite]).max(initial=0))
    np.testing.assert_allclose(got[is_finite], expected[is_finite], rtol=0, atol=tolerance)
    return is_finite.mean()
