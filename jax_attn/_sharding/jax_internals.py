"""Every use of JAX's private names, so that a new release of JAX has one place to break."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax._src import custom_partitioning, sharding_impls
from jax.extend.mlir import ir
from jax.interpreters import mlir

_LABELS = "mhlo.frontend_attributes"
_partitioners: dict[str, Any] = {}  # JAX's own table holds them only weakly.


def devices_and_manual_axes(ctx: mlir.LoweringRuleContext) -> tuple[dict[Any, int], frozenset[Any]]:
    """The sizes of the axes that number the program's devices, and those that `shard_map` has made manual."""
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        return dict(context.mesh.shape), context.manual_axes
    return {None: context.num_devices}, frozenset()


def tile_coordinates(sharding: jax.sharding.Sharding, ndim: int, devices: int) -> np.ndarray:
    """[devices, ndim]: which tile of an array each device holds, from a sharding that XLA has chosen."""
    tiling = sharding._to_xla_hlo_sharding(ndim)
    coordinates = np.zeros((devices, ndim), int)
    if tiling.is_tiled() and not tiling.is_replicated():
        shape = tiling.tile_assignment_dimensions()
        coordinates[tiling.tile_assignment_devices()] = np.indices(shape).reshape(len(shape), -1).T[:, :ndim]
    return coordinates


def lower_custom_partitioning(
    ctx: mlir.LoweringRuleContext, function: Callable[..., Any], values: Sequence[Any], devices: int, name: str
) -> Sequence[Any]:
    """Lowers `function`, which returns the results of one `custom_partitioning` call, with `name` as its identity.

    JAX would identify the call by an address, which differs in each process and so defeats the compilation cache.
    It also asks for the devices, unknown inside `shard_map` and on an abstract mesh, though only their number matters.
    """
    stand_ins = (jax.local_devices()[0],) * devices
    module = ctx.module_context.replace(axis_context=sharding_impls.ShardingContext(devices, stand_ins))
    results = mlir.lower_fun(function, multiple_results=True)(ctx.replace(module_context=module), *values)

    attributes = results[0].owner.attributes
    callbacks = custom_partitioning._sharding_callbacks
    if name not in _partitioners:
        partitioner = copy.copy(callbacks[attributes["backend_config"].value.encode()])
        # It lives as long as the process, so it must not hold on to the whole program.
        platforms = partitioner.module_context.platforms
        partitioner.module_context = SimpleNamespace(platforms=platforms, backend=module.backend)
        callbacks[name.encode()] = _partitioners.setdefault(name, partitioner)
    attributes["backend_config"] = ir.StringAttr.get(name)
    # `jax_remove_custom_partitioning_ptr_from_cache_key` takes that out of the cache's key, so it stands here too.
    others = {x.name: x.attr for x in attributes[_LABELS]} if _LABELS in attributes else {}
    attributes[_LABELS] = ir.DictAttr.get(others | {"jax_attn_call": ir.StringAttr.get(name)})
    return results
