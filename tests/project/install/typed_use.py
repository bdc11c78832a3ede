"""What a user's type checker must infer from the installed package. check.sh gives this file to mypy."""

import functools
from typing import assert_type

from jax import Array

import jax_attn


def use(x: Array, flag: bool) -> None:
    assert_type(jax_attn.dot_product_attention(x, x, x, is_causal=True), Array)
    assert_type(jax_attn.dot_product_attention(x, x, x, return_residual=True), tuple[Array, Array])
    assert_type(jax_attn.dot_product_attention(x, x, x, return_residual=flag), Array | tuple[Array, Array])
    assert_type(jax_attn.ring_attention(x, x, x, axis_name="x", return_residual=True), tuple[Array, Array])

    assert_type(jax_attn.apply_rope(x, [0, 1], theta=1e4), Array)
    assert_type(jax_attn.flax_attention_fn(x, x, x, is_causal=True), Array)
    assert_type(jax_attn.flax_attention_fn(x, x, x, return_max_logit=True), tuple[Array, Array])
    assert_type(functools.partial(jax_attn.flax_attention_fn, is_causal=True)(x, x, x), Array)


def use_caches(x: Array, flag: bool) -> None:
    cache = jax_attn.KVCache.create(x.shape).append(x, x, lengths=[1]).truncate(0)
    assert_type(cache, jax_attn.KVCache)
    assert_type(cache.attend(x, local_window_size=(1, 0)), Array)
    assert_type(cache.attend(x, return_residual=False), Array)
    assert_type(cache.attend(x, return_residual=True), tuple[Array, Array])
    assert_type(cache.attend(x, return_residual=True, return_max_logit=True), tuple[Array, Array, Array])
    assert_type(cache.attend(x, return_residual=flag), Array | tuple[Array, ...])
    indices, _ = cache.top_keys(x, 4, relu=True)
    assert_type(cache.attend(x, indices=indices), Array)
    assert_type(cache.attend(x, indices=indices, return_weights=True), tuple[Array, Array])
    assert_type(cache.attend(x, indices=indices, return_weights=True, return_residual=True), tuple[Array, Array, Array])

    assert_type(jax_attn.paged_attention(x, x, x, page_table=x, key_value_seq_lengths=x), Array)
    both = jax_attn.paged_attention(x, x, x, page_table=x, key_value_seq_lengths=x, return_residual=True)
    assert_type(both, tuple[Array, Array])
    assert_type(jax_attn.append_to_pages(x, x, page_table=x, key_value_seq_lengths=x), Array)
    assert_type(jax_attn.append_to_pages(x, x, page_table=x, key_value_seq_lengths=x, scales=x), tuple[Array, Array])


def use_modules(x: Array, layer: jax_attn.nnx.MultiHeadAttention, core: jax_attn.nnx.DotProductAttention) -> None:
    assert_type(layer(x, is_causal=True), Array)
    assert_type(layer(x, return_residual=True), tuple[Array, Array])
    assert_type(core(x, x, x), Array)
    assert_type(core(x, x, x, return_max_logit=True), tuple[Array, Array])
    assert_type(jax_attn.linen.MultiHeadAttention(num_heads=2, heads_first=True)(x), Array)
    assert_type(jax_attn.linen.MultiHeadAttention(num_heads=2)(x, return_residual=True), tuple[Array, Array])
    assert_type(jax_attn.linen.DotProductAttention()(x, x, x), Array)
