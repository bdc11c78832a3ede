"""Checks and traces the two functions, and gives their options."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.options import Function, ScoreMod
from jax_attn._mods.program.builder import Unsupported, kind_of
from jax_attn._mods.program.steps import dtype_of
from jax_attn._mods.tracing import features, mistakes, products, rules
from jax_attn._mods.tracing.outside import Frame, Outside
from jax_attn._mods.tracing.ragged import RaggedFrame
from jax_attn._mods.tracing.splitter import Splitter
from jax_attn._problem import meshes
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import OptionValues
from jax_attn._problem.positions import Offsets, Positions
from jax_attn._problem.scores import Bias
from jax_attn._problem.shapes import CallShape
from jax_attn._problem.storage import Ragged

ShardPositions = Callable[
    [int], Array
]  # From the length of a ring's shard, where its tokens lie in the whole sequence.

_ARGUMENTS = ("batch", "head", "query", "key")
_AXES = {"per_head": "bn", "per_query": "bnt", "per_key": "bns"}


def add_functions(
    functions: Mapping[type[Function], object],
    arrays: Arrays,
    sizes: CallShape,
    found: OptionValues,
    reproducible: bool,
    places: ShardPositions | None,
) -> tuple[Arrays, OptionValues]:
    """Query, key and value, and the options that were `found` with those of the functions after them.

    A `score_mod` may give the query and the key more features.
    """
    found = dict(found)
    for kind, function in functions.items():
        if function is None:
            continue
        frame = Frame(sizes.batch, sizes.heads, reproducible)
        positions = _positions(sizes, found, places)
        if Ragged() in found:
            frame = RaggedFrame(sizes, *found[Ragged()], *found[Offsets()])
            positions["per_query"] = frame.along_rows()
        splitter = Splitter(kind.name, frame, sizes.accumulation_dtype, has_diagonals=Positions() not in found)
        jaxpr = _traced(kind, function, sizes, positions["per_query"]["query"](), positions["per_key"]["key"]())
        try:
            if kind is ScoreMod:
                arrays, found, result = _new_score(splitter, jaxpr, frame, positions, sizes, arrays, found)
            else:
                result = splitter.as_step(splitter.run(jaxpr, *frame.arguments.values())[0])
        except Unsupported as error:
            raise _refusal(kind, error, splitter.line, found) from None
        option, operands = _option(kind, splitter, result, frame, positions, sizes)
        found[option] = operands
    return _refusing_derivatives(arrays, found)


def _traced(kind: type[Function], function: Any, sizes: CallShape, query: Array, key: Array) -> Any:
    names = ("score",) * (kind is ScoreMod) + _ARGUMENTS
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise TypeError(f"`{kind.name}` must be a function of ({', '.join(names)}), got {function!r}.") from None

    @functools.wraps(function, updated=())  # JAX's own errors then name the user's function.
    def checked(*scalars: Array) -> Array:
        with mistakes.explained(kind.name):
            result = function(*scalars)
        try:
            aval = jax.typeof(result)
        except TypeError:
            aval = None
        is_boolean = aval is not None and aval.dtype == np.bool_
        is_real = aval is not None and jnp.isdtype(aval.dtype, ("integral", "real floating"))
        if aval is None or aval.shape or not (is_real if kind is ScoreMod else is_boolean):
            need, other = ("real number", "mask_mod") if kind is ScoreMod else ("boolean", "score_mod")
            raise TypeError(
                f"`{kind.name}` must return one {need}, got {aval or type(result).__name__}. "
                + (f"Is it a `{other}`?" if aval and not aval.shape else "It is written for a single score.")
            )
        return jnp.asarray(result).astype(sizes.accumulation_dtype if kind is ScoreMod else bool)

    zero = jnp.zeros((), np.int32)
    scalars = (zero, zero, *(meshes.varying_as([jax.typeof(x)], zero) for x in (query, key)))
    return jax.make_jaxpr(checked)(*[jnp.zeros((), sizes.accumulation_dtype)] * (kind is ScoreMod), *scalars)


def _new_score(
    splitter: Splitter,
    jaxpr: Any,
    frame: Frame,
    positions: Mapping[str, Any],
    sizes: CallShape,
    arrays: Arrays,
    found: OptionValues,
) -> tuple[Arrays, OptionValues, int]:
    """The call's arrays and options, where the function changes them, and the step that gives the new score."""
    score = splitter.emit("score", "float")
    has_bias = Bias() in found
    if has_bias and found[Bias()][0].shape[-1] == 1:
        # Kernels take the gradient of such a bias from the rows' statistics, which lack the function's slope.
        bias = meshes.replicated(found.pop(Bias())[0][..., 0])
        per_query = Outside((), bias.dtype, lambda: bias, reads=frozenset({"query"}), shift=None)
        score = splitter.emit("add", "float", score, splitter.as_step(per_query))
    result = splitter.as_step(splitter.run(jaxpr, score, *frame.arguments.values())[0])
    result, taken = products.taken_out(splitter, frame, result, functools.partial(features.can_hold, sizes, found))
    if taken:
        arrays, found = features.with_products(taken, frame, positions, sizes, arrays, found)
    if has_bias:
        hidden = splitter.literal(-np.inf, "float")
        result = splitter.emit("select", "float", splitter.emit("eq", "bool", score, hidden), hidden, result)
    return arrays, found, result


def _refusing_derivatives(arrays: Arrays, found: OptionValues) -> tuple[Arrays, OptionValues]:
    """An array raises when it is differentiated, if its tangent would reach a custom rule that was refused."""
    reasons = rules.refusals(Config(tuple(found)))

    def checked(operand: Operand, x: Array) -> Array:
        return rules.without_derivative(reasons[operand.name], x) if operand.name in reasons else x

    return (
        {name: checked(name, x) for name, x in arrays.items()},
        {option: tuple(map(checked, option.operands, operands)) for option, operands in found.items()},
    )


def _positions(
    sizes: CallShape, found: OptionValues, places: ShardPositions | None
) -> dict[str, dict[str, Callable[[], Array]]]:
    """For each step that reads an operand, the queries and keys along that operand, as [*B,1,L]."""

    def framed(x: Array) -> Array:
        x = meshes.replicated(x)
        return jnp.expand_dims(x, (*range(len(sizes.batch) + 1 - x.ndim), -2))

    def placed(name: str, indices: Array) -> Array:
        is_moved = name == "query" and Offsets() in found
        return framed(indices) + framed(found[Offsets()][0][..., None]) if is_moved else framed(indices)

    def of_tokens(name: str) -> Array:
        if Positions() in found:
            return framed(found[Positions()][name == "key"])
        length = sizes.keys if name == "key" else sizes.queries
        return placed(
            name, places(length // jax.lax.axis_size(sizes.ring_axes)) if places else jnp.arange(length, dtype=np.int32)
        )

    def of_diagonals(name: str) -> Array:
        """Any one pair stands for its diagonal."""
        distances = jnp.arange(sizes.queries + sizes.keys, dtype=np.int32) - (sizes.queries - 1)
        return placed(name, jnp.maximum(distances if name == "key" else -distances, 0))

    sides = {"per_head": of_tokens, "per_query": of_tokens, "per_key": of_tokens, "per_diagonal": of_diagonals}
    return {side: {name: functools.partial(how, name) for name in ("query", "key")} for side, how in sides.items()}


def _option(
    kind: type[Function], splitter: Splitter, result: int, frame: Frame, positions: Mapping[str, Any], sizes: CallShape
) -> tuple[Function, tuple[Array, ...]]:
    program = splitter.program(result)
    values = {name: value for value, name in splitter.operands.items()}
    origins = sizes.shared_by_batch(jnp.asarray(sizes.queries - 1, np.int32))
    if isinstance(frame, RaggedFrame):
        on_diagonals = (values[name] for name, read in program.reads().items() if read == "per_diagonal")
        diagonals, origins = frame.along_diagonals(any("batch" in value.reads for value in on_diagonals))
        positions = {**positions, "per_diagonal": diagonals}
    array_of = {side: frame.arrays(own) for side, own in positions.items()}
    operands: dict[Operand, Array] = {}
    for name, read in program.reads().items():
        value = values[name]
        own = "int" if value.dtype == np.bool_ else kind_of(value.dtype)
        # Widened before it is broadcast, or its gradient would be summed in 16 bits.
        x = array_of[read if read in array_of else "per_head"](value).astype(dtype_of(own, sizes.accumulation_dtype))
        if read in ("per_head", "entry"):
            x = x.squeeze(frame.rank - 1)
        else:
            shards = jax.lax.axis_size(sizes.ring_axes)
            lengths = {"per_query": sizes.queries // shards, "per_key": sizes.keys // shards}
            x = jnp.broadcast_to(x, (*x.shape[:-1], lengths.get(read, x.shape[-1])))
        axes = _AXES.get(read) or "bn" + "".join(map(str, range(x.ndim - frame.rank + 1)))
        operand = Operand(name, axes, dtype_of(own).type, kind is ScoreMod and own == "float", keeps_shape=True)
        operands[operand] = x
    if "per_diagonal" in program.reads().values():
        operands[kind.origin] = origins
    return kind(program=program, operands=tuple(operands)), tuple(operands.values())


def _refusal(kind: type[Function], error: Unsupported, line: str, found: OptionValues) -> NotImplementedError:
    mixes = "the score, or on both the query and the key" if kind is ScoreMod else "both the query and the key"
    free = "the query alone or the key alone" + " or `key - query`" * (Positions() not in found)
    return NotImplementedError(
        f"`{kind.name}` cannot be compiled: kernels cannot compute {error}, at {line or 'its result'}.\n"
        f"That part depends on {mixes}. It may use arithmetic, comparisons, logic, `where`, the usual elementwise "
        f"functions, casts and look-ups. Any operation may appear in what depends on {free}. "
        f"Otherwise pass a dense `{'bias' if kind is ScoreMod else 'mask'}`."
    )
