"""Divides a pass over the Explicit mesh axes, then over the Auto ones. `shard_map` has done the Manual ones."""

import math
import warnings
from collections.abc import Sequence

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_attn._core.sharding import explicit, jax_internals
from jax_attn._problem import Runner, Signature
from jax_attn._problem.meshes import NO_MESH, input_avals, mesh_of, without_shardings, without_varying_axes


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[ir.Value],
    signature: Signature,
    recurse: Runner,
    on_one_device: Runner,
) -> Sequence[ir.Value]:
    """`recurse` binds the primitive again, which returns here for the remaining axes. `on_one_device` ends that."""
    if mesh_of(*input_avals(ctx)).explicit_axes:
        return explicit.lower(ctx, values, signature, recurse)
    sizes, manual = jax_internals.devices_and_manual_axes(ctx)
    if math.prod(size for axis, size in sizes.items() if axis not in manual) > 1:
        if not manual or jax_internals.uses_shardy():
            with jax_internals.guarded():
                from jax_attn._core.sharding import auto
            return auto.lower(ctx, values, signature, on_one_device)
        warnings.warn(
            "GSPMD cannot partition attention over Auto axes beside Explicit or manual ones, so its operands are "
            "gathered along them. Leave `jax_use_shardy_partitioner` on, as it is by default.",
            stacklevel=1,
        )
        return _lower_replicated(ctx, values, signature, recurse)
    if signature.composite:  # Its collectives need the mesh.
        return mlir.lower_fun(signature.flat(on_one_device))(ctx, *values)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return mlir.lower_fun(signature.flat(on_one_device))(without_shardings(ctx), *values)


def _lower_replicated(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], signature: Signature, run: Runner
) -> Sequence[ir.Value]:
    """The whole pass on every device. Left to itself, XLA could put collectives in loops that skip different blocks."""
    mesh = mesh_of(*input_avals(ctx))
    replicated = jax.shard_map(
        signature.flat(run), in_specs=jax.P(), out_specs=jax.P(), axis_names=set(mesh.auto_axes), check_vma=False
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(replicated)(without_varying_axes(ctx), *values)
