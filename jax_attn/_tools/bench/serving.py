"""Our contender for the cases that read a cache as a server keeps it: in pages, quantised, or in a stack of layers."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.defaults import Name
from jax_attn._kv_cache.paged import paged_attention
from jax_attn._tools.bench.inputs import QUANTUM, Inputs
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import Trial


def prepare(implementation: Name | None, inputs: Inputs) -> Trial:
    return (_through_layers if inputs.case.layers else _paged)(implementation, inputs)


def _paged(implementation: Name | None, inputs: Inputs) -> Trial:
    """The pages are in random order."""
    case = inputs.case
    assert case.page_size
    table = np.random.default_rng(0).permutation(case.batch * case.keys // case.page_size).astype(np.int32)
    arrays = {
        "query": inputs.array("query"),
        "page_table": table.reshape(case.batch, -1),
        "key_value_seq_lengths": case.lengths()[1],
    }

    def check() -> tuple[float, Work]:
        for name in ("key", "value")[: 2 - case.latent]:
            x = inputs.array(name)
            pages = x.reshape(-1, case.page_size or 0, *x.shape[2:])[np.argsort(table)]
            arrays[f"{name}_pages"] = (
                (pages / pages.dtype.type(QUANTUM)).astype(case.cache_dtype) if case.cache_dtype else pages
            )
            if case.cache_dtype:
                arrays[f"{name}_scales"] = np.full(pages.shape[:-1], QUANTUM, np.float32)
        latent: dict[str, Any] = {"value_pages": None, "value_head_dim": case.value_head_dim} if case.latent else {}
        attend = functools.partial(paged_attention, is_causal=False, implementation=implementation, **latent)
        compiled = jax.jit(attend).lower(**arrays).compile()
        turns = itertools.cycle([jax.tree.map(jnp.array, arrays) for _ in range(inputs.copies)])
        _note_memory(trial, compiled)
        work = Work(lambda: compiled(**next(turns)), jax.block_until_ready)
        return inputs.error_of([np.asarray(work.start())]), work

    trial = Trial(check)
    return trial


def _through_layers(implementation: Name | None, inputs: Inputs) -> Trial:
    """Each layer has the case's cache, but for the last token, which the step appends."""
    from flax import linen as nn

    from jax_attn._nn.linen_attention import DotProductAttention

    case, lengths, layers = inputs.case, inputs.case.lengths()[1], inputs.case.layers or 1

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, total: Array, number: Array | None, tokens: list[Array]) -> tuple[Array, None]:
            attention = DotProductAttention(decode=True, name="attention")
            return total + attention(*tokens, cache_layer=number, implementation=implementation).astype(
                total.dtype
            ), None

    def step(caches: Any, tokens: list[Array]) -> tuple[Array, Any]:
        def apply(layer: nn.Module, cache: dict[str, Array], total: Array, number: Array | None) -> tuple[Array, Any]:
            variables = {"cache": {"attention": cache | {"cache_index": cache["cache_index"] - 1}}}
            (total, _), changed = layer.apply(variables, total, number, tokens, mutable=["cache"])
            return total, changed["cache"]["attention"]

        total = jnp.zeros(inputs.shapes["d_output"], np.float32)
        if case.scanned:
            stack = nn.scan(Layer, variable_carry="cache", in_axes=(0, nn.broadcast))
            total, caches = apply(stack(), caches, total, jnp.arange(layers))
        else:
            for at, cache in enumerate(caches):
                total, caches[at] = apply(Layer(), cache, total, None)
        return total / layers, caches

    def check() -> tuple[float, Work]:
        cache = {"cached_key": inputs.array("key"), "cached_value": inputs.array("value"), "cache_index": lengths}
        last = (cache[name][np.arange(case.batch), lengths - 1, None] for name in ("cached_key", "cached_value"))
        tokens, each = jax.device_put([inputs.array("query"), *last]), [cache] * layers
        held = [None, jax.tree.map(lambda *x: jnp.stack(x), *each) if case.scanned else jax.tree.map(jnp.array, each)]
        compiled = jax.jit(step, donate_argnums=0).lower(held[1], tokens).compile()
        _note_memory(trial, compiled)

        def start() -> Any:
            held[:] = compiled(held[1], tokens)
            return held[0]

        return inputs.error_of([np.asarray(start())]), Work(start, jax.block_until_ready)

    trial = Trial(check)
    return trial


def _note_memory(trial: Trial, compiled: Any) -> None:
    """A cache that is updated in place is no result."""
    if memory := compiled.memory_analysis():
        trial.temporary_bytes = memory.temp_size_in_bytes
        trial.result_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
