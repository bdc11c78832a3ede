"""One functional face for linen and NNX modules, and the attention layer in NumPy."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

import jax_attn
from support import reference
from support.kv_caches import normal as normal
from support.kv_caches import randomised as randomised
from support.kv_caches import rotate as rotate

FEATURES, HEADS = 16, 4


def zeros(tree):
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), tree)


def described(tree):
    """{"query/kernel": "float32[16,4,4]", ...}"""
    flat = traverse_util.flatten_dict(tree)
    return {"/".join(map(str, path)): f"{x.dtype}{list(x.shape)}".replace(" ", "") for path, x in flat.items()}


def assert_close(got, expected, tolerance=1e-5):
    """Trees of the same structure, shapes and values, to `tolerance` times their largest value."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    got, expected = ([np.asarray(x, np.float64) for x in jax.tree.leaves(tree)] for tree in (got, expected))
    largest = max(np.abs(x).max(initial=0) for x in expected)
    for a, b in zip(got, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=False)


def compiled(function):
    """`function` under `jit`, with every keyword static that is not an array."""

    @functools.wraps(function)
    def call(*arguments, **keywords):
        static = [name for name, x in keywords.items() if not hasattr(x, "shape")]
        return jax.jit(function, static_argnames=static)(*arguments, **keywords)

    return call


class Linen:
    """A module as pure functions of plain dictionaries. Nothing is initialised: `parameters` makes random ones."""

    ours = jax_attn.linen

    def __init__(self, kind="MultiHeadAttention", *, library=ours, **settings):
        heads = {} if kind == "DotProductAttention" else {"num_heads": HEADS}
        self.module = getattr(library, kind)(**heads | settings)

    def _shapes(self, module, collection, inputs, **options):
        init = functools.partial(module.init, deterministic=True if module.deterministic is None else None, **options)
        return jax.eval_shape(init, jax.random.key(0), *inputs).get(collection, {})

    def parameters(self, *inputs, **options):
        return randomised(self._shapes(self.module, "params", inputs, **options))

    def empty_cache(self, *inputs):
        return zeros(self._shapes(self.module.clone(decode=True), "cache", inputs))

    def __call__(self, parameters, *inputs, key=None, **options):
        return self.module.apply(
            {"params": parameters}, *inputs, rngs=None if key is None else {"dropout": key}, **options
        )

    def decode(self, parameters, cache, *inputs, **options):
        variables = {"params": parameters, "cache": cache}
        output, changed = self.module.clone(decode=True).apply(variables, *inputs, mutable=["cache"], **options)
        return output, changed["cache"]

    def sown(self, parameters, *inputs, **options):
        _, sown = self(parameters, *inputs, sow_weights=True, mutable=["intermediates"], **options)
        return sown["intermediates"]["attention_weights"]


class Nnx:
    """As `Linen`."""

    ours = jax_attn.nnx

    def __init__(self, kind="MultiHeadAttention", *, library=ours, **settings):
        sizes = {} if kind == "DotProductAttention" else {"num_heads": HEADS, "in_features": FEATURES}
        self.module = nnx.eval_shape(lambda: getattr(library, kind)(**sizes | settings, rngs=nnx.Rngs(0)))

    def holding(self, *trees):
        graph, state = nnx.split(self.module)
        state = jax.tree.map(lambda x: x, state)
        for tree in trees:
            nnx.replace_by_pure_dict(state, tree)
        return nnx.merge(graph, state)

    def parameters(self, *inputs, **options):
        return randomised(nnx.to_pure_dict(nnx.state(self.module, nnx.Param)))

    def empty_cache(self, *inputs):
        self.module.init_cache(*(x.shape for x in inputs[1:] or inputs))
        return nnx.to_pure_dict(nnx.state(self.module, nnx.Cache))

    def __call__(self, parameters, *inputs, key=None, **options):
        rngs = None if key is None else nnx.Rngs(dropout=key)
        return self.holding(parameters)(*inputs, decode=False, rngs=rngs, **options)

    def decode(self, parameters, cache, *inputs, **options):
        module = self.holding(parameters, cache)
        return module(*inputs, decode=True, **options), nnx.to_pure_dict(nnx.state(module, nnx.Cache))

    def sown(self, parameters, *inputs, **options):
        call = nnx.capture(self.holding(parameters), nnx.Intermediate)
        _, sown = call(*inputs, decode=False, sow_weights=True, **options)
        return sown["attention_weights"].get_value()


both_flavours = pytest.mark.parametrize("flavour", [Linen, Nnx], ids=["linen", "nnx"])


def attend(query, key, value, **options):
    """In float64, batch-major."""
    d_output = np.zeros((*query.shape[:-1], value.shape[-1]))
    return reference.attention(query, key, value, d_output, **options).values["output"]


def multi_head(parameters, x, frequencies=None, **options):
    """The self-attention layer in float64, batch-major."""
    p = jax.tree.map(lambda x: np.asarray(x, np.float64), parameters)
    x = np.asarray(x, np.float64)
    query, key, value = (np.tensordot(x, p[name]["kernel"], 1) + p[name]["bias"] for name in ("query", "key", "value"))
    if frequencies is not None:
        query, key = (rotate(heads, np.arange(x.shape[1]), frequencies) for heads in (query, key))
    return np.tensordot(attend(query, key, value, **options), p["out"]["kernel"], 2) + p["out"]["bias"]
