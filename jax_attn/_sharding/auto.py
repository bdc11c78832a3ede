"""Auto mesh axes, whose shardings are chosen while XLA compiles: it asks here what each device should run."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_attn._backends.cuda import nvrtc
from jax_attn._extension import native
from jax_attn._problem.signature import Signature, labels_of
from jax_attn._sharding import jax_internals
from jax_attn._sharding.layout import Layout, Pass, Splits
from jax_attn._sharding.meshes import NO_MESH


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], signature: Signature, run: Pass) -> Sequence[Any]:
    """One call that XLA replaces with `run` on each device's share."""
    sizes, manual = jax_internals.devices_and_manual_axes(ctx)
    # The program's device ids, as [manual, auto]. XLA partitions one such row, and every row does the same.
    ids = np.arange(math.prod(sizes.values())).reshape(tuple(sizes.values()))
    ids = ids.transpose(np.argsort([axis not in manual for axis in sizes], stable=True))
    ids = ids.reshape(math.prod(sizes[axis] for axis in manual), -1)

    def whole(*arrays: Array) -> tuple[Array, ...]:
        results = run(dict(zip(signature.inputs, arrays, strict=False)))
        return tuple(results[name] for name in signature.outputs)

    if manual:
        # Within a row XLA numbers the devices anew. An array with one element on each, in order, reveals how.
        mesh = jax.sharding.get_abstract_mesh()
        in_order = NamedSharding(mesh, jax.P(mesh.auto_axes))
        compass = mlir.lower_fun(lambda: [jax.lax.with_sharding_constraint(jnp.zeros(ids.shape[1], "int32"), in_order)])
        values = [*values, *compass(ctx.replace(avals_in=[]))]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.core.ShapedArray(ids.shape[1:], np.int32)])

    call = custom_partitioning(whole)
    call.def_partition(
        functools.partial(_partition, signature, run, ids),
        sharding_rule=_propagation_rule(signature, ctx.avals_in, ctx.avals_out),
        decode_shardings=False,
    )
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    compiler = "cuda" in platforms and not nvrtc.unavailable() and nvrtc.version()  # It depends on the host's driver.
    identity = (signature, ids.tolist(), platforms, compiler, _source_digest())
    name = "jax_attn_" + hashlib.sha256(repr(identity).encode()).hexdigest()
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax_internals.lower_custom_partitioning(without_shardings(ctx), call, values, ids.shape[1], name)


def without_shardings(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    def plain(types: Sequence[Any]) -> list[Any]:
        return [
            jax.core.ShapedArray(aval.shape, aval.dtype, sharding=NamedSharding(NO_MESH, jax.P())) for aval in types
        ]

    return ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))


def _propagation_rule(signature: Signature, inputs: Sequence[Any], outputs: Sequence[Any]) -> SdyShardingRule:
    """What to shard alike: examples, heads and queries everywhere; any other axis in an array and its gradient."""
    config, query = signature.config, inputs[signature.inputs.index("query")]
    shared = dict(zip(labels_of("query", config, query.ndim), query.shape, strict=True))
    del shared["d"]

    def factors(name: str, aval: Any) -> ArrayMapping:
        labels = ("n" if label == "k" else label for label in labels_of(name, config, aval.ndim))
        pairs = zip(labels, aval.shape, strict=True)
        return ArrayMapping(*(x if size == shared.get(x) else f"{name.removeprefix('d_')}_{x}" for x, size in pairs))

    compass = [ArrayMapping("compass")] * (len(inputs) - len(signature.inputs))
    return SdyShardingRule(
        (*map(factors, signature.inputs, inputs), *compass), tuple(map(factors, signature.outputs, outputs))
    )


class _Axis(NamedTuple):
    """A mesh axis, recovered from how arrays are tiled."""

    name: str
    size: int
    step: np.ndarray  # What one step along it adds to each of a device's coordinates.


def _find_axes(coordinates: np.ndarray, prefix: str) -> list[_Axis]:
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
        axes.insert(0, _Axis(f"{prefix}{len(axes)}", size, step))
        coordinates = coordinates[::size]
    return axes


def _mesh(axes: Sequence[_Axis]) -> AbstractMesh:
    kinds = (jax.sharding.AxisType.Auto,) * len(axes)
    return AbstractMesh(tuple(axis.size for axis in axes), tuple(axis.name for axis in axes), kinds)


def _partition(
    signature: Signature, run: Pass, ids: np.ndarray, _: Any, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[AbstractMesh, Callable[..., Any], Any, Any]:
    """What `custom_partitioning` asks for: a mesh, one device's function, and its results' and operands' shardings."""
    config, devices = signature.config, ids.shape[1]
    types = dict(zip(signature.inputs, operands, strict=False))
    compass, ndim = operands[len(types) :], types["query"].ndim

    def tiles(x: Any) -> np.ndarray:
        return jax_internals.tile_coordinates(x.sharding, x.ndim, devices)

    own_ids = ids[0, tiles(*compass)] if compass else ids.T
    axes = _find_axes(np.hstack([tiles(types["query"]), tiles(types["key"]), own_ids]), "auto")
    axes = axes or _find_axes(np.hstack([np.zeros((devices, 2 * ndim), int), own_ids]), "auto")

    def splits(name: str, first: int) -> Splits:
        return {
            label: tuple(axis.name for axis in sorted(axes, key=lambda axis: -axis.step[dim]) if axis.step[dim])
            for dim, label in enumerate(labels_of(name, config, ndim), first)
        }

    row = _mesh(axes)
    layout = Layout.following(config, types, splits("query", 0), splits("key", ndim), row.shape)
    result_shapes = {name: x.shape for name, x in zip(signature.outputs, results, strict=True)}

    def share(*arrays: Array) -> tuple[Array, ...]:
        with jax.sharding.use_abstract_mesh(NO_MESH):
            return tuple(layout.run_share(run, dict(zip(types, arrays, strict=False)), result_shapes).values())

    # Shardings speak of one row, in XLA's numbering; collectives of all devices, in the program's.
    program = _mesh(sorted(axes + _find_axes(ids[:, :1], "manual"), key=lambda axis: -axis.step[-1]))
    result_shardings = tuple(NamedSharding(row, layout.spec(name, shape)) for name, shape in result_shapes.items())
    shardings = [NamedSharding(row, layout.spec(name, x.shape)) for name, x in types.items()]
    return program, share, result_shardings, (*shardings, *(x.sharding for x in compass))


@functools.cache
def _source_digest() -> str:
    """Of all that decides what a device runs. JAX's compilation cache sees the program before that is filled in."""
    kernels = sorted(
        (path for path in resources.files("jax_attn._backends.cuda.kernels").iterdir() if path.is_file()), key=str
    )
    paths = [*sorted(Path(__file__).parents[1].rglob("*.py")), *kernels, Path(str(native.__file__))]
    return hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)).hexdigest()
