"""Turns the public arguments into one `Config` and its arrays. Nothing below this layer checks them again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks, defaults, integers, readers, shapes
from jax_attn._api.keywords import Arguments
from jax_attn._api.running import OutputSpec
from jax_attn._core import same_program
from jax_attn._mods.options import MaskMod, ScoreMod
from jax_attn._mods.tracing.eager import add_mods
from jax_attn._mods.tracing.hoisted import ShardPositions
from jax_attn._problem import Arrays, CallShape, Config, MeshAxes, Operand, Option, Problem, meshes
from jax_attn._problem.operands import INPUTS, KEY, QUERY
from jax_attn._problem.option import Mask, OptionValues
from jax_attn._problem.positions import Placement
from jax_attn._problem.storage import Storage, Stored


class PreparedCall(NamedTuple):
    config: Config
    arrays: Arrays
    output_spec: OutputSpec


def prepare(
    given: Mapping[str, object],
    ring_axes: MeshAxes = (),
    shard_positions: ShardPositions | None = None,
    options: OptionValues | None = None,
) -> PreparedCall:
    """Checks `given`, which has every argument of `dot_product_attention` by name.

    In a ring, `ring_axes` are the mesh axes that split the sequence, and `shard_positions` places a shard's tokens.
    `options` are further ones, which the caller has made itself.
    """
    layout = checks.layout(given["time_major"], given["heads_first"])
    inputs = {operand: checks.array(operand.name, given[operand.name]) for operand in INPUTS}
    arrays = shapes.checked_inputs(inputs, layout)
    call_shape = shapes.call_shape(arrays[QUERY], arrays[KEY], layout, ring_axes)
    config, arrays, output_spec = prepare_options(given, arrays, call_shape, options or {}, shard_positions)
    return PreparedCall(config, arrays, replace(output_spec, added_axes=arrays[QUERY].ndim - inputs[QUERY].ndim))


def prepare_options(
    given: Mapping[str, object],
    inputs: Arrays,
    call_shape: CallShape,
    options: OptionValues,
    shard_positions: ShardPositions | None = None,
) -> PreparedCall:
    """Like `prepare`, for `inputs` that the caller has checked, and with some `options` that it has made itself."""
    arguments, options = cast(Arguments, given), dict(options)
    for read in readers.READERS:
        options.update(read(arguments, call_shape))
    functions = {ScoreMod: arguments["score_mod"], MaskMod: arguments["mask_mod"]}
    reproducible = checks.flag("reproducible", arguments["reproducible"])
    arrays, options = add_mods(functions, dict(inputs), call_shape, options, reproducible, shard_positions)
    if not any(option.needs_positions for option in options):
        options = {option: values for option, values in options.items() if not isinstance(option, Placement)}
    arrays[QUERY] = _poison_overflowing_positions(arrays[QUERY], arguments, call_shape)
    for option, values in options.items():
        for operand, x in zip(option.operands, values, strict=True):
            arrays[operand] = _as_declared(option, operand, x, call_shape)

    ambient = defaults.current()
    is_16_bit, is_stored = call_shape.dtype != call_shape.accumulation_dtype, Stored() in options
    is_precise = checks.flag("precise_gradients", arguments["precise_gradients"])
    config = Config(
        options=tuple(options),
        layout=call_shape.layout,
        reproducible=reproducible,
        precise_gradients=is_precise and is_16_bit and not is_stored,
        precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        implementation=checks.one_of("implementation", given["implementation"], defaults.NAMES)
        or ambient.implementation,
        arch=ambient.arch,
        # Winners for other dtypes and head dims would needlessly change the key of every compilation cache.
        winners=tuple(x for x in same_program.winners() if Problem.may_have_tuning_key(x.tuning_key, arrays[QUERY])),
        watcher=ambient.watcher,
    )
    output_spec = OutputSpec(config.layout, checks.flag("return_residual", given["return_residual"]))
    return PreparedCall(config, arrays, output_spec)


def _poison_overflowing_positions(query: Array, given: Arguments, call_shape: CallShape) -> Array:
    """Makes the query NaN in each example that has a traced position beyond int32, since no error can be raised."""
    positions = shapes.per_token(call_shape, "positions", given["query_positions"], given["key_value_positions"]) or ()
    for overflows in (x for x in map(integers.beyond_int32, positions) if x is not None):
        is_invalid = jax.lax.psum(overflows.sum(axis=-1), call_shape.ring_axes) > 0
        factor = call_shape.layout.broadcast_examples(jnp.where(is_invalid, jnp.nan, 1).astype(query.dtype))
        query = meshes.by_propagation(jnp.multiply, jax.typeof(query).sharding.spec, query, factor)
    return query


def _as_declared(option: Option, operand: Operand, x: Array, call_shape: CallShape) -> Array:
    """Holds an array to its `Operand`: kernels trust the dtype, and implementations must agree on `has_gradient`."""
    dtype = call_shape.accumulation_dtype if operand.dtype is np.float32 else operand.dtype
    assert dtype is None or x.dtype == dtype, operand
    if operand.has_gradient or isinstance(option, Storage) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    assert isinstance(option, Mask), f"the gradient of {operand.name} would be a wrong 0"
    return jax.lax.stop_gradient(x)
