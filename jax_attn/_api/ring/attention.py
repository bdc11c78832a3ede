"""The public function of the ring."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks
from jax_attn._api.attention import Options
from jax_attn._api.ring.passes import Ring
from jax_attn._api.ring.schedule import Shard
from jax_attn._core import autodiff, choice
from jax_attn._problem.blocks import sequence_axis
from jax_attn._problem.problem import Config, Operands
from jax_attn._sharding import meshes


class RingOptions(Options, total=False):
    zigzag: bool
    chunk_size: int | None


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[False] = False,
    **options: Unpack[RingOptions],
) -> Array: ...
@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[Array, Array]: ...
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    zigzag: bool = False,
    chunk_size: int | None = None,
    return_residual: bool = False,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]:
    """`dot_product_attention` over a sequence that is sharded along a mesh axis. Call it inside `jax.shard_map`.

    Keys and values pass from device to device while the kernels run, so a device's memory is proportional to its shard.
    Blocks of scores that are masked whole are skipped, and partial results are summed in float32. It has first
    derivatives in reverse mode.

    Args:
        query, key, value: this device's shards, laid out as for `dot_product_attention`.
        axis_name: the mesh axis that shards the sequence, or a tuple of them, as in the `PartitionSpec`.
        zigzag: whether the sequence was put in the order of `to_zigzag` before it was sharded, which gives each device
            the same causal work. The results are in that order too.
        chunk_size: about how many tokens travel together, and go to one kernel call. Smaller chunks save memory and
            larger ones time. By default a sixteenth of the shard, but at least 256 on CPU and 8192 elsewhere.
        return_residual: whether to return the log-sum-exp too.
        **options: those of `dot_product_attention`, but for `bias` and `mask`. Segment ids are sharded like the tokens.
            Lengths, offsets and windows count positions in the whole sequence, in its natural order. They, and every
            other option, must be the same on all devices of the ring.

    Returns:
        This device's shard of the output; with `return_residual`, a pair of it and that of the log-sum-exp.
    """
    _check_names(options)
    axes = _mesh_axes(axis_name)
    zigzag, return_residual = checks.flag("zigzag", zigzag), checks.flag("return_residual", return_residual)
    if chunk_size is not None and (chunk_size := checks.integer("chunk_size", chunk_size)) < 1:
        raise ValueError(f"`chunk_size` must be at least 1, got {chunk_size}. None is the default.")
    config, operands, row_shape = arguments.prepare(query, key, value, **options, _ring=axes)
    if config.implementation == "cudnn":
        raise choice.unserved(config, {"cudnn": "`jax.nn` has no backward pass for one block of a ring"})

    with jax.named_scope("jax_attn_ring"):
        output, log_sum_exp = _attend(config, operands, axes, zigzag, chunk_size)
        output = output.reshape(*row_shape, output.shape[-1])
        if not return_residual:
            return output
        return output, jnp.moveaxis(log_sum_exp, -1, 0 if config.time_major else -2).reshape(row_shape)


def _check_names(options: Options) -> None:
    for name in options:
        if name in ("bias", "mask"):
            raise TypeError(
                f"`ring_attention` takes no `{name}`, whose size is not proportional to the shard. Use lengths, "
                "segment ids or `alibi_slopes`; or call `dot_product_attention` on sequence-sharded arrays under `jit`."
            )
        if name not in Options.__annotations__:
            raise TypeError(f"Unknown argument `{name}`. The options are {', '.join(RingOptions.__annotations__)}.")


def _mesh_axes(axis_name: Any) -> tuple[Any, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or any(axis not in manual for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"`axis_name` must name distinct axes of an enclosing `jax.shard_map`, here {manual}; got {axis_name!r}. "
            "Outside `shard_map`, call `dot_product_attention`, which follows the sharding of its arguments."
        )
    return axes


def _attend(
    config: Config, operands: Operands, axes: tuple[Any, ...], zigzag: bool, chunk_size: int | None
) -> tuple[Array, Array]:
    queries = operands.query.shape[sequence_axis("query", config, "t")]
    keys = operands.key.shape[sequence_axis("key", config, "s")]
    if zigzag and (queries % 2 or keys % 2):
        raise ValueError(
            f"With `zigzag=True` a shard has two equal halves, but this one has {queries} queries and {keys} keys. "
            "Reorder the whole sequence with `to_zigzag` before sharding it."
        )
    operands, device = meshes.varying_alike((operands, lax.axis_index(axes)))
    if 0 in (operands.query.size, keys):
        return autodiff.attend(config, operands._replace(query_noise=None, key_noise=None))

    ring = Ring(axes, *(Shard.of(length, chunk_size, lax.axis_size(axes), zigzag) for length in (queries, keys)))
    if operands.query_noise is not None and operands.key_noise is not None:
        operands = operands._replace(
            query_noise=ring.queries.own_part(operands.query_noise, device),
            key_noise=ring.keys.own_part(operands.key_noise, device),
        )
    return autodiff.attend(config, operands, ring)
