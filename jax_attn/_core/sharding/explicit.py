"""Explicit mesh axes, whose shardings are known while tracing: the types of a pass's results, and its lowering."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_attn._backends import reference
from jax_attn._core.sharding.partition_plan import MeshLayout, Splits, leaders, splits_in
from jax_attn._mods.options import Function
from jax_attn._problem.config import Config
from jax_attn._problem.meshes import by_propagation, mesh_of, without_varying_axes
from jax_attn._problem.operands import Arrays, Types
from jax_attn._problem.signature import Pass, Signature


def _splits(config: Config, name: str, aval: Any) -> Splits:
    return splits_in(aval.sharding.spec, name, config, aval.ndim)


def _layout_of(config: Config, types: Types, is_ring: bool = False) -> MeshLayout:
    arriving = {name: _splits(config, name, types[name]) for name in leaders(config, types)}
    return MeshLayout.following(config, types, arriving, mesh_of(*types.values()).shape, is_ring)


def forward_types(config: Config, types: Types) -> dict[str, Any]:
    """The types of `Config.results`: split as the query is, whichever way the work is divided."""
    query = types["query"]
    splits, key = _splits(config, "query", query), _splits(config, "key", types["key"])
    del splits["d"]
    # What the query leaves whole follows the key, as when one learned query meets a sharded batch.
    taken = {axis for axes in splits.values() for axis in axes}
    for label, axes in splits.items():
        offered = key.get("k" if label == "n" else label, ())
        if not axes and taken.isdisjoint(offered):
            splits[label] = offered

    def result(name: str) -> Any:
        shape = config.full_shape(name, types)
        spec = jax.P(*(splits.get(label) or None for label in config.labels_of(name, len(shape))))
        sharding = NamedSharding(mesh_of(*types.values()), spec)
        dtype = config.result_dtype(name, query.dtype)
        return query.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    return {name: result(name) for name, *_ in config.results}


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], signature: Signature, run: Pass) -> Sequence[Any]:
    """`run` on each device's shard, in a `shard_map` over the Explicit axes."""
    config = signature.config
    types: dict[str, Any] = dict(zip(signature.inputs, ctx.avals_in, strict=True))
    results: dict[str, Any] = dict(zip(signature.outputs, ctx.avals_out, strict=True))
    mesh, layout = mesh_of(*types.values()), _layout_of(config, types, signature.composite is not None)
    result_shapes = {name: aval.shape for name, aval in results.items()}
    specs = {name: layout.spec(name, aval.shape) for name, aval in types.items()}
    on_each_shard = jax.shard_map(
        lambda arrays: layout.run_shard(run, arrays, result_shapes),
        in_specs=(specs,),
        out_specs={name: layout.spec(name, shape) for name, shape in result_shapes.items()},
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def whole(*arrays: Array) -> list[Array]:
        if 0 in (types["query"].size, types["key"].size):  # XLA fails on a `shard_map` or a scatter of nothing.
            wanted = tuple(aval.sharding.spec for aval in results.values())
            return list(by_propagation(lambda *arrays: tuple(signature.positional(run)(*arrays)), wanted, *arrays))
        found = on_each_shard(jax.reshard(dict(zip(types, arrays, strict=True)), specs))
        return [jax.reshard(found[name], aval.sharding.spec) for name, aval in results.items()]

    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(whole)(without_varying_axes(ctx), *values)


def row_sharding(query: Array, key: Array, time_major: bool) -> NamedSharding | None:
    """The sharding of [*B,N,T], for operands that are made to fit it. JAX makes sharded arrays only in a set mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    types = {"query": jax.typeof(query), "key": jax.typeof(key), "value": jax.typeof(key)}
    return forward_types(Config(time_major=time_major), types)["row_max"].sharding


def attend_in_plain_jax(config: Config, arrays: Arrays) -> Arrays:
    """`xla.attend`, on operands that are first sharded alike, so that JAX's own rules accept its every step."""
    types = jax.tree.map(jax.typeof, arrays)
    mesh = mesh_of(*types.values())
    if not mesh.explicit_axes:
        return reference.attend(config, arrays)
    if config.find(Function):  # JAX has no rule for the sharding of a look-up.
        specs = tuple(aval.sharding.spec for aval in forward_types(config, types).values())
        results = by_propagation(_attend_in_order, specs, arrays, static=(config,))
        return {name: x for (name, *_), x in zip(config.results, results, strict=True)}
    layout = _layout_of(config, types)
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = {name: jax.reshard(x, layout.spec(name, x.shape)) for name, x in arrays.items()}
        if layout.splits["k"] != layout.splits["n"]:  # There are too few key heads to split, so each head gets its own.
            arrays |= {name: _for_each_head(layout, name, arrays[name]) for name in ("key", "value")}
        found, wanted = reference.attend(config, arrays), forward_types(config, types)
        return {name: jax.reshard(x, wanted[name].sharding.spec) for name, x in found.items()}


def _attend_in_order(config: Config, arrays: Arrays) -> tuple[Array, ...]:
    return tuple(reference.attend(config, arrays).values())


def _for_each_head(layout: MeshLayout, name: str, x: Array) -> Array:
    *leading, heads, dim = x.shape
    repeated = jnp.broadcast_to(x[..., None, :], (*leading, heads, layout.sizes["n"] // heads, dim))
    spec = jax.P(*tuple(layout.spec(name, x.shape))[:-2], layout.splits["n"], None)
    return jax.reshard(repeated.reshape(*leading, layout.sizes["n"], dim), spec)
