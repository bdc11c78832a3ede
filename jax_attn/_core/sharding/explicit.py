"""Explicit mesh axes, whose shardings are known while tracing: the types of a pass's results, and its lowering."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_attn._backends import reference
from jax_attn._core.sharding.partition_plan import PartitionPlan, Splits, leading_operands, splits_in
from jax_attn._mods.options import Mod
from jax_attn._problem import Arrays, Avals, Config, Layout, Operand, Runner, Signature
from jax_attn._problem.meshes import by_propagation, input_avals, mesh_of, output_avals, without_varying_axes
from jax_attn._problem.operands import KEY, QUERY, ROW_MAX, VALUE


def _splits(config: Config, operand: Operand, aval: ShapedArray) -> Splits:
    return splits_in(aval.sharding.spec, operand, config, aval.ndim)


def _plan_for(config: Config, avals: Avals, is_ring: bool = False) -> PartitionPlan:
    arriving = {operand: _splits(config, operand, avals[operand]) for operand in leading_operands(config, avals)}
    return PartitionPlan.create(config, avals, arriving, mesh_of(*avals.values()).shape, is_ring)


def forward_avals(config: Config, avals: Avals, results: Sequence[Operand] = ()) -> dict[Operand, ShapedArray]:
    """The types of `results`, by default the config's: split as the query is, whichever way the work is divided."""
    query = avals[QUERY]
    splits, key = _splits(config, QUERY, query), _splits(config, KEY, avals[KEY])
    del splits["d"]
    # What the query leaves whole follows the key, as when one learned query meets a sharded batch.
    taken = {axis for axes in splits.values() for axis in axes}
    for label, axes in splits.items():
        offered = key.get("k" if label == "n" else label, ())
        if not axes and taken.isdisjoint(offered):
            splits[label] = offered
    mesh = mesh_of(*avals.values())
    if config.sizes(avals)["k"] % math.prod(mesh.shape[axis] for axis in splits["n"]) == 0:
        splits["k"] = splits["n"]

    def result(operand: Operand) -> ShapedArray:
        shape = config.full_shape(operand, avals)
        spec = jax.P(*(splits.get(label) or None for label in config.axis_labels(operand, len(shape))))
        sharding = NamedSharding(mesh, spec)
        dtype = config.result_dtype(operand, query.dtype)
        return query.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    return {operand: result(operand) for operand in results or config.results}


def lower(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], signature: Signature, run: Runner
) -> Sequence[ir.Value]:
    """`run` on each device's shard, in a `shard_map` over the Explicit axes."""
    config = signature.config
    avals = dict(zip(signature.inputs, input_avals(ctx), strict=True))
    results = dict(zip(signature.outputs, output_avals(ctx), strict=True))
    mesh, plan = mesh_of(*avals.values()), _plan_for(config, avals, signature.composite is not None)
    result_shapes = {operand: aval.shape for operand, aval in results.items()}
    specs = {operand: plan.spec(operand, aval.shape) for operand, aval in avals.items()}
    on_each_shard = jax.shard_map(
        lambda arrays: plan.run_shard(run, signature.pass_, arrays, result_shapes),
        in_specs=(specs,),
        out_specs={operand: plan.spec(operand, shape) for operand, shape in result_shapes.items()},
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def whole(*arrays: Array) -> list[Array]:
        if 0 in (avals[QUERY].size, avals[KEY].size):  # XLA fails on a `shard_map` or a scatter of nothing.
            wanted = tuple(aval.sharding.spec for aval in results.values())
            return list(by_propagation(lambda *arrays: tuple(signature.flat(run)(*arrays)), wanted, *arrays))
        found = on_each_shard(jax.reshard(dict(zip(avals, arrays, strict=True)), specs))
        return [jax.reshard(found[operand], aval.sharding.spec) for operand, aval in results.items()]

    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(whole)(without_varying_axes(ctx), *values)


def row_sharding(query: Array, key: Array, layout: Layout) -> NamedSharding | None:
    """The sharding of [*B,N,T], for operands that are made to fit it. JAX makes sharded arrays only in a set mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    avals = {QUERY: jax.typeof(query), KEY: jax.typeof(key), VALUE: jax.typeof(key)}
    return forward_avals(Config(layout=layout), avals)[ROW_MAX].sharding


def reference_forward(config: Config, arrays: Arrays) -> Arrays:
    """`reference.forward`, on operands that are first sharded alike, so that JAX's own rules accept its every step.

    Leaving that to XLA's propagation would be shorter, but fails under `checkify` and in a partial `shard_map`.
    """
    avals = jax.tree.map(jax.typeof, arrays)
    mesh = mesh_of(*avals.values())
    if not mesh.explicit_axes:
        return reference.forward(config, arrays)
    if config.find(Mod):  # JAX has no rule for the sharding of a look-up.
        specs = tuple(aval.sharding.spec for aval in forward_avals(config, avals).values())
        results = by_propagation(_flat_reference_forward, specs, arrays, config=config)
        return dict(zip(config.results, results, strict=True))
    plan = _plan_for(config, avals)
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = {operand: jax.reshard(x, plan.spec(operand, x.shape)) for operand, x in arrays.items()}
        if plan.splits["k"] != plan.splits["n"]:  # There are too few key heads to split, so each head gets its own.
            arrays |= {operand: _for_each_head(plan, operand, arrays[operand]) for operand in (KEY, VALUE)}
        found, wanted = reference.forward(config, arrays), forward_avals(config, avals)
        return {operand: jax.reshard(x, wanted[operand].sharding.spec) for operand, x in found.items()}


def _flat_reference_forward(arrays: Arrays, config: Config) -> tuple[Array, ...]:
    return tuple(reference.forward(config, arrays).values())


def _for_each_head(plan: PartitionPlan, operand: Operand, x: Array) -> Array:
    """Repeats each key head for the query heads that read it, and shards the result as those are."""
    at, heads, spec = plan.config.layout.head_axis, plan.sizes["n"], list(plan.spec(operand, x.shape))
    before, key_heads, after = x.shape[:at], x.shape[at], x.shape[at + 1 :]
    repeated = jnp.broadcast_to(jnp.expand_dims(x, at), (*before, key_heads, heads // key_heads, *after))
    spec[at] = plan.splits["n"]
    return jax.reshard(repeated.reshape(*before, heads, *after), jax.P(*spec))
