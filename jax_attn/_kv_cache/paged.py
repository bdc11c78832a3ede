"""The public functions for pools of pages: `paged_attention` reads them, and `append_to_pages` fills them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks, eager_calls, integers
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Integers, MaskFunction, ScoreFunction, Window
from jax_attn._api.result_types import as_result, attention_function
from jax_attn._api.running import AttentionResult, OutputSpec, as_one_program, run_call
from jax_attn._kv_cache.batch_layout import checked_floats
from jax_attn._kv_cache.page_table import PagedBatch, PoolShape, require_valid_batch
from jax_attn._kv_cache.sparse import ListOptions, checked_list_options
from jax_attn._kv_cache.stored_kv import StoredKV, merge_page_axes
from jax_attn._kv_cache.writer import quantise, write_tokens
from jax_attn._problem import Arrays, Config, Layout, meshes
from jax_attn._problem.masks import KEY_LENGTHS, LEFT_SIDES, Left
from jax_attn._problem.operands import KEY, QUERY, VALUE, accumulation_dtype
from jax_attn._problem.storage import STORED_DTYPES, KeyScales, ValueScales

_LEAST_SCALE = np.finfo(np.float32).tiny


class PagedOptions(ListOptions, total=False):
    scale: ArrayLike | None
    local_window_size: Window | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    score_mod: ScoreFunction | None
    mask_mod: MaskFunction | None
    query_seq_lengths: Integers | None
    return_residual: bool
    batch_invariant: bool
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
    """Attention over a paged KV cache, which it reads in place. It is for inference: differentiating it raises.

    Token `j` of sequence `b` is at `pages[page_table[b, j // page_size], j % page_size]`. The queries are each
    sequence's newest tokens, so first store their keys and values with `append_to_pages`.

    Args:
        query: `[batch, q_len, heads, head_dim]`. Or, with `query_starts`, the queries of all sequences packed
            together (varlen), as `[tokens, heads, head_dim]`.
        key_pages: `[num_pages, page_size, kv_heads, head_dim]`, with any page size. The dtype may be any float, int8
            or float8_e4m3fn, and need not match the query's.
        value_pages: `[num_pages, page_size, kv_heads, value_dim]`, or None if you pass `value_head_dim`.
        page_table: `[batch, pages]` indices into the pool, which vLLM calls the block table. Sequences may share
            pages. Entries that lie after a sequence's length, or before its sliding window, are ignored.
        key_value_seq_lengths: `[batch]`: each sequence's whole length, counting cached tokens and this call's.
        query_starts: `[batch + 1]` offsets, which flash-attn calls `cu_seqlens_q`. Sequence `b` owns the queries from
            `query_starts[b]` up to `query_starts[b + 1]`, which may be none. A query that no sequence owns gives zeros,
            and a log-sum-exp of `-inf`.
        key_scales: Factors that turn the stored keys back into real values, required for int8. Pass a scalar, one per
            head as `[kv_heads]`, or one per token and head as `[num_pages, page_size, kv_heads]`.
        value_scales: The same for the values.
        layer: A layer's index, which may be traced. The pages, and per-token scales, must then have a leading layer
            axis. Carry them through a `scan` over layers, and nothing is copied.
        value_head_dim: For multi-head latent attention (MLA), with `value_pages=None`. The values are then the first
            `value_head_dim` features of the keys, and use `key_scales`.
        is_causal: If True, a query attends only to keys at its own position or before.
        **options: These options of [`dot_product_attention`][jax_attn.dot_product_attention]: `scale`,
            `local_window_size`, `alibi_slopes`, `logits_soft_cap`, `sinks`, `score_mod`, `mask_mod`,
            `batch_invariant`, `return_residual`, `implementation` and, without `query_starts`, `query_seq_lengths`.

            Without `query_starts`, it also takes `indices`, `block_size` and `return_weights`, and then reads only the
            chosen keys. They are as in [`sparse_attention`][jax_attn.sparse_attention], and allow only its options.
            Indices number a sequence's tokens, and not the pool's slots.

    Returns:
        The output, in the query's layout. With `return_residual` or `return_weights`, a tuple of that, the float32
            log-sum-exp if asked for, and the entries' weights if asked for.

    Raises:
        ValueError: For an invalid page table, length, offset, layer or scale. If that value is traced, the affected
            sequences give NaN instead. See [Invalid inputs][invalid-inputs].
    """
    given = dict(locals())
    return eager_calls.run(_attend_to_pages, **(given.pop("options") | given))


def _attend_to_pages(**given: object) -> AttentionResult:
    (config, arrays, output_spec), batch = _prepare_with_page_axes(given)
    is_causal, window = bool(given["is_causal"]), config.find(Left) or Left()
    lookback = None if window.operands else window.side
    require_valid_batch(given, batch, arrays[QUERY].shape[1], lookback, rows_are_tokens=is_causal)
    return _run_paged(config, output_spec, is_causal, arrays, batch)


_PARAMETERS = inspect.signature(paged_attention).parameters.keys() - {"options"}


def bind_arguments(*positional: object, **named: object) -> dict[str, object]:
    """Every argument of a call of `paged_attention` by name, and the options that it was given."""
    found = inspect.signature(paged_attention).bind(*positional, **named)
    found.apply_defaults()
    return {**found.arguments.pop("options"), **found.arguments}


def prepare(given: Mapping[str, object]) -> tuple[PreparedCall, PagedBatch]:
    """Checks every argument, except for the values in the page table, the lengths and the starts."""
    call, batch = _prepare_with_page_axes(given)
    return call._replace(arrays=_merge_pools(call.arrays)), batch


def _prepare_with_page_axes(given: Mapping[str, object]) -> tuple[PreparedCall, PagedBatch]:
    """`prepare`, but the pools keep their shapes, since a reshape outside a program is a copy."""
    options = {name: x for name, x in given.items() if name not in _PARAMETERS}
    known = PagedOptions.__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"`paged_attention` takes no `{min(unknown)}`. Its options are {', '.join(known)}.")
    options = checked_list_options(options)
    if "indices" in options and given["query_starts"] is not None:
        raise ValueError("`indices` cannot go with `query_starts`. Pad the queries, and pass `query_seq_lengths`.")
    query, key = checked_floats("query", given["query"]), _checked_pages("key_pages", given["key_pages"])
    pool = PoolShape.from_pages("key_pages", key, given["layer"] is not None)
    batch = PagedBatch.from_arguments("query", query, pool, given)

    value, value_scales = _checked_values(given, key)
    scales = (
        _checked_scales("key_scales", given["key_scales"], key),
        _checked_scales("value_scales", value_scales, key if isinstance(value, int) else value),
    )
    stored = StoredKV(key, value, *scales, batch.layer, batch.page_table, pool.page_size, batch.starts)
    query = query if batch.starts is None else query[None]
    options |= {"key_value_seq_lengths": batch.lengths, "query_seq_lengths": batch.rows}
    options |= {"is_causal": given["is_causal"], "causal_alignment": "bottom_right"}
    return stored.prepare_call(query, options), batch


def _merge_pools(arrays: Arrays) -> Arrays:
    """Gives the pools and their scales the axes that the kernels take."""
    pools = {operand: arrays[operand] for operand in (KEY, VALUE)}
    pools |= {each: arrays[each][..., None] for each in (*KeyScales.operands, *ValueScales.operands) if each in arrays}
    return arrays | {operand: merge_page_axes(x) for operand, x in pools.items()}


def _checked_values(given: Mapping[str, object], key: Array) -> tuple[Array | int, object]:
    """Returns the value pages, or for MLA how many of the keys' features are the value; and the values' scales."""
    width = given["value_head_dim"]
    if (given["value_pages"] is None) == (width is None):
        raise ValueError("Pass `value_pages`; or None for it, and `value_head_dim` to take the values from the keys.")
    if width is None:
        value = _checked_pages("value_pages", given["value_pages"])
        if value.shape[:-1] != key.shape[:-1] or not value.shape[-1]:
            got = f"got {value.shape} and {key.shape}"
            raise ValueError(f"`value_pages` must have the shape of `key_pages` but for its head dim; {got}.")
        return value, given["value_scales"]
    width = checks.latent_width(width, key)
    if given["value_scales"] is not None:
        raise ValueError("Values that are part of the keys have `key_scales`. Leave `value_scales` out.")
    return width, given["key_scales"]


@as_one_program(static_arguments=3)
def _run_paged(
    config: Config, output_spec: OutputSpec, is_causal: bool, arrays: Arrays, batch: PagedBatch
) -> AttentionResult:
    left = arrays[LEFT_SIDES][0] if LEFT_SIDES in arrays else (config.find(Left) or Left()).side
    lookback = jnp.asarray(left, np.uint32)
    arrays = _merge_pools(arrays) | {KEY_LENGTHS: batch.readable_lengths(lookback)[1]}  # So that no bad page is read.
    results = [x if batch.starts is None else x[0] for x in jax.tree.leaves(run_call(config, output_spec, arrays))]
    specs = tuple(jax.typeof(x).sharding.spec for x in results)
    return as_result(meshes.by_propagation(_fill_unserved_rows, specs, results, batch, lookback, is_causal=is_causal))


def _fill_unserved_rows(results: list[Array], batch: PagedBatch, lookback: Array, is_causal: bool) -> tuple[Array, ...]:
    """Puts NaN in an invalid sequence's rows. A row of no sequence is empty, unless bad starts may have meant it."""
    shape, are_valid = results[0].shape[:-2], batch.are_valid(lookback, rows_are_tokens=is_causal)
    if batch.has_bad_starts is None:
        is_served, is_wanted = are_valid[:, None], ~are_valid[:, None]
    else:
        sequence, _, is_owned = batch.locate_rows(shape)
        is_served, is_wanted = is_owned & jnp.append(are_valid, False)[sequence], is_owned | batch.has_bad_starts.any()

    def fill(x: Array) -> Array:
        empty = 0.0 if x.ndim == results[0].ndim else -np.inf  # Only the log-sum-exp has an axis less.
        served, wanted = (jnp.expand_dims(each, range(len(shape), x.ndim)) for each in (is_served, is_wanted))
        return jnp.where(served, x, jnp.where(wanted, jnp.nan, empty).astype(x.dtype))

    return tuple(map(fill, results))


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
    """Writes new keys, or new values, into a paged KV cache, as each sequence's newest tokens.

    Under `jit`, donated pages are updated in place. Arguments that are not listed below are those of
    [`paged_attention`][jax_attn.paged_attention]. Pass the same values to both functions: in particular,
    `key_value_seq_lengths` must already count the new tokens.

    Args:
        pages: The pool of key pages, or of value pages.
        tokens: `[batch, q_len, kv_heads, dim]`, or `[tokens, kv_heads, dim]` with `query_starts`.
        query_seq_lengths: `[batch]`: how many of the `q_len` tokens are not padding.
        scales: How to quantize the tokens. int8 pages require it. With None, tokens are only cast, so a value too
            large for the dtype is stored as not finite. With a scalar or `[kv_heads]`, tokens are divided by it,
            rounded and saturated. With `[num_pages, page_size, kv_heads]`, the function picks a scale for each new
            token and head from its largest magnitude, and writes that into the returned array.

    Returns:
        The new pages or, if `scales` is given, a tuple of the new pages and the new scales.

    Raises:
        ValueError: If a token has no valid place in the pool, or a scale is invalid. If the value at fault is traced,
            `paged_attention` gives NaN for that sequence instead. See [Invalid inputs][invalid-inputs].
    """
    return eager_calls.run(_check_and_append, **locals())


def _check_and_append(**given: object) -> Array | tuple[Array, Array]:
    pages, tokens = _checked_pages("pages", given["pages"]), checks.real_array("tokens", given["tokens"])
    pool = PoolShape.from_pages("pages", pages, given["layer"] is not None)
    scales = None if given["scales"] is None else checks.real_array("scales", given["scales"])
    batch = PagedBatch.from_arguments("tokens", tokens, pool, given)
    if tokens.shape[-2:] != pages.shape[-2:]:
        raise ValueError(f"`tokens` must have the heads and head dim of `pages`; got {tokens.shape} and {pages.shape}.")
    if scales is None and pages.dtype == np.int8:
        raise ValueError("int8 `pages` need `scales`. Pass float32 zeros, of the pages' shape without the head dim.")
    if scales is not None:
        _checked_scales("scales", given["scales"], pages)
        scales = scales if scales.ndim > 1 else _checked_fixed_scales("scales", given["scales"])
        if scales.ndim > 1 and scales.dtype not in (np.float32, np.float64):
            raise TypeError(f"`scales` that are chosen for each token must be float32, got {scales.dtype}. Cast them.")
    require_valid_batch(given, batch, tokens.shape[-3], lookback=0, rows_are_tokens=True)
    return _append(pages, tokens, scales, batch)


@as_one_program(static_arguments=0)
def _append(pages: Array, tokens: Array, scales: Array | None, batch: PagedBatch) -> Array | tuple[Array, Array]:
    shape = tokens.shape[:-2]
    page_numbers, slots = batch.pages_and_slots(shape)
    is_owned, is_valid = meshes.by_propagation(_row_flags, (jax.P(), jax.P()), batch, shape=shape)

    def write(buffer: Array, tokens: Array) -> Array:
        # If a token has no place, the sequence's others are stored as NaN, so that later calls show the loss.
        is_nan = None if buffer.dtype == np.int8 else ~is_valid
        return write_tokens(Layout.BATCH_MAJOR, buffer, tokens, slots, page_numbers, batch.layer, is_nan)

    if scales is None:
        return write(pages, tokens)
    if scales.ndim > 1:
        stored, own = quantise(pages.dtype, tokens)
        return write(pages, stored), write(scales, own[..., 0])

    tokens = tokens.astype(accumulation_dtype(tokens.dtype))
    fixed = jnp.expand_dims(scales, (*range(tokens.ndim - 1 - scales.ndim), -1))
    if pages.dtype != np.int8:  # An infinity must not saturate.
        stored, _ = quantise(pages.dtype, jnp.where(jnp.isfinite(tokens), tokens, jnp.nan), fixed)
        return write(pages, stored), scales
    # int8 has no NaN, so only the scale can say that a token was not finite.
    is_lost = (is_owned & ~jnp.isfinite(tokens)).any(axis=(*range(tokens.ndim - 1 - scales.ndim), -1))
    return write(pages, quantise(pages.dtype, tokens, fixed)[0]), jnp.where(is_lost, jnp.nan, scales)


def _row_flags(batch: PagedBatch, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """For each row of the call: whether it belongs to a sequence, and whether all of that one's tokens have a place."""
    sequence, _, is_owned = batch.locate_rows(shape)
    is_valid = jnp.append(batch.are_valid(lookback=0, rows_are_tokens=True), False)[sequence]
    return is_owned[..., None, None], is_valid


def _checked_pages(name: str, given: object) -> Array:
    pages = checks.array(name, given)
    if pages.dtype not in (*STORED_DTYPES, np.float64):
        raise TypeError(f"`{name}` must be float64, {', '.join(map(str, STORED_DTYPES))}; got {pages.dtype}. Cast it.")
    return pages


def _checked_scales(name: str, given: object, pages: Array) -> Array | None:
    """Returns the scales with the axes of the `pages` but the last. Those that they share have size 1."""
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
        scales = jnp.broadcast_to(_checked_fixed_scales(name, given), (1,) * (len(each_token) - 1) + each_token[-1:])
    return scales


def _checked_fixed_scales(name: str, given: object) -> Array:
    """A scalar or [K], as floats. A scale of 0 would turn every token into 0, so a traced one becomes NaN."""
    known = integers.if_known(given)
    if known is not None and not (np.isfinite(known) & (abs(known) >= _LEAST_SCALE)).all():
        raise ValueError(
            f"`{name}` for all tokens must be finite and not 0, got {known}. Pass the largest magnitude that you "
            "expect, divided by the dtype's; or for a scale per token, an array of the pages' shape without the head "
            "dim. If `append_to_pages` returned this NaN, it was given a token that is not finite."
        )
    scales = checks.real_array(name, given)
    scales = scales if jnp.issubdtype(scales.dtype, jnp.floating) else scales.astype(np.float32)
    eager_calls.defer_check(lambda: ~jnp.isfinite(scales) | (abs(scales).astype(np.float32) < _LEAST_SCALE))
    return jnp.where(jnp.isfinite(scales) & (scales != 0), scales, jnp.nan)
