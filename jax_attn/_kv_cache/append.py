"""The public function that fills pages."""

from typing import NotRequired, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.keywords import Integers
from jax_attn._api.running import as_one_program
from jax_attn._kv_cache.page_errors import require_valid_batch
from jax_attn._kv_cache.page_table import PagedBatch, PoolShape, checked_layer
from jax_attn._kv_cache.paged import checked_fixed_scales, checked_pages, checked_scales
from jax_attn._kv_cache.stored import quantise
from jax_attn._kv_cache.writer import write_tokens
from jax_attn._problem import Layout, meshes
from jax_attn._problem.operands import accumulation_dtype


class PageArguments(TypedDict):
    page_table: Integers
    key_value_seq_lengths: Integers
    query_starts: NotRequired[Integers | None]
    query_seq_lengths: NotRequired[Integers | None]
    layer: NotRequired[ArrayLike | None]


@overload
def append_to_pages(
    pages: ArrayLike, tokens: ArrayLike, *, scales: None = None, **_: Unpack[PageArguments]
) -> Array: ...
@overload
def append_to_pages(
    pages: ArrayLike, tokens: ArrayLike, *, scales: ArrayLike, **_: Unpack[PageArguments]
) -> tuple[Array, Array]: ...
def append_to_pages(
    pages: ArrayLike,
    tokens: ArrayLike,
    *,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    query_starts: Integers | None = None,
    query_seq_lengths: Integers | None = None,
    scales: ArrayLike | None = None,
    layer: ArrayLike | None = None,
) -> Array | tuple[Array, Array]:
    """Writes new keys, or new values, as each sequence's last tokens. Under `jit`, donated pages are updated in place.

    It takes the arguments that `paged_attention` then takes, so the lengths already count these tokens.

    Args:
        pages: [P,Z,K,D], with a leading layer axis if there is a `layer`.
        tokens: [B,T,K,D], or [tokens,K,D] with `query_starts`.
        page_table, key_value_seq_lengths, query_starts, query_seq_lengths, layer: as for `paged_attention`.
        scales: what stored values are multiplied by; int8 pages need them. With a scalar or [K], tokens are divided by
            it, and saturate. With one for each token and head, those are chosen here, from their largest magnitude.

    Returns:
        The pages; or if there are `scales`, the pages and the scales.

    Raises:
        ValueError: if a token has no place, by a bad table, length, start or layer; or for a fixed scale of 0. Where
            those are traced, the sequence's tokens that do have a place are stored as NaN, and `paged_attention` with
            the same arguments gives it NaN.
    """
    given = dict(locals())
    pages, tokens = checked_pages("pages", pages), checks.real_array("tokens", tokens)
    pool = PoolShape.from_pages("pages", pages, layer is not None)
    batch = PagedBatch.from_arguments("tokens", tokens, given)
    if tokens.shape[-2:] != pages.shape[-2:]:
        raise ValueError(f"`tokens` must have the heads and head dim of `pages`; got {tokens.shape} and {pages.shape}.")
    if scales is None and pages.dtype == np.int8:
        raise ValueError("int8 `pages` need `scales`. Pass float32 zeros, of the pages' shape without the head dim.")
    if scales is not None:
        checked_scales("scales", scales, pages)
        scales = jnp.asarray(scales) if jnp.asarray(scales).ndim > 1 else checked_fixed_scales("scales", scales)
        if scales.ndim > 1 and scales.dtype not in (np.float32, np.float64):
            raise TypeError(f"`scales` that are chosen for each token must be float32, got {scales.dtype}. Cast them.")
    layer = None if pool.layers is None else checked_layer("layer", layer, pool.layers)
    require_valid_batch(given, batch, pool, tokens.shape[-3], lookback=0, rows_are_tokens=True)
    return _append(pool, pages, tokens, scales, layer, batch)


@as_one_program(static_arguments=1)
def _append(
    pool: PoolShape, pages: Array, tokens: Array, scales: Array | None, layer: Array | None, batch: PagedBatch
) -> Array | tuple[Array, Array]:
    shape = tokens.shape[:-2]
    page_numbers, slots = batch.pages_and_slots(pool, shape)

    def write(buffer: Array, tokens: Array) -> Array:
        return write_tokens(Layout.BATCH_MAJOR, buffer, tokens, slots, page_numbers, layer)

    tokens = tokens.astype(accumulation_dtype(tokens.dtype))
    is_owned, is_valid = (
        x[..., None, None]
        for x in meshes.by_propagation(_row_flags, (jax.P(), jax.P()), batch, layer, pool=pool, shape=shape)
    )
    # If a token has no place, the sequence's others are stored as NaN, so that later calls show the loss.
    poisoned = jnp.where(is_valid, tokens, jnp.nan)
    if scales is None:
        return write(pages, poisoned)
    if scales.ndim > 1:
        stored, own = quantise(poisoned, pages.dtype)
        return write(pages, stored), write(scales, own[..., 0])

    fixed = jnp.expand_dims(scales, (*range(tokens.ndim - 1 - scales.ndim), -1))
    if pages.dtype != np.int8:  # An infinity must not saturate.
        stored, _ = quantise(jnp.where(jnp.isfinite(poisoned), poisoned, jnp.nan), pages.dtype, fixed)
        return write(pages, stored), scales
    # int8 has no NaN, so only the scale can say that a token was not finite.
    is_lost = (is_owned & ~jnp.isfinite(tokens)).any(axis=(*range(tokens.ndim - 1 - scales.ndim), -1))
    return write(pages, quantise(tokens, pages.dtype, fixed)[0]), jnp.where(is_lost, jnp.nan, scales)


def _row_flags(batch: PagedBatch, layer: Array | None, pool: PoolShape, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """For each row of the call: whether it belongs to a sequence, and whether all of that one's tokens have a place."""
    sequence, _, is_owned = batch.locate_rows(shape)
    return is_owned, jnp.append(batch.are_valid(pool, layer, lookback=0, rows_are_tokens=True), False)[sequence]
