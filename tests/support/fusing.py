"""Compares a function with what `fuse` makes of it."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn


def results_and_gradients(function, *arguments):
    """The function's float results, and the gradients of its arguments for a fixed, irregular cotangent."""

    def floats(*arguments):
        return [x for x in jax.tree.leaves(function(*arguments)) if jnp.issubdtype(x.dtype, jnp.floating)]

    @jax.jit
    def run(*arguments):
        results, pull_back = jax.vjp(floats, *arguments)
        waves = (jnp.cos(jnp.arange(x.size, dtype=np.float32)).reshape(x.shape).astype(x.dtype) for x in results)
        return results, pull_back(list(waves))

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
