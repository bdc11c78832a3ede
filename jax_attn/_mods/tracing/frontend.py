"""The compiler's entry point: checks and traces `score_mod` and `mask_mod`, and turns each into an option."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from jax_attn._mods.options import Mod, ScoreMod
from jax_attn._mods.program.builder import Unsupported, scalar, scalar_type
from jax_attn._mods.program.ir import dtype_of
from jax_attn._mods.tracing import custom_rules, features, mistakes, products
from jax_attn._mods.tracing.hoisted import ARGUMENTS, Hoisted, Hoister, ShardPositions
from jax_attn._mods.tracing.partial_eval import PartialEvaluator
from jax_attn._mods.tracing.ragged import RaggedHoister
from jax_attn._problem import Arrays, CallShape, Operand, meshes
from jax_attn._problem.option import OptionValues
from jax_attn._problem.scores import Bias
from jax_attn._problem.storage import Ragged


def add_mods(
    functions: Mapping[type[Mod], object],
    arrays: Arrays,
    call: CallShape,
    options: OptionValues,
    reproducible: bool,
    shard: ShardPositions | None,
) -> tuple[Arrays, OptionValues]:
    """Compiles the user's `functions`, and returns query, key and value, and `options` with theirs appended.

    A function may be given as its jaxpr, from `trace`. A `score_mod` may give the query and the key more features.
    """
    options = dict(options)
    for mod_type, function in functions.items():
        hoister = RaggedHoister(call, options) if Ragged() in options else Hoister(call, options, reproducible, shard)
        evaluator, positions = PartialEvaluator(mod_type, hoister), (hoister.queries["query"], hoister.keys["key"])
        jaxpr = function if isinstance(function, ClosedJaxpr) else trace(mod_type, function, call, positions)
        try:
            if mod_type is ScoreMod:
                arrays, options, result = _evaluate_score_mod(evaluator, jaxpr, arrays, options)
            else:
                result = evaluator.as_step(evaluator.run(jaxpr, *hoister.arguments.values())[0])
        except Unsupported as error:
            raise _unsupported_error(evaluator, error) from None
        program = evaluator.program(result)
        operands = _compute_operands(evaluator, program.reads())
        options[mod_type(program=program, operands=tuple(operands))] = tuple(operands.values())
    return custom_rules.refuse_derivatives(arrays, options)


def trace(mod_type: type[Mod], function: Any, call: CallShape, positions: Sequence[Array] = ()) -> ClosedJaxpr:
    """Traces a function on scalars. On a mesh, it needs the `positions` of the queries and of the keys."""
    is_score_mod, dtype = mod_type is ScoreMod, call.accumulation_dtype
    names = ("score",) * is_score_mod + ARGUMENTS
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise TypeError(f"`{mod_type.name}` must be a function of ({', '.join(names)}), got {function!r}.") from None

    @functools.wraps(function, updated=())  # JAX's own errors then name the user's function.
    def call_and_check(*scalars: Array) -> Array:
        with mistakes.explain_errors(mod_type.name):
            result = function(*scalars)
        try:
            aval = jax.typeof(result)
        except TypeError:
            aval = None
        is_boolean = aval is not None and aval.dtype == np.bool_
        is_real = aval is not None and jnp.isdtype(aval.dtype, ("integral", "real floating"))
        if aval is None or aval.shape or not (is_real if is_score_mod else is_boolean):
            need, other = ("real number", "mask_mod") if is_score_mod else ("boolean", "score_mod")
            raise TypeError(
                f"`{mod_type.name}` must return one {need}, got {aval or type(result).__name__}. "
                + (f"Is it a `{other}`?" if aval and not aval.shape else "It is written for a single score.")
            )
        return jnp.asarray(result).astype(dtype if is_score_mod else bool)

    if not positions:  # There is no mesh, so the types alone will do, which saves making arrays.
        return jax.make_jaxpr(call_and_check)(*[scalar(dtype)] * is_score_mod, *[scalar(np.int32)] * len(ARGUMENTS))
    zero = jnp.zeros((), np.int32)
    query, key = (meshes.varying_as([jax.typeof(x)], zero) for x in positions)
    return jax.make_jaxpr(call_and_check)(*[jnp.zeros((), dtype)] * is_score_mod, zero, zero, query, key)


def _evaluate_score_mod(
    evaluator: PartialEvaluator, jaxpr: ClosedJaxpr, arrays: Arrays, options: OptionValues
) -> tuple[Arrays, OptionValues, int]:
    """Returns the call's arrays and options as the function changes them, and the step that gives the new score."""
    score, hoister, has_bias = evaluator.input("score"), evaluator.hoister, Bias() in options
    if has_bias and options[Bias()][0].shape[-1] == 1:
        # Kernels take the gradient of such a bias from the rows' statistics, which lack the function's slope.
        bias = meshes.replicated(options.pop(Bias())[0][..., 0])
        per_query = Hoisted((), bias.dtype, lambda: bias, depends_on=frozenset({"query"}), shift=None)
        score = evaluator.emit("add", "float", score, evaluator.as_step(per_query))
    result = evaluator.as_step(evaluator.run(jaxpr, score, *hoister.arguments.values())[0])
    result, dots = products.extract(evaluator, result, functools.partial(features.can_append, hoister.call, options))
    if dots:
        arrays, options = features.append(dots, hoister, arrays, options)
    if has_bias:  # A score that the bias hides stays hidden.
        hidden = evaluator.literal(-np.inf)
        result = evaluator.emit("select", "float", evaluator.emit("eq", "bool", score, hidden), hidden, result)
    return arrays, options, result


def _compute_operands(evaluator: PartialEvaluator, reads: Mapping[str, str]) -> Arrays:
    """Computes the hoisted values that the program `reads`, and their origin if some are per diagonal."""
    hoister, call, values = evaluator.hoister, evaluator.hoister.call, evaluator.values_by_name()
    coordinates, origin = {"per_query": hoister.queries, "per_key": hoister.keys}, {}
    if on_diagonals := [values[name] for name, read in reads.items() if read == "per_diagonal"]:
        depend_on_batch = any("batch" in value.depends_on for value in on_diagonals)
        coordinates["per_diagonal"], origin[evaluator.mod_type.origin] = hoister.diagonals(depend_on_batch)
    evaluate = {read: hoister.evaluator(coordinates.get(read, {})) for read in set(reads.values())}
    operands = {}
    for name, read in reads.items():
        type_ = "int" if values[name].dtype == np.bool_ else scalar_type(values[name].dtype)
        # Widened before it is broadcast, or its gradient would be summed in 16 bits.
        x = evaluate[read](values[name]).astype(dtype_of(type_, call.accumulation_dtype))
        if read in ("per_head", "entry"):
            x = x.squeeze(hoister.rank - 1)
        elif read != "per_diagonal":
            length = call.queries if read == "per_query" else call.keys
            x = jnp.broadcast_to(x, (*x.shape[:-1], length // jax.lax.axis_size(call.ring_axes)))
        table_axes = "".join(map(str, range(x.ndim - hoister.rank + 1)))
        axes = "bn" + {"per_query": "t", "per_key": "s"}.get(read, table_axes)
        has_gradient = evaluator.mod_type is ScoreMod and type_ == "float"
        operands[Operand(name, axes, dtype_of(type_).type, has_gradient, keeps_shape=True)] = x
    return operands | origin


def _unsupported_error(evaluator: PartialEvaluator, error: Unsupported) -> NotImplementedError:
    is_score_mod, line = evaluator.mod_type is ScoreMod, evaluator.line or "its result"
    mixes = "the score, or on both the query and the key" if is_score_mod else "both the query and the key"
    free = "the query alone or the key alone" + " or `key - query`" * evaluator.hoister.has_diagonals
    return NotImplementedError(
        f"`{evaluator.mod_type.name}` cannot be compiled: kernels cannot compute {error}, at {line}.\n"
        f"That part depends on {mixes}. It may use arithmetic, comparisons, logic, `where`, the usual elementwise "
        f"functions, casts and look-ups. Any operation may appear in what depends on {free}. "
        f"Otherwise pass a dense `{'bias' if is_score_mod else 'mask'}`."
    )
