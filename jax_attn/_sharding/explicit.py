"""Explicit mesh axes, whose shardings are known while tracing: the types of a pass's results, and its lowering."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_attn._backends import xla
from jax_attn._problem.problem import Config, Forward, Operands, accumulation_dtype
from jax_attn._problem.signature import Signature, labels_of
from jax_attn._sharding.layout import Layout, Pass, splits_in
from jax_attn._sharding.meshes import by_propagation, mesh_of


def layout_of(config: Config, types: Mapping[str, Any]) -> Layout:
    """The layout that the types of the query and the key call for."""
    query, key = (splits_in(types[name].sharding.spec, name, config, types[name].ndim) for name in ("query", "key"))
    return Layout.following(config, types, query, key, mesh_of(*types.values()).shape)


def forward_types(config: Config, types: Mapping[str, Any]) -> list[Any]:
    """The types of the fields of `Forward`."""
    query, layout = types["query"], layout_of(config, types)
    mesh, sizes = mesh_of(*types.values()), layout.sizes | {"v": types["value"].shape[-1]}

    def result(name: str, ndim: int, dtype: Any) -> Any:
        shape = tuple(sizes[label] for label in labels_of(name, config, ndim))
        sharding = NamedSharding(mesh, layout.spec(name, shape))
        return query.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    statistic = result("row_max", query.ndim - 1, accumulation_dtype(query.dtype))
    return [result("output", query.ndim, query.dtype), statistic, statistic]


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], signature: Signature, run: Pass) -> Sequence[Any]:
    """`run` on each device's share, in a `shard_map` over the Explicit axes."""
    types: dict[str, Any] = dict(zip(signature.inputs, ctx.avals_in, strict=True))
    results: dict[str, Any] = dict(zip(signature.outputs, ctx.avals_out, strict=True))
    mesh, layout = mesh_of(*types.values()), layout_of(signature.config, types)
    result_shapes = {name: aval.shape for name, aval in results.items()}
    specs = {name: layout.spec(name, aval.shape) for name, aval in types.items()}
    shares = jax.shard_map(
        lambda arrays: layout.run_share(run, arrays, result_shapes),
        in_specs=(specs,),
        out_specs={name: layout.spec(name, shape) for name, shape in result_shapes.items()},
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def whole(*arrays: Array) -> list[Array]:
        named = dict(zip(types, arrays, strict=True))
        if 0 in (types["query"].size, types["key"].size):  # XLA fails on a `shard_map` or a scatter of nothing.
            wanted = tuple(aval.sharding.spec for aval in results.values())
            return list(by_propagation(lambda named: tuple(run(named).values()), wanted, named))
        found = shares(jax.reshard(named, specs))
        return [jax.reshard(found[name], aval.sharding.spec) for name, aval in results.items()]

    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(whole)(ctx, *values)


def row_sharding(query: Array, key: Array, time_major: bool) -> NamedSharding | None:
    """The sharding of [*B,N,T], for operands that are made to fit it. JAX makes sharded arrays only in a set mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    types = {"query": jax.typeof(query), "key": jax.typeof(key), "value": jax.typeof(key)}
    return forward_types(Config(time_major=time_major), types)[1].sharding


def attend_in_plain_jax(config: Config, operands: Operands) -> Forward:
    """`xla.attend`, with results of the kernels' types. JAX's rules would refuse some of its reshapes."""
    types = {name: jax.typeof(x) for name, x in operands._asdict().items() if x is not None}
    specs = Forward(*(aval.sharding.spec for aval in forward_types(config, types)))
    return by_propagation(xla.attend, specs, operands, static=(config,))
