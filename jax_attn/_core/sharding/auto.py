"""Auto mesh axes, whose shardings are chosen while XLA compiles: it asks here what each device should run.

docs/internals/architecture.md explains the mechanism. This module is imported only when an Auto mesh is met.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._backends.cudnn import jax_primitives
from jax_attn._core.sharding import hosts, jax_internals
from jax_attn._core.sharding.partition_plan import PartitionPlan, Splits, leading_operands
from jax_attn._extension import native
from jax_attn._problem import MeshAxes, Operand, Runner, Signature
from jax_attn._problem.meshes import NO_MESH, input_avals, keeping_float64, output_avals, without_shardings
from jax_attn._problem.operands import KEY, QUERY
from jax_attn._problem.ranking import KEY_FACTOR


def lower(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], signature: Signature, run: Runner
) -> Sequence[ir.Value]:
    """One call that XLA replaces with `run` on each device's shard."""
    signature = replace(signature, config=replace(signature.config, is_lowered_by_xla=True))
    sizes, manual = jax_internals.devices_and_manual_axes(ctx)
    # The program's device ids, as [manual, auto]. XLA partitions one such row, and every row does the same.
    ids = np.arange(math.prod(sizes.values())).reshape(tuple(sizes.values()))
    ids = ids.transpose(np.argsort([axis not in manual for axis in sizes], stable=True))
    ids = ids.reshape(math.prod(sizes[axis] for axis in manual), -1)

    if manual:
        # Within a row XLA numbers the devices anew. One more operand, with an element on each in order, reveals how.
        mesh = jax.sharding.get_abstract_mesh()
        in_order = NamedSharding(mesh, jax.P(mesh.auto_axes))
        order = mlir.lower_fun(lambda: [jax.lax.with_sharding_constraint(jnp.zeros(ids.shape[1], "int32"), in_order)])
        values = [*values, *order(ctx.replace(avals_in=[]))]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.core.ShapedArray(ids.shape[1:], np.int32)])

    # The manual axes keep their names, since a ring's collectives use them.
    strides = {axis: math.prod(list(sizes.values())[at + 1 :]) for at, axis in enumerate(sizes)}
    manual_axes = [_Axis(cast(str, axis), sizes[axis], np.array([strides[axis]])) for axis in sizes if axis in manual]
    partitioner = _Partitioner(signature, run, ids, manual_axes, output_avals(ctx))
    with jax_internals.guarded():
        call = custom_partitioning(partitioner.placeholder)
        call.def_partition(
            partitioner.partition,
            infer_sharding_from_operands=partitioner.result_shardings,  # GSPMD asks this.
            sharding_rule=_propagation_rule(signature, input_avals(ctx), output_avals(ctx)),  # Shardy reads this.
            decode_shardings=False,
        )
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    is_shardy = jax_internals.uses_shardy()  # Under it, JAX drops what GSPMD asks.
    identity = (signature, ids.tolist(), manual_axes, is_shardy, platforms, _cache_key_extras(platforms))
    name = "jax_attn_" + hashlib.sha256(repr(identity).encode()).hexdigest()
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax_internals.lower_custom_partitioning(without_shardings(ctx), call, values, ids.shape[1], name)


def _propagation_rule(
    signature: Signature, inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]
) -> SdyShardingRule:
    """Tells Shardy what to shard alike: examples, heads and queries everywhere; other axes in x and its gradient."""
    config = signature.config
    common = config.sizes_of(QUERY, inputs[signature.inputs.index(QUERY)].shape)
    del common["d"]
    key_heads = config.sizes_of(KEY, inputs[signature.inputs.index(KEY)].shape)["k"]

    def factors(operand: Operand, aval: ShapedArray) -> ArrayMapping:
        labels = ("n" if label == "k" else label for label in config.axis_labels(operand, aval.ndim))
        pairs = list(zip(labels, aval.shape, strict=True))
        names = (x if size == common.get(x) else f"{operand.wrt.name}_{x}" for x, size in pairs)
        if ("c" in operand.axes or operand == KEY_FACTOR) and ("n", key_heads) in pairs:  # They follow the keys' heads.
            names = (name.replace(f"{operand.name}_n", f"{KEY.name}_n") for name in names)
        return ArrayMapping(*names)

    device_order = [ArrayMapping("device_order")] * (len(inputs) - len(signature.inputs))
    of_inputs = (*map(factors, signature.inputs, inputs), *device_order)
    return SdyShardingRule(of_inputs, tuple(map(factors, signature.outputs, outputs)))


class _Axis(NamedTuple):
    """A mesh axis, recovered from how arrays are tiled."""

    name: str
    size: int
    step: np.ndarray  # What one step along it adds to each of a device's coordinates.


def _find_axes(coordinates: np.ndarray) -> list[_Axis]:
    """The finest mesh, major axis first, on which [devices, any] `coordinates` are linear. Empty if there is none.

    The user's own mesh would not do: XLA freely shards over parts of its axes.
    """
    axes: list[_Axis] = []
    while (count := len(coordinates)) > 1:
        step = coordinates[1] - coordinates[0]
        sizes = (size for size in range(2, count + 1) if count % size == 0)
        linear = (size for size in sizes if (np.diff(coordinates.reshape(-1, size, len(step)), axis=1) == step).all())
        if (size := next(linear, None)) is None:
            return []
        axes.insert(0, _Axis(f"jax_attn_{len(axes)}", size, step))
        coordinates = coordinates[::size]
    return axes


def _mesh(axes: Sequence[_Axis]) -> AbstractMesh:
    kinds = (jax.sharding.AxisType.Auto,) * len(axes)
    return AbstractMesh(tuple(axis.size for axis in axes), tuple(axis.name for axis in axes), kinds)


@dataclass(frozen=True, eq=False)
class _Partitioner:
    """XLA calls its methods while it compiles."""

    signature: Signature
    run: Runner
    ids: np.ndarray
    manual_axes: list[_Axis]
    result_types: Sequence[ShapedArray]

    def placeholder(self, *_: Array) -> tuple[Array, ...]:
        """JAX traces it for the results' types. What runs is the function that `partition` returns."""
        return tuple(jnp.full(x.shape, -1 if x.dtype == np.int32 else jnp.nan, x.dtype) for x in self.result_types)

    def result_shardings(
        self, _: object, operands: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
    ) -> Any:
        return self.partition(_, operands, results)[2]

    def partition(
        self, _: object, operands: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[AbstractMesh, Callable[..., Any], Any, Any]:
        """A mesh, one device's function, and its results' and operands' shardings."""
        types = dict(zip(self.signature.inputs, operands, strict=False))
        device_order = operands[len(types) :]
        axes, arriving = self._recover_mesh(types, device_order)
        row = _mesh(axes)
        plan = PartitionPlan.create(self.signature.config, types, arriving, row.shape, bool(self.signature.composite))
        result_shapes = {operand: x.shape for operand, x in zip(self.signature.outputs, results, strict=True)}

        def on_one_shard(*arrays: Array) -> tuple[Array, ...]:
            with (
                jax.sharding.use_abstract_mesh(NO_MESH),
                keeping_float64(operands),
                jax_internals.without_source_lines(),
            ):
                shard = dict(zip(types, arrays, strict=False))
                found = plan.run_shard(self.run, self.signature.pass_, shard, result_shapes)
                return tuple(found[operand] for operand in result_shapes)

        # Shardings speak of one row, in XLA's numbering; collectives of all devices, in the program's.
        program = _mesh(sorted(axes + self.manual_axes, key=lambda axis: -axis.step[-1]))
        result_shardings = tuple(NamedSharding(row, plan.spec(*result)) for result in result_shapes.items())
        shardings = [NamedSharding(row, plan.spec(operand, x.shape)) for operand, x in types.items()]
        return program, on_one_shard, result_shardings, (*shardings, *(x.sharding for x in device_order))

    def _recover_mesh(
        self, types: Mapping[Operand, jax.ShapeDtypeStruct], device_order: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[list[_Axis], dict[Operand, Splits]]:
        """Finds a mesh that explains as many of the leading operands' tilings as possible, and how it splits each."""
        config, devices = self.signature.config, self.ids.shape[1]

        def tiles(x: jax.ShapeDtypeStruct) -> np.ndarray:
            return jax_internals.tile_coordinates(x.sharding, x.ndim, devices)

        own_ids = self.ids[0, tiles(*device_order)] if device_order else self.ids.T
        tilings = {operand: tiles(types[operand]) for operand in leading_operands(config, types)}
        for operand in reversed(tilings):
            if _find_axes(np.hstack([*tilings.values(), own_ids])):
                break
            tilings[operand] = np.zeros_like(tilings[operand])
        axes = _find_axes(np.hstack([*tilings.values(), own_ids]))

        def splitting(column: int) -> MeshAxes:
            return tuple(axis.name for axis in sorted(axes, key=lambda axis: -axis.step[column]) if axis.step[column])

        columns = itertools.count()
        labels = {operand: config.axis_labels(operand, types[operand].ndim) for operand in tilings}
        return axes, {operand: {label: splitting(next(columns)) for label in labels[operand]} for operand in tilings}


def _cache_key_extras(platforms: tuple[str, ...]) -> list[object]:
    """All else that decides what a device runs. JAX keys its compilation cache before that code is generated.

    A cache hit skips verification too, so the verdicts are included. One process's verdicts stand for all.
    """
    facts: list[object] = [hosts.source_digest()]
    if "cpu" in platforms:
        facts.append(_extension_digest())
    if "cuda" in platforms:
        facts += [not nvrtc.unavailable() and nvrtc.version(), jax_primitives.version()]
        facts.append(hosts.agreed("the verdicts", verdicts.fingerprint()))
    return facts


@functools.cache
def _extension_digest() -> str:
    return hashlib.sha256(Path(str(native.__file__)).read_bytes()).hexdigest()
