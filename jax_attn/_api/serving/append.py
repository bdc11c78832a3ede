"""The public function that fills pages."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.keywords import Integers
from jax_attn._api.serving.paged import checked_pages, checked_scales
from jax_attn._api.serving.places import Places, Pool, checked_layer
from jax_attn._api.serving.stores import quantised
from jax_attn._api.serving.writing import put_rows
from jax_attn._sharding import meshes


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
) -> Any:
    """Writes new keys, or new values, as each sequence's last tokens. Under `jit`, donated pages are updated in place.

    It takes the arguments that `paged_attention` then takes, so the lengths already count these tokens. A token with no
    place, by a bad table, length, start or layer, is left out.

    Args:
        pages: [P,Z,K,D], with a leading layer axis if there is a `layer`.
        tokens: [B,T,K,D], or [tokens,K,D] with `query_starts`.
        page_table, key_value_seq_lengths, query_starts, query_seq_lengths, layer: as for `paged_attention`.
        scales: what stored values are multiplied by; int8 pages need them. With a scalar or [K], tokens are divided by
            it, and saturate. With one for each token and head, those are chosen here, from their largest magnitude.

    Returns:
        The pages; or if there are `scales`, the pages and the scales.
    """
    pages, tokens = checked_pages("pages", pages), checks.real_array("tokens", tokens)
    pool = Pool.of("pages", pages, layer is not None)
    places = Places.of("tokens", tokens, page_table, key_value_seq_lengths, query_starts, query_seq_lengths)
    if tokens.shape[-2:] != pages.shape[-2:]:
        raise ValueError(f"`tokens` must have the heads and head dim of `pages`; got {tokens.shape} and {pages.shape}.")
    if scales is None and pages.dtype == np.int8:
        raise ValueError("int8 `pages` need `scales`. Pass float32 zeros, of the pages' shape without the head dim.")

    indices = places_in(pool, places, tokens.shape[:-2])
    if pool.layers is not None:
        indices = (jnp.broadcast_to(checked_layer("layer", layer, pool.layers), tokens.shape[:-2]), *indices)
    if scales is None:
        return put_rows(
            pages, indices, tokens if pages.dtype.itemsize > 1 else quantised(tokens, pages.dtype, jnp.ones(()))[0]
        )
    checked_scales("scales", scales, pages)
    scales = jnp.asarray(scales)
    if scales.ndim > 1:
        if scales.dtype not in (np.float32, np.float64):
            raise TypeError(f"`scales` that are chosen for each token must be float32, got {scales.dtype}. Cast them.")
        stored, own = quantised(tokens, pages.dtype)
        return put_rows(pages, indices, stored), put_rows(scales, indices, own[..., 0])
    fixed = jnp.expand_dims(scales, (*range(tokens.ndim - 1 - scales.ndim), -1))
    return put_rows(pages, indices, quantised(tokens, pages.dtype, fixed)[0]), scales


def places_in(pool: Pool, places: Places, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The page and the slot in it, for each row of a call. The page is out of range where the row has no place."""
    return meshes.by_propagation(_places_in, (jax.P(), jax.P()), places, static=(pool.page_size, shape))


def _places_in(page_size: int, shape: tuple[int, ...], places: Places) -> tuple[Array, ...]:
    if not places.page_table.size:
        return jnp.full(shape, -1, np.int32), jnp.zeros(shape, np.int32)
    sequence, position, is_owned = places.of_rows(shape)
    entry = places.page_table.at[sequence, position // page_size]
    page = entry.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where(is_owned, page, -1), position % page_size
