"""The public function for paged caches."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks, integers
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import with_defaults
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Integers, MaskFunction, ScoreFunction, Window
from jax_attn._api.result_types import as_result, attention_function
from jax_attn._api.running import AttentionResult, OutputSpec, as_one_program, run_call
from jax_attn._kv_cache.page_errors import require_valid_batch
from jax_attn._kv_cache.page_table import PagedBatch, PoolShape, checked_layer
from jax_attn._kv_cache.stored import StoredKV, merge_page_axes
from jax_attn._problem import Arrays, Config, meshes
from jax_attn._problem.masks import KEY_LENGTHS, LEFT_SIDES, Left
from jax_attn._problem.operands import QUERY
from jax_attn._problem.storage import LAYER_INDICES, STORED_DTYPES


class PagedOptions(TypedDict, total=False):
    scale: ArrayLike | None
    local_window_size: Window | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    score_mod: ScoreFunction | None
    mask_mod: MaskFunction | None
    query_seq_lengths: Integers | None
    return_residual: bool
    implementation: Name | None


@attention_function
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    *,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    query_starts: Integers | None = None,
    key_scales: ArrayLike | None = None,
    value_scales: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    value_head_dim: int | None = None,
    is_causal: bool = True,
    **options: Unpack[PagedOptions],
) -> AttentionResult:
    """Attention to a cache in pages, which are read in place. It is for inference, and has no derivative.

    Token j of sequence b lies at `pages[page_table[b, j // Z], j % Z]`, and a sequence's queries are its last tokens.
    So append their keys and values first, as with `append_to_pages`.

    Args:
        query: [B,T,N,D], or [tokens,N,D] with `query_starts`.
        key_pages: [P,Z,K,D], for any page size Z. A float dtype, int8 or float8_e4m3fn, whatever the query's is.
        value_pages: [P,Z,K,Dv], likewise; or None with `value_head_dim`.
        page_table: [B, pages]. Sequences may share pages. Entries beyond a length, or before the window of a
            sequence's first query, are ignored, and so is whatever the pages hold there.
        key_value_seq_lengths: [B], with this call's tokens.
        query_starts: [B+1]: where each sequence's queries begin, and where the last one's end. Later rows give zeros.
        key_scales, value_scales: a scalar, [K] or [P,Z,K]: what the stored values are multiplied by.
        layer: a scalar, which may be traced. The pages, and scales of their shape, then have a leading layer axis.
        value_head_dim: with `value_pages=None`, the values are so many leading features of the keys.
        is_causal: whether a query sees only the keys up to its own position.
        **options: `scale`, `local_window_size`, `alibi_slopes`, `logits_soft_cap`, `sinks`, `score_mod`, `mask_mod`,
            `return_residual` and `implementation`, as for `dot_product_attention`; and for [B,T,N,D],
            `query_seq_lengths`.

    Returns:
        The output, laid out as the query is. With `return_residual`, that and the float32 log-sum-exp.

    Raises:
        ValueError: for a page that is needed but not in the pool, a length beyond the table, a length below the number
            of causal queries, bad starts, a bad layer, or a fixed scale of 0. Where those are traced, the sequences
            that they concern give NaN.
    """
    given = dict(locals())
    (config, arrays, output_spec), batch, pool = prepare(given)
    is_causal, window = bool(is_causal), config.find(Left) or Left()
    lookback = None if window.operands else window.side
    require_valid_batch(given | dict(options), batch, pool, arrays[QUERY].shape[1], lookback, rows_are_tokens=is_causal)
    return _run_paged(config, output_spec, pool, is_causal, arrays, batch)


def bind_arguments(*positional: object, **named: object) -> dict[str, Any]:
    """Every argument of a call of `paged_attention`, by name."""
    found = inspect.signature(paged_attention).bind(*positional, **named)
    found.apply_defaults()
    return found.arguments


def prepare(given: Mapping[str, Any]) -> tuple[PreparedCall, PagedBatch, PoolShape]:
    """Checks every argument, except for the values in the page table, the lengths and the starts."""
    options = dict(given["options"])
    if unknown := options.keys() - PagedOptions.__annotations__.keys():
        raise TypeError(
            f"`paged_attention` takes no `{min(unknown)}`. Its options are {', '.join(PagedOptions.__annotations__)}."
        )
    query, key = checks.array("query", given["query"]), checked_pages("key_pages", given["key_pages"])
    if not jnp.issubdtype(query.dtype, jnp.floating):
        raise TypeError(f"`query` must have a floating-point dtype, got {query.dtype}. Cast it, say to float32.")
    pool = PoolShape.from_pages("key_pages", key, given["layer"] is not None)
    batch = PagedBatch.from_arguments("query", query, {**given, **options})
    if query.shape[-1] != key.shape[-1] or query.shape[-2] % key.shape[-2] or not query.shape[-2]:
        raise ValueError(
            f"`query` must have the head dim of `key_pages`, and a multiple of its heads; "
            f"got {query.shape} and {key.shape}."
        )

    layer = None if pool.layers is None else checked_layer("layer", given["layer"], pool.layers)
    value, value_scales = _checked_values(given, key)
    stored = StoredKV(
        merge_page_axes(key),
        value if isinstance(value, int) else merge_page_axes(value),
        checked_scales("key_scales", given["key_scales"], key),
        checked_scales("value_scales", value_scales, key if isinstance(value, int) else value),
        layer,
        batch.page_table,
        pool.page_size,
        batch.starts,
    )
    query = query if batch.starts is None else query[None]
    options |= {"key_value_seq_lengths": batch.lengths, "query_seq_lengths": batch.rows}
    rest = with_defaults(query, None, None, is_causal=given["is_causal"], causal_alignment="bottom_right", **options)
    return stored.prepare_call(query, rest), batch, pool


def _checked_values(given: Mapping[str, Any], key: Array) -> tuple[Array | int, object]:
    """Returns the value pages, or for MLA how many of the keys' features are the value; and the values' scales."""
    width = given["value_head_dim"]
    if (given["value_pages"] is None) == (width is None):
        raise ValueError("Pass `value_pages`; or None for it, and `value_head_dim` to take the values from the keys.")
    if width is None:
        value = checked_pages("value_pages", given["value_pages"])
        if value.shape[:-1] != key.shape[:-1] or not value.shape[-1]:
            raise ValueError(
                f"`value_pages` must have the shape of `key_pages` but for its head dim; "
                f"got {value.shape} and {key.shape}."
            )
        return value, given["value_scales"]
    if not 0 < (width := checks.integer("value_head_dim", width)) <= key.shape[-1]:
        raise ValueError(f"`value_head_dim` must be from 1 to the keys' head dim, {key.shape[-1]}; got {width}.")
    if given["value_scales"] is not None:
        raise ValueError("Values that are part of the keys have `key_scales`. Leave `value_scales` out.")
    return width, given["key_scales"]


def checked_pages(name: str, given: object) -> Array:
    pages = checks.array(name, given)
    if pages.dtype not in (*STORED_DTYPES, np.float64):
        raise TypeError(f"`{name}` must be float64, {', '.join(map(str, STORED_DTYPES))}; got {pages.dtype}. Cast it.")
    return pages


def checked_scales(name: str, given: object, pages: Array) -> Array | None:
    """Returns the scales with the axes that `StoredKV` needs."""
    if given is None:
        if pages.dtype == np.int8:
            raise ValueError(f"int8 pages need `{name}`: those that they were filled with.")
        return None
    scales, each_token = checks.real_array(name, given), pages.shape[:-1]
    if scales.shape not in ((), each_token[-1:], each_token):
        raise ValueError(
            f"`{name}` must be a scalar, one for each head, {each_token[-1:]}, or one for each token and head, "
            f"{each_token}; got {scales.shape}."
        )
    if scales.shape != each_token:
        scales = jnp.broadcast_to(checked_fixed_scales(name, given), (1,) * (len(each_token) - 1) + each_token[-1:])
    return merge_page_axes(scales[..., None])


def checked_fixed_scales(name: str, given: object) -> Array:
    """A scalar or [K], as floats. A scale of 0 would turn every token into 0, so a traced one becomes NaN."""
    known = integers.if_known(given)
    if known is not None and not (np.isfinite(known) & (abs(known) >= np.finfo(np.float32).tiny)).all():
        raise ValueError(
            f"`{name}` for all tokens must be finite and not 0, got {known}. Pass the largest magnitude that you "
            "expect, divided by the dtype's; or for a scale per token, an array of the pages' shape without the head "
            "dim. If `append_to_pages` returned this NaN, it was given a token that is not finite."
        )
    scales = checks.real_array(name, given)
    scales = scales if jnp.issubdtype(scales.dtype, jnp.floating) else scales.astype(np.float32)
    return jnp.where(jnp.isfinite(scales) & (scales != 0), scales, jnp.nan)


@as_one_program(static_arguments=4)
def _run_paged(
    config: Config, output_spec: OutputSpec, pool: PoolShape, is_causal: bool, arrays: Arrays, batch: PagedBatch
) -> AttentionResult:
    layer = arrays[LAYER_INDICES][0] if LAYER_INDICES in arrays else None
    lookback = jnp.asarray(
        arrays[LEFT_SIDES][0] if LEFT_SIDES in arrays else (config.find(Left) or Left()).side, np.uint32
    )
    arrays = arrays | {KEY_LENGTHS: batch.readable_lengths(pool, lookback)[1]}  # So that no bad page is read.
    results = [x if batch.starts is None else x[0] for x in jax.tree.leaves(run_call(config, output_spec, arrays))]
    specs, static = tuple(jax.typeof(x).sharding.spec for x in results), {"pool": pool, "is_causal": is_causal}
    return as_result(meshes.by_propagation(_fill_unserved_rows, specs, results, batch, layer, lookback, **static))


def _fill_unserved_rows(
    results: list[Array], batch: PagedBatch, layer: Array | None, lookback: Array, pool: PoolShape, is_causal: bool
) -> tuple[Array, ...]:
    """Puts NaN in an invalid sequence's rows. A row of no sequence is empty, unless bad starts may have meant it."""
    shape, are_valid = results[0].shape[:-2], batch.are_valid(pool, layer, lookback, rows_are_tokens=is_causal)
    if batch.has_bad_starts is None:
        is_served, is_wanted = are_valid[:, None], ~are_valid[:, None]
    else:
        sequence, _, is_owned = batch.locate_rows(shape)
        is_served, is_wanted = is_owned & jnp.append(are_valid, False)[sequence], is_owned | batch.has_bad_starts.any()

    def fill(x: Array, empty: float) -> Array:
        served, wanted = (jnp.expand_dims(each, range(len(shape), x.ndim)) for each in (is_served, is_wanted))
        return jnp.where(served, x, jnp.where(wanted, jnp.nan, empty).astype(x.dtype))

    return tuple(map(fill, results, (0.0, -np.inf)))
