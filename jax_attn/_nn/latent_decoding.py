"""Attention over a latent cache: absorbed for a few queries, and expanded block by block for a long prefill."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import jax
from jax import Array

from jax_attn._api.attention import dot_product_attention
from jax_attn._api.merge import merge_attention
from jax_attn._kv_cache import operations
from jax_attn._kv_cache.blocks import read_key_block
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache
from jax_attn._nn.latent_forms import LatentForms
from jax_attn._problem.operands import accumulation_dtype

# The options that `_attend_in_blocks` can apply. With any other, the absorbed form serves.
_BLOCKWISE_OPTIONS = {
    *("is_causal", "causal_alignment", "query_seq_lengths", "key_value_seq_lengths", "time_major", "heads_first"),
    *("scale", "logits_soft_cap", "alibi_slopes", "return_residual"),
    *("implementation", "reproducible", "precise_gradients"),
}
# How much a multiplication weighs in the projection of a latent key, against one in the attention kernel. The
# projection also writes its result to memory. Measured on a CPU with DeepSeek's sizes.
_PROJECTION_COST = 2


def attend_to_latent_cache(
    forms: LatentForms, cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object]
) -> list[Array]:
    """As `operations.attend_to_cache`, with the queries and the output of the expanded form."""
    if options.keys() <= _BLOCKWISE_OPTIONS and _expanding_is_cheaper(forms, cache, cache.axes.length(query)):
        return operations.attend_to_cache(cache, query, chunk, options, functools.partial(_attend_in_blocks, forms))
    output, *statistics = operations.attend_to_cache(cache, forms.absorb(query), chunk, forms.absorbed_options(options))
    return [forms.restore(output), *statistics]


def _expanding_is_cheaper(forms: LatentForms, cache: LayerCache, queries: int) -> bool:
    """Compares the multiplications for one head and one cached token. The rotary features cost both forms the same."""
    if any(map(jax.export.is_symbolic_dim, (queries, cache.capacity))):
        return False
    rank, expanded_dims = forms.module.kv_lora_rank, forms.module.qk_nope_head_dim + forms.module.value_head_dim
    return (_PROJECTION_COST * rank + queries) * expanded_dims < queries * 2 * rank


def _attend_in_blocks(forms: LatentForms, cache: LayerCache, query: Array, options: Mapping[str, Any]) -> list[Array]:
    """Expands as many cached tokens at a time as there are queries, so the memory does not grow with the cache."""
    query, variables = _refusing_derivatives(query, cache.variables)
    cache, size = replace(cache, variables=variables), cache.axes.length(query)
    lengths = options["key_value_seq_lengths"].clip(0, cache.capacity)
    first_query = lengths - options.get("query_seq_lengths", size)

    def attend_to_block(number: Array | int) -> tuple[Array, Array]:
        first_key = number * size
        placed = {"key_value_seq_lengths": lengths - first_key, "query_offset": first_query - first_key}
        block: dict[str, Any] = {**options, **placed, "causal_alignment": "top_left", "return_residual": True}
        key, value = forms.expand(read_key_block(cache, first_key, size, query))
        output, log_sum_exp = dot_product_attention(query, key, value, **block)
        return output.astype(accumulation_dtype(query.dtype)), log_sum_exp

    def add_block(number: Array | int, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        return merge_attention(*zip(so_far, attend_to_block(number), strict=True))

    results, blocks = attend_to_block(0), -(-lengths.max(initial=0) // size)
    if isinstance(results[0], jax.core.Tracer):
        results = jax.lax.fori_loop(1, blocks, add_block, results) if cache.capacity > size else results
    else:  # Outside `jit`, a loop of JAX's would be compiled again at every call.
        for number in range(1, int(blocks)):
            results = add_block(number, results)
    return list(results[: 2 if options.get("return_residual") else 1])


@jax.custom_jvp
def _refusing_derivatives(query: Array, variables: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """The identity. With it, differentiating a long call raises, as differentiating the absorbed form's kernel does."""
    return query, variables


@_refusing_derivatives.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError("A latent cache is for inference, and has no derivative. Train without `decode`.")
