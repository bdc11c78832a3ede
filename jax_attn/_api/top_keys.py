"""`top_keys`, which chooses the keys for `sparse_attention`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks, eager_calls, integers, shapes, sparse
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import with_defaults
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Alignment, Integers, Window
from jax_attn._api.running import OutputSpec, as_one_program
from jax_attn._core import autodiff, primitive
from jax_attn._problem import Arrays, CallShape, Config, meshes
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.option import OptionValues
from jax_attn._problem.passes import RANKING
from jax_attn._problem.ranking import BEST_KEYS, BEST_SCORES, HeadWeights, Relu, TopKeys
from jax_attn._problem.scores import Scale


class RankingOptions(TypedDict, total=False):
    """The keywords of `dot_product_attention` that `top_keys` takes."""

    is_causal: bool
    causal_alignment: Alignment
    query_offset: Integers | None
    local_window_size: Window | None
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    time_major: bool
    heads_first: bool
    implementation: Name | None


OPTIONS = tuple(RankingOptions.__annotations__)
_OWN_ARGUMENTS = ("query", "key", "count", "weights", "relu", "block_size")


def top_keys(
    query: ArrayLike,
    key: ArrayLike,
    count: int,
    *,
    weights: ArrayLike | None = None,
    relu: bool = False,
    block_size: int = 1,
    **masks: Unpack[RankingOptions],
) -> tuple[Array, Array]:
    """Finds each query's `count` best keys, for `sparse_attention`. It never holds the matrix of scores.

    For each key head, a key's score is the sum over that head's query heads of `weights * relu(query . key)`, with no
    scale. With both `weights` and `relu`, that is the indexer of DeepSeek's sparse attention (DSA). See
    [the recipe][tokens-that-an-indexer-chooses-dsa].

    On a CPU, kernels do all of it. On a GPU a kernel computes the scores of a chunk of queries at a time, `lax.top_k`
    selects among them, and the derivatives are plain JAX.

    A score of NaN ranks above every number, so it shows first in `scores`. A key whose score is -inf is never chosen.
    A key that the masks hide has no effect, even if it holds NaN. Nor has a query that sees no key.

    Args:
        query: `[batch, q_len, heads, head_dim]`.
        key: `[batch, kv_len, kv_heads, head_dim]`.
        count: How many entries each list has. It may exceed the number of keys.
        weights: `[batch, q_len, heads]`, in the query's layout, or anything that broadcasts to that. The default is 1.
        relu: If True, a head adds nothing where its product with the key is negative.
        block_size: If above 1, it ranks blocks of this many consecutive keys, and returns the blocks' numbers. A block
            has the score of its best visible key.
        **masks: These options of [`dot_product_attention`][jax_attn.dot_product_attention]: `is_causal`,
            `causal_alignment`, `query_offset`, `local_window_size`, `query_seq_lengths`, `key_value_seq_lengths`,
            `query_segment_ids`, `key_value_segment_ids`, `time_major`, `heads_first` and `implementation`.

    Returns:
        indices: int32 `[batch, q_len, kv_heads, count]`, in the query's layout. The best comes first, and a tie goes to
            the lower index. Where a query sees too few keys, its list is filled up with -1.
        scores: Their scores, in float32 (float64 for float64 inputs), with -inf beside each -1. They have every
            derivative with respect to `query`, `key` and `weights`. A block's derivative is that of its first best key.

    Raises:
        ValueError: If an argument has a wrong shape or value.
        TypeError: If an argument has a wrong type or dtype, or is not one of the options above.
        NotImplementedError: If the `implementation` that was named cannot serve the call.
    """
    given = dict(locals())
    return eager_calls.run(_rank, **(given.pop("masks") | given))


def _rank(**given: object) -> tuple[Array, Array]:
    config, arrays, output_spec = _prepare(given)
    return run_ranking(config, output_spec, arrays)


@as_one_program(static_arguments=2)
@jax.named_scope("jax_attn")
def run_ranking(config: Config, output_spec: OutputSpec, arrays: Arrays) -> tuple[Array, Array]:
    (top,) = config.find_all(TopKeys)
    results = autodiff.saved_by_policy(primitive.run(config, RANKING, meshes.varying_alike(arrays)))
    added = range(config.layout.batch_axis, config.layout.batch_axis + output_spec.added_axes)
    indices = results[BEST_KEYS] // top.block_size if top.block_size > 1 else results[BEST_KEYS]
    return indices.squeeze(added), results[BEST_SCORES].squeeze(added)


def prepare_call(*positional: object, **named: object) -> PreparedCall:
    """Checks the arguments of a call of `top_keys`, without running it."""
    bound = inspect.signature(top_keys).bind(*positional, **named)
    bound.apply_defaults()
    return _prepare({**bound.arguments.pop("masks"), **bound.arguments})


def _prepare(given: Mapping[str, object]) -> PreparedCall:
    if unknown := given.keys() - {*_OWN_ARGUMENTS, *OPTIONS}:
        raise TypeError(f"`top_keys` takes no `{min(unknown)}`. Its options are {', '.join(OPTIONS)}.")
    layout = checks.layout(given.get("time_major", False), given.get("heads_first", False))
    query, key = (checks.array(name, given[name]) for name in ("query", "key"))
    inputs = shapes.checked_inputs({QUERY: query, KEY: key}, layout)
    call_shape = shapes.call_shape(inputs[QUERY], inputs[KEY], layout)
    return prepare_ranking(given, inputs, call_shape, {}, added_axes=inputs[QUERY].ndim - query.ndim)


def prepare_ranking(
    given: Mapping[str, object], inputs: Arrays, call_shape: CallShape, storage: OptionValues, added_axes: int
) -> PreparedCall:
    """For checked `inputs`, whose query got `added_axes` batch axes. `storage` says how a cache holds the keys."""
    masks = {name: x for name, x in given.items() if name in OPTIONS}
    rest = with_defaults(None, None, None, scale=1.0, precise_gradients=False, **masks)
    inputs = inputs | {VALUE: jax.lax.stop_gradient(inputs[KEY])}
    options = _read_ranking(given, call_shape, added_axes) | storage
    config, arrays, output_spec = arguments.prepare_options(rest, inputs, call_shape, options)
    return PreparedCall(replace(config.without(Scale), winners=()), arrays, replace(output_spec, added_axes=added_axes))


def _read_ranking(given: Mapping[str, object], call: CallShape, added_axes: int) -> OptionValues:
    count = checks.integer("count", given["count"])
    if not 0 <= count <= integers.INT32.max:
        raise ValueError(f"`count` is the number of entries in a list, from 0 to 2**31 - 1; got {count}.")
    options: OptionValues = {TopKeys(count, sparse.read_block_size(given.get("block_size", 1), call)): ()}
    if checks.flag("relu", given.get("relu", False)):
        options[Relu()] = ()
    if given.get("weights") is not None:
        options[HeadWeights()] = (_read_weights(given["weights"], call, added_axes),)
    return options


def _read_weights(value: object, call: CallShape, added_axes: int) -> Array:
    """Returns them as [*B,N,T]. They broadcast against the query as it was given, which may lack its batch axis."""
    weights, layout = checks.real_array("weights", value), call.layout
    full = layout.shape(call.batch, call.queries, call.heads, 1)[:-1]
    added = range(layout.batch_axis, layout.batch_axis + added_axes)
    needed = tuple(size for axis, size in enumerate(full) if axis not in added)
    axes = f"[{', '.join(layout.ordered('batch', 'q_len', 'heads'))}]"
    weights = weights.reshape(checks.broadcastable("weights", weights.shape, needed, axes))
    rows = layout.to_rows(jnp.expand_dims(weights, added)).astype(call.accumulation_dtype)
    return jnp.broadcast_to(rows, (*rows.shape[:-2], call.heads, call.queries))
