"""Hand-written attention, and comparisons of a function with what `fuse` makes of it."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from support.kv_caches import normal as normal

BATCH, LENGTH, HEADS, HEAD_DIM = 2, 40, 4, 16
INPUTS = tuple(normal(3, BATCH, LENGTH, HEADS, HEAD_DIM))


def scores_of(query, key):
    return jnp.einsum("btnd,bsnd->bnts", query, key) / 4


def output_of(weights, value):
    return jnp.einsum("bnts,bsnd->btnd", weights, value)


def causal(length=LENGTH):
    return jnp.tril(jnp.ones((length, length), bool))


def attention(before=lambda x: x, after=lambda x: x):
    """Attention as models write it, with a change of the scores `before` the softmax, and of the weights `after` it."""
    return lambda query, key, value: output_of(after(jax.nn.softmax(before(scores_of(query, key)))), value)


def masked_attention(query, key, value, mask=None):
    mask = causal(query.shape[1]) if mask is None else mask
    return attention(lambda scores: jnp.where(mask, scores, -1e9))(query, key, value)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def results_and_gradients(function, *arguments):
    """The function's float results, and the gradients of its arguments for a fixed, irregular cotangent."""

    def floats(*arguments):
        return [x for x in jax.tree.leaves(function(*arguments)) if jnp.issubdtype(x.dtype, jnp.floating)]

    @jax.jit
    def run(*arguments):
        results, pull_back = jax.vjp(floats, *arguments)
        waves = (jnp.cos(jnp.arange(x.size, dtype=np.float32)).reshape(x.shape).astype(x.dtype) for x in results)
        return results, pull_back([jnp.zeros_like(x) + wave for x, wave in zip(results, waves, strict=True)])

    return run(*arguments)


def largest_error(actual, expected, floor=1e-3):
    """Relative to each array's largest element, or to `floor` times that of all. NaN must be in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    assert all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    pairs = [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in pairs if a.dtype != jax.dtypes.float0]
    sizes = [np.abs(np.nan_to_num(b)).max(initial=0) for _, b in pairs]
    for a, b in pairs:
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
    errors = (np.nan_to_num(np.abs(a - b)).max(initial=0) for a, b in pairs)
    return max(error / max(size, floor * max(sizes), 1e-30) for error, size in zip(errors, sizes, strict=True))


def assert_same(function, *arguments, tolerance=5e-5):
    """Holds the fused function's results and gradients to the original's, and returns its sites."""
    fused = jax_attn.fuse(function)
    for actual, expected in zip(*(results_and_gradients(each, *arguments) for each in (fused, function)), strict=True):
        assert largest_error(actual, expected) <= tolerance, fused.explain(*arguments)
    return fused.explain(*arguments).sites


def assert_fused(function, *arguments, count=1, **tolerance):
    """`assert_same`, where `count` sites must all be fused. Returns the options that any of them uses."""
    sites = assert_same(function, *arguments, **tolerance)
    assert [site.reason for site in sites] == [""] * count, "\n".join(map(str, sites))
    return {option for site in sites for option in site.options}
