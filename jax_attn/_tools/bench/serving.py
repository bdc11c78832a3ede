"""jax_attn as a contender on the cases whose KV cache is paged, quantised, or kept by a stack of layers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.defaults import Name
from jax_attn._kv_cache.paged import paged_attention
from jax_attn._tools.bench.inputs import CACHE_SCALE, Inputs, lists_of
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, memory_of

Cache = dict[str, Array]  # A linen module's variables.

_SETS_OF_LISTS = 32  # Sparse steps cycle through these, so that their keys are not in a processor cache already.


def run_paged(implementation: Name | None, inputs: Inputs) -> FirstRun:
    """The pages are in random order."""
    case = inputs.case
    assert case.page_size
    table = np.random.default_rng(0).permutation(case.batch * case.keys // case.page_size).astype(np.int32)
    arrays = {"page_table": table.reshape(case.batch, -1), "key_value_seq_lengths": case.lengths()[1]}
    for name in ("key",) if case.latent else ("key", "value"):
        x = inputs.array(name)
        pages = x.reshape(-1, case.page_size, *x.shape[2:])[np.argsort(table)]
        if case.cache_dtype:
            pages = (pages / pages.dtype.type(CACHE_SCALE)).astype(case.cache_dtype)
            arrays[f"{name}_scales"] = np.full(pages.shape[:-1], CACHE_SCALE, np.float32)
        arrays[f"{name}_pages"] = pages
    arrays["query"] = inputs.array("query")
    step = functools.partial(paged_attention, is_causal=False, implementation=implementation)
    if case.latent:
        step = functools.partial(step, value_pages=None, value_head_dim=case.value_head_dim)
    lists = [{"indices": jnp.array(lists_of(case, seed))} for seed in range(_SETS_OF_LISTS)] if case.chosen else [{}]
    compiled = jax.jit(functools.partial(step, block_size=case.block_size)).lower(**arrays, **lists[0]).compile()
    copies = itertools.cycle([jax.tree.map(jnp.array, arrays) for _ in range(inputs.copies)])
    choices = itertools.cycle(lists)
    work = Work(lambda: compiled(**next(copies), **next(choices)))
    return FirstRun(inputs.error_of([np.asarray(work.start())]), work, memory_of(compiled))


def run_layers(implementation: Name | None, inputs: Inputs) -> FirstRun:
    """One decoding step. Each layer's cache has the case's keys and values, whose last token the step rewrites."""
    from flax import linen as nn

    from jax_attn._nn.linen_attention import DotProductAttention

    case, lengths, layers = inputs.case, inputs.case.lengths()[1], inputs.case.layers or 1
    key, value = inputs.array("key"), inputs.array("value")
    last_token = (x[np.arange(case.batch), lengths - 1, None] for x in (key, value))
    tokens = jax.device_put([inputs.array("query"), *last_token])

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, total: Array, number: Array | None, tokens: list[Array]) -> tuple[Array, None]:
            attention = DotProductAttention(decode=True, name="attention")
            output = attention(*tokens, cache_layer=number, implementation=implementation)
            return total + output.astype(total.dtype), None

    def step(caches: list[Cache], tokens: list[Array]) -> tuple[Array, list[Cache]]:
        """Under `scan` there is a single cache, whose arrays have a layer axis."""
        layer = nn.scan(Layer, variable_carry="cache", in_axes=(0, nn.broadcast))() if case.scanned else Layer()
        total, numbers = jnp.zeros(inputs.shapes["d_output"], np.float32), jnp.arange(layers) if case.scanned else None
        for at, cache in enumerate(caches):
            variables = {"cache": {"attention": cache | {"cache_index": cache["cache_index"] - 1}}}
            (total, _), changed = layer.apply(variables, total, numbers, tokens, mutable=["cache"])
            caches[at] = changed["cache"]["attention"]
        return total / layers, caches

    caches = [{"cached_key": key, "cached_value": value, "cache_index": lengths}] * layers
    caches = [jax.tree.map(lambda *x: jnp.stack(x), *caches)] if case.scanned else jax.tree.map(jnp.array, caches)
    compiled = jax.jit(step, donate_argnums=0).lower(caches, tokens).compile()

    def start() -> Array:
        output, caches[:] = compiled(caches, tokens)
        return output

    return FirstRun(inputs.error_of([np.asarray(start())]), Work(start), memory_of(compiled))
