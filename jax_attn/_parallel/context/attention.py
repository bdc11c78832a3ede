"""Prepares the whole call, so that positions, functions and dropout are as on one device, and then splits it."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from jax_attn._api import arguments, checks
from jax_attn._api.attention import dot_product_attention
from jax_attn._api.running import AttentionResult, OutputSpec, as_one_program
from jax_attn._core.sharding import explicit
from jax_attn._parallel.context import rings, ulysses
from jax_attn._parallel.ring.attention import require_ring
from jax_attn._problem import Arrays, Config, MeshAxes, Operand, meshes
from jax_attn._problem.masks import DENSE_MASK
from jax_attn._problem.operands import OUTPUT, QUERY
from jax_attn._problem.scores import BIAS

Method = Literal["ring", "zigzag", "ulysses"]


class Context(NamedTuple):
    method: Method
    axes: MeshAxes


def context_of(method: Method | None, axis: Hashable) -> Context | None:
    """Checks a layer's `context_parallel` and `context_axis`."""
    checks.one_of("context_parallel", method, (None, *get_args(Method)))
    if (method is None) != (axis is None):
        raise ValueError("`context_parallel` and `context_axis`, the mesh axis to split over, go together. Pass both.")
    return method and Context(method, tuple(axis) if isinstance(axis, tuple | list) else (axis,))


def split_attention(context: Context, given: Mapping[str, Any]) -> AttentionResult:
    """`dot_product_attention(**given)`, with results whose tokens are split over the context's axes."""
    config, arrays, output_spec = arguments.prepare(given)
    mesh = meshes.mesh_of(*map(jax.typeof, arrays.values()))
    _require_axes(context.axes, mesh)
    sizes, devices = config.sizes(arrays), math.prod(mesh.shape[axis] for axis in context.axes)
    if 0 in sizes.values():
        return dot_product_attention(**given)

    what = f"`context_parallel={context.method!r}` over {devices} devices"
    if context.method == "ulysses":
        ulysses.require_fit(what, sizes["n"], devices)
    else:
        require_ring(config, arrays)
        for operand in {BIAS, DENSE_MASK} & arrays.keys():
            raise ValueError(
                f"{what} takes no `{operand.name}`. Use lengths, segment ids or a function, or else 'ulysses'."
            )
    pieces = devices * (2 if context.method == "zigzag" else 1)
    if sizes["t"] % pieces or sizes["s"] % pieces:
        raise ValueError(
            f"{what} needs a multiple of {pieces} tokens, got {sizes['t']} queries and {sizes['s']} keys. "
            "Pad the sequence, and pass its true lengths."
        )
    if devices == 1:
        return dot_product_attention(**given)
    return _run_split(context, mesh, config, output_spec, arrays)


def _require_axes(axes: MeshAxes, mesh: AbstractMesh) -> None:
    if set(axes) & set(mesh.manual_axes):
        raise ValueError(
            f"`context_axis` {axes} is already split by a `shard_map`. There, leave `context_parallel` out, and pass "
            "`attention_fn=functools.partial(jax_attn.ring_attention, axis_name=...)`."
        )
    if not axes or len(set(axes) & set(mesh.axis_names)) < len(axes):
        raise ValueError(
            f"`context_axis` must name distinct axes of the mesh, which has {mesh.axis_names}; got {axes}. "
            "Call the layer inside `jax.set_mesh`."
        )


@as_one_program(static_arguments=4)
@jax.named_scope("jax_attn_context")
def _run_split(
    context: Context, mesh: AbstractMesh, config: Config, output_spec: OutputSpec, arrays: Arrays
) -> AttentionResult:
    with jax.sharding.use_abstract_mesh(mesh):
        types = explicit.forward_avals(config, jax.tree.map(jax.typeof, arrays))
        split = tuple(axis for axis in context.axes if axis in mesh.explicit_axes)
        specs = tuple(_with_tokens_over(split, config, operand, aval.sharding.spec) for operand, aval in types.items())
        output = types[OUTPUT]
        head_axis = config.layout.head_axis
        head_shards = output.shape[head_axis] // output.sharding.shard_shape(output.shape)[head_axis]
        static = {"context": context, "head_shards": head_shards, "config": config}
        found = meshes.by_propagation(_on_each_shard, specs, arrays, **static)
        return output_spec.format(dict(zip(types, found, strict=True)), arrays[QUERY].dtype)


def _token_axis(config: Config, operand: Operand, shape: tuple[int, ...]) -> int | None:
    """The axis along which an array has one entry for each query, or for each key. A bias and a mask have none."""
    letters = set("ts") & set(operand.axes)
    axis = config.axis_of(operand, letters.pop()) % len(shape) if len(letters) == 1 else None
    return axis if axis is not None and shape[axis] > 1 else None


def _with_tokens_over(axes: MeshAxes, config: Config, operand: Operand, spec: jax.P) -> jax.P:
    def without_them(entry: Hashable) -> MeshAxes:
        return tuple(axis for axis in (entry if isinstance(entry, tuple) else (entry,)) if axis not in (None, *axes))

    entries = list(map(without_them, spec))
    entries[config.axis_of(operand, "t")] = axes
    return jax.P(*(entry or None for entry in entries))


# Never inlined: outside `jit`, `checkpoint` would run a bare `shard_map` one operation at a time, each its own program.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _on_each_shard(arrays: Arrays, context: Context, head_shards: int, config: Config) -> tuple[Array, ...]:
    """Runs the method in a `shard_map` over the context's axes. XLA partitions the batch and the heads as before."""

    def spec(operand: Operand, shape: tuple[int, ...]) -> jax.P:
        axis = _token_axis(config, operand, shape)
        return jax.P() if axis is None else jax.P(*[None] * axis, context.axes)

    results = {operand: spec(operand, config.full_shape(operand, arrays)) for operand in config.results}
    axes = {operand: _token_axis(config, operand, x.shape) for operand, x in arrays.items()}
    if context.method == "ulysses":
        method = functools.partial(ulysses.forward, head_shards)
    else:
        method = functools.partial(rings.forward, context.method == "zigzag")
    # Axes of size 1 become manual too. With no other axis left, Ulysses has a true all-to-all.
    mesh = jax.sharding.get_abstract_mesh()
    idle = (axis for axis in mesh.auto_axes if mesh.shape[axis] == 1)

    # Each device gets its number as data, since beside Auto axes `DeviceGroup.index` costs a collective.
    @jax.shard_map(
        in_specs=(jax.P(context.axes), {operand: spec(operand, x.shape) for operand, x in arrays.items()}),
        out_specs=results,
        axis_names={*context.axes, *idle},
    )
    def on_one_shard(device: Array, arrays: Arrays) -> Arrays:
        device, arrays = meshes.varying_alike((device[0], arrays))
        return method(context.axes, device, config, axes, arrays)

    found = on_one_shard(jnp.arange(math.prod(mesh.shape[axis] for axis in context.axes), dtype=jnp.int32), arrays)
    return tuple(found[operand] for operand in results)
