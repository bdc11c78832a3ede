"""`ring_attention`, the public function."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks
from jax_attn._api.attention import with_defaults
from jax_attn._api.keywords import Alignment, CommonOptions
from jax_attn._api.result_types import attention_function
from jax_attn._api.running import AttentionResult, OutputSpec, as_one_program
from jax_attn._core import primitive
from jax_attn._parallel.ring.passes import Ring
from jax_attn._parallel.ring.schedule import Shard
from jax_attn._problem import Arrays, Config, MeshAxes, Operand, meshes
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.dropout import KEY_NOISE, QUERY_NOISE, Dropout
from jax_attn._problem.operands import OUTPUT, QUERY, ROW_SUM
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.softmax import BatchInvariant

# The mesh axes along which a layer has just applied RoPE with positions from 0 on every shard. JAX's caches key on it.
_rotated_locally = jax.make_user_context(())


class RingOptions(CommonOptions, total=False):
    is_causal: bool
    time_major: bool
    heads_first: bool
    causal_alignment: Alignment


@attention_function
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    bias: None = None,
    mask: None = None,
    zigzag: bool = False,
    chunk_size: int | None = None,
    # Flax's linen layers pass only the keywords that a signature names.
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    deterministic: bool = False,
    return_residual: bool = False,
    return_max_logit: bool = False,
    **options: Unpack[RingOptions],
) -> AttentionResult:
    """Attention over a sequence that is sharded across devices. Call it inside `jax.shard_map`.

    Each device keeps its queries, while keys and values pass around a ring of devices. So a device needs memory only
    in proportion to its shard. Fully masked blocks are skipped, and partial results are summed in float32. All
    derivatives work. Arguments that are not listed below are those of
    [`dot_product_attention`][jax_attn.dot_product_attention], and `query`, `key` and `value` are this device's shards.

    Args:
        axis_name: The mesh axis that shards the sequence, or a tuple of axes in the order of the `PartitionSpec`.
        bias: Must be None, because a dense array would not shrink with the shard. Use `score_mod`.
        mask: Must be None too. Use the mask options, or `mask_mod`.
        zigzag: Set it if you reordered the sequence with `to_zigzag` before sharding it. The results are then in
            zigzag order too.
        chunk_size: Roughly how many tokens are sent, and processed, at a time. Smaller chunks use less memory, and
            larger ones are faster. The default is a sixteenth of the shard, but at least 256 on a CPU and 8,192
            elsewhere.
        deterministic: If True, dropout is off. Flax's layers pass this argument.
        **options: Shard segment ids and positions like the tokens. Lengths, offsets, windows, `score_mod` and
            `mask_mod` refer to the whole sequence in its natural order, and must be the same on every device. A
            sequence whose lengths, offset or window differ between devices gives NaN. `implementation="cudnn"`
            supports neither masks nor gradients here.

    Returns:
        This device's shard of the output and, if asked for, of the log-sum-exp. The largest scores from
            `return_max_logit` cover the whole sequence.
    """
    _check_names([*options, *(name for name, x in {"bias": bias, "mask": mask}.items() if x is not None)])
    axes = mesh_axes(axis_name)
    if any(lax.axis_size(axis) > 1 for axis in axes if axis in _rotated_locally.value):
        raise ValueError(
            "The layer's rotary positions start at 0 on every device, since it cannot see that its `attention_fn` "
            "calls a ring. Pass it `input_positions`, or make that a `functools.partial` of `ring_attention` itself."
        )
    zigzag = checks.flag("zigzag", zigzag)
    if chunk_size is not None and (chunk_size := checks.integer("chunk_size", chunk_size)) < 1:
        raise ValueError(f"`chunk_size` must be at least 1, got {chunk_size}. None is the default.")
    given = with_defaults(query, key, value, **options)
    given |= {"return_residual": return_residual, "return_max_logit": return_max_logit}
    if not checks.flag("deterministic", deterministic):
        given |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng, "broadcast_dropout": broadcast_dropout}

    def shard_positions(length: int) -> Array:
        shard = Shard(length, length, lax.axis_size(axes), zigzag)
        return shard.position(DeviceGroup.along(axes).index(), jnp.arange(length, dtype=jnp.int32))

    config, arrays, output_spec = arguments.prepare(given, axes, shard_positions)
    require_ring(config, arrays)
    return _run_ring(ring_for(config, arrays, axes, zigzag, chunk_size), config, output_spec, arrays)


def after_local_rotation() -> AbstractContextManager[object]:
    """Marks that RoPE was applied with each shard's local positions, so that a ring inside the block raises."""
    return _rotated_locally(tuple(jax.sharding.get_abstract_mesh().manual_axes))


def require_ring(config: Config, arrays: Arrays) -> None:
    if config.find(BatchInvariant):
        raise NotImplementedError(
            "A ring sums a row's keys in an order that depends on the shards, so it cannot be `batch_invariant`. Call "
            "`dot_product_attention` on sequence-sharded arrays, or give the layer `context_parallel='ulysses'`."
        )
    if any(jax.export.is_symbolic_dim(size) for x in arrays.values() for size in x.shape):
        raise ValueError(
            "`ring_attention` needs concrete sizes: JAX cannot run a program with a dynamic slice of symbolic size "
            "inside `shard_map`. Export one program for each shape, or call `dot_product_attention`."
        )


def ring_for(config: Config, arrays: Arrays, axes: MeshAxes, zigzag: bool, chunk_size: int | None) -> Ring:
    queries, keys = (config.sizes(arrays)[letter] for letter in "ts")
    if zigzag and (queries % 2 or keys % 2):
        raise ValueError(
            f"With `zigzag=True` a shard has two equal halves, but this one has {queries} queries and {keys} keys. "
            "Reorder the whole sequence with `to_zigzag` before sharding it."
        )
    shards = (Shard.create(length, chunk_size, lax.axis_size(axes), zigzag) for length in (queries, keys))
    on_cuda = (config.arch is not None or jax.default_backend() == "gpu") and config.implementation != "xla"
    return Ring(DeviceGroup.along(axes), next(shards), next(shards), on_cuda)


def _check_names(names: list[str]) -> None:
    for name in names:
        if name == "dtype":
            raise TypeError("`ring_attention` takes no `dtype`. In NNX, use it in jax_attn's layers, not in Flax's.")
        if name in ("bias", "mask"):
            raise TypeError(
                f"`ring_attention` takes no `{name}`, whose size is not proportional to the shard. Use lengths, "
                "segment ids, `mask_mod` or `score_mod`; or call `dot_product_attention` on sequence-sharded arrays."
            )
        if name not in RingOptions.__annotations__:
            raise TypeError(f"Unknown argument `{name}`. Its `**options` are {', '.join(RingOptions.__annotations__)}.")


def mesh_axes(axis_name: object) -> MeshAxes:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or any(axis not in manual for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"`axis_name` must name distinct axes of an enclosing `jax.shard_map`, here {manual}; got {axis_name!r}. "
            "Outside `shard_map`, call `dot_product_attention`, which follows the sharding of its arguments."
        )
    return axes


@as_one_program(static_arguments=3)
@jax.named_scope("jax_attn_ring")
def _run_ring(ring: Ring, config: Config, output_spec: OutputSpec, arrays: Arrays) -> AttentionResult:
    may_differ = [operand for operand, x in arrays.items() if _may_differ_between_devices(ring, config, operand, x)]
    arrays, device = meshes.varying_alike((arrays, ring.group.index()))
    if 0 in config.sizes(arrays).values():
        config = config.without(Dropout)
        results = primitive.run(config, FORWARD, config.select(arrays))
    else:
        if config.find(Dropout):  # Its words were drawn for the whole sequence.
            arrays[QUERY_NOISE] = ring.queries.local_part(arrays[QUERY_NOISE], device)
            arrays[KEY_NOISE] = ring.keys.local_part(arrays[KEY_NOISE], device)
        results = primitive.wrapping(ring)(config, FORWARD, arrays)

    for operand in may_differ:
        results = _poison_where_devices_disagree(ring, config, arrays[operand], results)
    return output_spec.format(results, arrays[QUERY].dtype, ring.group.axes)


def _may_differ_between_devices(ring: Ring, config: Config, operand: Operand, x: Array) -> bool:
    """Whether it is a length, an offset or a window's side, and its type says that it varies along the ring."""
    is_integer_per_example = config.axes_of(operand) == "b" and jnp.issubdtype(x.dtype, jnp.integer)
    return is_integer_per_example and not jax.typeof(x).manual_axis_type.varying.isdisjoint(ring.group.axes)


def _poison_where_devices_disagree(ring: Ring, config: Config, per_example: Array, results: Arrays) -> Arrays:
    """Multiplies those examples' results by NaN, which unlike a `where` makes their gradients NaN too."""
    agree = meshes.replicated(lax.pmin(per_example, ring.group.axes) == lax.pmax(per_example, ring.group.axes))
    per_row = jnp.where(agree, 1, jnp.nan)[..., None, None]
    factors = {OUTPUT: config.layout.broadcast_rows(per_row), ROW_SUM: per_row}
    return results | {each: results[each] * factor.astype(results[each].dtype) for each, factor in factors.items()}
