"""JAX's private names for Auto meshes and for jobs of several processes. They are looked up only where needed."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_attn._problem.meshes import input_avals, mesh_of

_LABELS = "mhlo.frontend_attributes"
_partitioners: dict[str, object] = {}  # JAX's own table holds them only weakly.


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Turns a change in JAX into an error that says what to do."""
    try:
        yield
    except (ImportError, AttributeError, LookupError, TypeError) as error:
        raise NotImplementedError(
            f"jax_attn cannot partition attention over Auto mesh axes on jax {jax.__version__}, whose internals have "
            f"changed ({type(error).__name__}: {error}). Upgrade jax_attn; or use Explicit axes (`jax.make_mesh` with "
            "`axis_types`) or `jax.shard_map`, which need no internals."
        ) from error


def uses_shardy() -> bool:
    """Whether XLA partitions with Shardy, and not with the older GSPMD."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def devices_and_manual_axes(ctx: mlir.LoweringRuleContext) -> tuple[dict[Hashable, int], frozenset[Hashable]]:
    """The sizes of the axes that number the program's devices, and those that `shard_map` has made manual.

    Every call asks this, so it must not fail. The operands' types say the same wherever they name a mesh.
    """
    with contextlib.suppress(AttributeError):
        context: Any = ctx.module_context.axis_context
        if hasattr(context, "manual_axes"):
            return dict(context.mesh.shape), context.manual_axes
        return {None: context.num_devices}, frozenset()
    mesh = mesh_of(*input_avals(ctx))
    return dict(mesh.shape), frozenset(mesh.manual_axes)


@guarded()
def tile_coordinates(sharding: jax.sharding.Sharding | None, ndim: int, devices: int) -> np.ndarray:
    """[devices, ndim]: which tile of an array each device holds, from a sharding that XLA has chosen, if it has."""
    tiling = sharding and sharding._to_xla_hlo_sharding(ndim)
    coordinates = np.zeros((devices, ndim), int)
    if tiling and tiling.is_tiled() and not tiling.is_replicated():
        shape = tiling.tile_assignment_dimensions()
        coordinates[tiling.tile_assignment_devices()] = np.indices(shape).reshape(len(shape), -1).T[:, :ndim]
    return coordinates


@guarded()
def without_source_lines() -> AbstractContextManager[object]:
    """Drops source lines while a shard is traced. XLA would look them up in the wrong table, and log each miss."""
    from jax._src.lib import xla_client
    from jax.extend import source_info_util

    return source_info_util.user_context(xla_client.Traceback())


def key_value_store() -> Any:
    """Returns the store that `jax.distributed.initialize` has connected every process to."""
    from jax._src.distributed import global_state

    return global_state.client


@guarded()
def lower_custom_partitioning(
    ctx: mlir.LoweringRuleContext, function: Callable[..., object], values: Sequence[ir.Value], devices: int, name: str
) -> Sequence[ir.Value]:
    """Lowers `function`, which returns the results of one `custom_partitioning` call, with `name` as its identity.

    JAX would identify the call by an address, which differs in each process and so defeats the compilation cache.
    It also asks for the devices, unknown inside `shard_map` and on an abstract mesh, though only their number matters.
    """
    from jax._src.custom_partitioning import _sharding_callbacks as callbacks
    from jax._src.sharding_impls import ShardingContext

    stand_ins = (jax.local_devices()[0],) * devices
    module = ctx.module_context.replace(axis_context=ShardingContext(devices, stand_ins))
    results = mlir.lower_fun(function, multiple_results=True)(ctx.replace(module_context=module), *values)

    attributes = results[0].owner.attributes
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
