"""From the public arguments to one `Config` and its arrays. Nothing below this layer checks them again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks, defaults, integers, options
from jax_attn._api.shapes import Sizes, checked_inputs
from jax_attn._core import same_program
from jax_attn._mods.tracing.reader import Places, with_functions
from jax_attn._problem import meshes, rows
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Mask, Option
from jax_attn._problem.positions import Placement
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Storage
from jax_attn._problem.tuning import Winner


@dataclass(frozen=True)
class Returns:
    """What the caller is owed."""

    time_major: bool
    added_axes: int  # How many the query lacked.
    log_sum_exp: bool

    def with_added_axes(self, count: int) -> "Returns":
        return replace(self, added_axes=count)

    def of(self, results: Arrays) -> Any:
        """From `output` and, where they were asked for, `log_sum_exp` and each head's `max_logit`."""
        added = range(self.time_major, self.time_major + self.added_axes)
        owed = [results["output"].squeeze(added)]
        if self.log_sum_exp:
            owed.append(rows.by_position(results["log_sum_exp"], self.time_major).squeeze(added))
        if "max_logit" in results:
            owed.append(results["max_logit"].squeeze(range(min(self.added_axes, results["max_logit"].ndim - 1))))
        return tuple(owed) if len(owed) > 1 else owed[0]


class Prepared(NamedTuple):
    config: Config
    arrays: Arrays
    returns: Returns


def prepare(given: Mapping[str, Any], ring: tuple[Any, ...] = (), places: Places | None = None) -> Prepared:
    """Checks every argument of `dot_product_attention`.

    `ring` names the mesh axes that the sequence is spread over, and `places` then says where a shard's tokens lie.
    """
    time_major = checks.flag("time_major", given["time_major"])
    inputs = {name: checks.array(name, given[name]) for name in ("query", "key", "value")}
    arrays = checked_inputs(inputs, time_major)
    prepared = with_options(given, arrays, Sizes.of(arrays, time_major, ring), {}, places)
    return prepared._replace(returns=prepared.returns.with_added_axes(arrays["query"].ndim - inputs["query"].ndim))


def with_options(
    given: Mapping[str, Any],
    arrays: Arrays,
    sizes: Sizes,
    found: dict[Option, tuple[Array, ...]],
    places: Places | None = None,
) -> Prepared:
    """For `arrays` that are already checked, with the options that were `found` along with them."""
    arrays, found, time_major = dict(arrays), dict(found), sizes.time_major
    for read in options.READERS:
        found.update(read(given, sizes))
    arrays, found = with_functions(given, arrays, sizes, found, places)
    if not any(option.needs_positions for option in found):
        found = {option: operands for option, operands in found.items() if not isinstance(option, Placement)}
    arrays["query"] = _poisoned_beyond_int32(arrays["query"], given, sizes)
    for option, operands in found.items():
        for operand, x in zip(option.operands, operands, strict=True):
            arrays[operand.name] = _as_declared(option, operand, x, sizes)

    ambient = defaults.current()
    implementation = checks.one_of("implementation", given["implementation"], defaults.NAMES)
    can_have_remainder = sizes.dtype != sizes.wide and not any(isinstance(option, Storage) for option in found)
    config = Config(
        options=tuple(found),
        time_major=time_major,
        reproducible=checks.flag("reproducible", given["reproducible"]),
        precise_gradients=checks.flag("precise_gradients", given["precise_gradients"]) and can_have_remainder,
        precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        implementation=implementation or ambient.implementation,
        arch=ambient.arch,
        winners=_winners_for(arrays["query"]),
        watcher=ambient.watcher,
    )
    returns = Returns(time_major, 0, checks.flag("return_residual", given["return_residual"]))
    return Prepared(config, arrays, returns)


def _poisoned_beyond_int32(query: Array, given: Mapping[str, Any], sizes: Sizes) -> Array:
    """NaN in each example that has a traced position beyond int32, where no error can be raised."""
    positions = sizes.per_token("positions", given["query_positions"], given["key_value_positions"]) or ()
    for is_beyond in (x for x in map(integers.beyond_int32, positions) if x is not None):
        is_lost = jax.lax.psum(is_beyond.sum(axis=-1), sizes.ring) > 0
        factor = jnp.where(is_lost, jnp.nan, 1).astype(query.dtype)
        factor = jnp.expand_dims(factor, (0, -2, -1) if sizes.time_major else (-3, -2, -1))
        query = meshes.by_propagation(jnp.multiply, jax.typeof(query).sharding.spec, query, factor)
    return query


def _winners_for(query: Array) -> tuple[Winner, ...]:
    """Those that may concern the call, whatever its size on a device. Others would needlessly change a cache's key."""
    return tuple(winner for winner in same_program.winners() if Problem.may_have(winner.call, query))


def _as_declared(option: Option, operand: Operand, x: Array, sizes: Sizes) -> Array:
    """Kernels trust an operand's dtype, and every implementation must agree on whether it has a gradient."""
    assert operand.dtype is None or x.dtype == (sizes.wide if operand.dtype is np.float32 else operand.dtype), operand
    if operand.has_gradient or isinstance(option, Storage) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    assert isinstance(option, Mask), f"the gradient of {operand.name} would be a wrong 0"
    return jax.lax.stop_gradient(x)


def as_one_program(static_arguments: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jit`, also under `disable_jit`. JAX's debuggers then see only the results, and no -inf on the way to them."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.disable_jit(False)(jax.jit(function, static_argnums=range(static_arguments), inline=True))

    return decorate


def finished(results: Arrays, dtype: Any) -> Arrays:
    """What `Returns.of` takes, from the results of a forward pass."""
    done = {"output": results["output"].astype(dtype)}
    done["log_sum_exp"] = rows.log_sum_exp(results["row_max"], results["row_sum"])
    if "max_logit" in results:
        done["max_logit"] = jax.lax.stop_gradient(results["max_logit"]).max(axis=-1, initial=-jnp.inf)
    return done
