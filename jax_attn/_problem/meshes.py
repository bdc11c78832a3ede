"""Small tools for shardings that are part of an array's type: Explicit mesh axes, and varying inside `shard_map`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_attn._problem.device_group import DeviceGroup, MeshAxes
from jax_attn._problem.operands import Shaped

Tree = TypeVar("Tree")

NO_MESH = AbstractMesh((), ())


def mesh_of(*avals: ShapedArray) -> AbstractMesh:
    """The mesh that a call runs on. An array from the host has none, and neither need the caller have set one."""
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), NO_MESH)


def input_avals(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_in)


def output_avals(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_out)


def without_shardings(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    def plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype, sharding=NamedSharding(NO_MESH, jax.P())) for aval in avals]

    return ctx.replace(avals_in=plain(input_avals(ctx)), avals_out=plain(output_avals(ctx)))


def without_varying_axes(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Drops varying axes for a nested `shard_map` with `check_vma=False`, where they would break loop carries."""
    avals = input_avals(ctx)
    return ctx.replace(avals_in=[ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in avals])


def keeping_float64(avals: Sequence[Shaped]) -> AbstractContextManager[object]:
    """On Auto axes a shard is traced while XLA compiles, which may be after the caller's `enable_x64` has ended."""
    return jax.enable_x64(any(x.dtype == jnp.float64 for x in avals))


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of small arrays of one rank, however each is sharded. The result follows the most finely split."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    if len({sharding.spec for sharding in shardings if any(sharding.spec)}) <= 1:
        return function(*arrays)
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    finest = min(shardings, key=lambda sharding: math.prod(sharding.shard_shape(shape)))
    return by_propagation(function, finest.spec, *arrays)


def by_propagation(function: Callable[..., Tree], specs: Hashable, /, *arguments: object, **static: Hashable) -> Tree:
    """Runs `function(*arguments, **static)` with XLA's sharding propagation on the Explicit axes, for operations that
    JAX has no sharding rule for. The results are sharded by `specs`."""
    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves(arguments)))
    if not mesh.explicit_axes:
        return function(*arguments, **static)
    return _with_auto_axes(function, tuple(static.items()), mesh, specs, arguments)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _with_auto_axes(function: Callable, static: tuple, mesh: AbstractMesh, specs: Hashable, arguments: tuple) -> object:
    with jax.sharding.use_abstract_mesh(mesh):
        run = functools.partial(function, **dict(static))
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(*arguments)


def replicated(x: Array) -> Array:
    """Replicates `x` over the Explicit axes."""
    return by_propagation(jnp.asarray, jax.P(), x) if any(jax.typeof(x).sharding.spec) else x


def whole_along(x: Array, axis: int) -> Array:
    """Gathers one axis of `x` over the Explicit axes, since JAX cannot slice one that is sharded."""
    spec = list(jax.typeof(x).sharding.spec)
    if not spec[axis]:
        return x
    spec[axis] = None
    return by_propagation(jnp.asarray, jax.P(*spec), x)


def varying_alike(tree: Tree) -> Tree:
    """Inside `shard_map`, marks each array as varying wherever one does. The transpose sums a shared one's gradient."""
    avals = list(map(jax.typeof, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: varying_as(avals, x), tree)


def key_for_each_shard(rng: Array, x: Array, shared_over: MeshAxes = ()) -> Array:
    """Inside `shard_map`, a random key that differs between devices wherever `x` does, but along `shared_over`."""
    missing = jax.typeof(x).manual_axis_type.varying - jax.typeof(rng).manual_axis_type.varying - set(shared_over)
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.axis_names if axis in missing and mesh.shape[axis] > 1)
    return jax.random.fold_in(rng, DeviceGroup.along(axes).index()) if axes else rng


def varying_as(avals: Sequence[ShapedArray], x: Array) -> Array:
    """`x`, marked as varying wherever one of the `avals` does."""
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).manual_axis_type.varying
    missing = {axis for aval in avals for axis in aval.manual_axis_type.varying} - own
    if not (ordered := tuple(axis for axis in mesh.axis_names if axis in missing)):
        return x
    if x.dtype == jnp.bfloat16 and not mesh.are_all_axes_manual:
        # The transpose is a sum over devices. Beside axes that are left to it, XLA aborts on one in bfloat16 on a CPU.
        return jax.lax.pcast(x.astype(jnp.float32), ordered, to="varying").astype(x.dtype)
    return jax.lax.pcast(x, ordered, to="varying")
