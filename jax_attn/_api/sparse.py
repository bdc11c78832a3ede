"""`sparse_attention`, and the checks of its lists of keys, which the KV cache shares."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypedDict, Unpack, overload

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks, eager_calls, integers, shapes
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import with_defaults
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Alignment, Integers, Window
from jax_attn._api.running import AttentionResult, run_call
from jax_attn._problem import CallShape, meshes
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.option import OptionValues
from jax_attn._problem.sparse import ChosenKeys, EntryWeights, ValuesInKeys


class SparseOptions(TypedDict, total=False):
    """The keywords of `dot_product_attention` that go with `indices`, and do not change the return type."""

    scale: ArrayLike | None
    is_causal: bool
    causal_alignment: Alignment
    query_offset: Integers | None
    local_window_size: Window | None
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    time_major: bool
    heads_first: bool
    reproducible: bool
    precise_gradients: bool
    implementation: Name | None


OPTIONS = (*SparseOptions.__annotations__, "return_residual")


@overload
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    indices: Integers,
    *,
    block_size: int = 1,
    value_head_dim: int | None = None,
    return_weights: Literal[False] = False,
    return_residual: Literal[False] = False,
    **options: Unpack[SparseOptions],
) -> Array: ...
@overload
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    indices: Integers,
    *,
    block_size: int = 1,
    value_head_dim: int | None = None,
    return_weights: bool = False,
    return_residual: bool = False,
    **options: Unpack[SparseOptions],
) -> AttentionResult: ...
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    indices: Integers,
    *,
    block_size: int = 1,
    value_head_dim: int | None = None,
    return_weights: bool = False,
    return_residual: bool = False,
    **options: Unpack[SparseOptions],
) -> AttentionResult:
    """Attention in which each query sees only the keys in its own list, as in DSA and NSA. It reads no other key.

    Its time is proportional to the number of queries times the length of a list. It has every derivative, and works
    under the same transformations and on the same meshes as `dot_product_attention`. See the recipes for
    [DSA][tokens-that-an-indexer-chooses-dsa] and [NSA][blocks-of-keys-nsa].

    Args:
        query: `[batch, q_len, heads, head_dim]`.
        key: `[batch, kv_len, kv_heads, head_dim]`. The kernels are fastest with 16 or more heads for each KV head.
        value: `[batch, kv_len, kv_heads, value_dim]`, or None if you pass `value_head_dim`.
        indices: `[batch, q_len, 1, count]` for one list that all heads share, or `[batch, q_len, kv_heads, count]`, in
            the query's layout. [`top_keys`][jax_attn.top_keys] returns such lists. An entry that is out of range, such
            as -1, is empty. The order does not matter, and a repeated entry counts twice.
        block_size: How many consecutive keys an entry names. Entry `e` begins at key `e * block_size`. The last block
            may be incomplete.
        value_head_dim: For multi-head latent attention (MLA), with `value=None`. The values are then the first
            `value_head_dim` features of the keys.
        return_weights: If True, also return each entry's attention weight, summed over its keys and over the heads that
            share its list. It has no gradient. Normalised, it is the target for training an indexer.
        return_residual: If True, also return the log-sum-exp of each query's scores. It is differentiable.
        **options: These options of [`dot_product_attention`][jax_attn.dot_product_attention]: `scale`, `is_causal`,
            `causal_alignment`, `query_offset`, `local_window_size`, `query_seq_lengths`, `key_value_seq_lengths`,
            `query_segment_ids`, `key_value_segment_ids`, `logits_soft_cap`, `sinks`, `time_major`, `heads_first`,
            `reproducible`, `precise_gradients` and `implementation`. The masks hide chosen keys as they hide any.

    Returns:
        The output, `[batch, q_len, heads, value_dim]`. A query with no visible key in its list gives zeros. If a
            `return_*` flag is set, the result is a tuple in this order: the output; the float32 log-sum-exp,
            `[batch, q_len, heads]`, if asked for; the float32 weights, in the shape of `indices`, if asked for.

    Raises:
        ValueError: If an argument has a wrong shape or value.
        TypeError: If an argument has a wrong type or dtype, or is not one of the options above.
    """
    given = dict(locals())
    return eager_calls.run(_attend, **(given.pop("options") | given))


def _attend(**given: object) -> AttentionResult:
    config, arrays, output_spec = _prepare(given)
    return run_call(config, output_spec, arrays)


_SIGNATURE = inspect.signature(sparse_attention)


def prepare_call(*positional: object, **named: object) -> PreparedCall:
    """Checks the arguments of a call of `sparse_attention`, without running it."""
    bound = _SIGNATURE.bind(*positional, **named)
    bound.apply_defaults()
    return _prepare({**bound.arguments.pop("options"), **bound.arguments})


def _prepare(given: Mapping[str, object]) -> PreparedCall:
    options = {name: x for name, x in given.items() if name in OPTIONS or name not in _SIGNATURE.parameters}
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"`sparse_attention` takes no `{min(unknown)}`. Its options are {', '.join(OPTIONS)}.")
    rest = with_defaults(None, None, None, **options)
    layout = checks.layout(rest["time_major"], rest["heads_first"])
    query, key = (checks.array(name, given[name]) for name in ("query", "key"))
    inputs = shapes.checked_inputs({QUERY: query, KEY: key, VALUE: _values(given, key)}, layout)
    added_axes = inputs[QUERY].ndim - query.ndim
    call_shape = shapes.call_shape(inputs[QUERY], inputs[KEY], layout)
    sparse = read_lists(given, call_shape, inputs[KEY].shape[layout.head_axis])
    if given["value"] is None:
        sparse[ValuesInKeys()] = ()
    config, arrays, output_spec = arguments.prepare_options(rest, inputs, call_shape, sparse)
    return PreparedCall(config, arrays, replace(output_spec, added_axes=added_axes))


def _values(given: Mapping[str, object], key: Array) -> Array:
    if (given["value"] is None) == (given["value_head_dim"] is None):
        raise ValueError("Pass `value`; or None for it, and `value_head_dim` to take the values from the keys.")
    if given["value"] is not None:
        return checks.array("value", given["value"])
    width = checks.latent_width(given["value_head_dim"], key)
    return jax.lax.slice_in_dim(meshes.whole_along(key, -1), 0, width, axis=-1)


def read_block_size(value: object, call: CallShape) -> int:
    block_size = checks.integer("block_size", value)
    if not 0 < block_size <= integers.INT32.max:
        raise ValueError(f"`block_size` is the number of keys in an entry, so it must be positive; got {block_size}.")
    if not jax.export.is_symbolic_dim(call.keys):  # A longer block holds no more keys, but would take more room.
        block_size = min(block_size, max(call.keys, 1))
    return block_size


def read_lists(given: Mapping[str, object], call: CallShape, key_heads: int) -> OptionValues:
    """Checks the arguments `indices`, `block_size` and `return_weights`, and returns the options that they ask for."""
    block_size = read_block_size(given["block_size"], call)
    indices, layout = integers.as_integers("indices", given["indices"]), call.layout
    missing = len(call.batch) + 3 - indices.ndim
    shape = (*indices.shape[: layout.batch_axis], *(1,) * missing, *indices.shape[layout.batch_axis :])
    fits = indices.ndim >= 3 and missing >= 0
    fits = fits and shape[layout.length_axis] == call.queries and shape[layout.head_axis] in (1, key_heads)
    if not (fits and all(size in (1, full) for size, full in zip(layout.batch_shape(shape), call.batch, strict=True))):
        axes = ", ".join(layout.ordered("batch", "q_len", "1 or kv_heads"))
        raise ValueError(
            f"`indices` must have shape [{axes}, count], with batch {call.batch}, q_len {call.queries} and kv_heads "
            f"{key_heads}; got {indices.shape}. For one list that all heads share, give it a head axis of size 1."
        )
    options: OptionValues = {ChosenKeys(block_size): (integers.clamp(indices).reshape(shape),)}
    return options | ({EntryWeights(): ()} if checks.flag("return_weights", given["return_weights"]) else {})
