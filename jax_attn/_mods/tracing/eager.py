"""Compiles mods for a call outside `jit`, without repeating the work of an earlier call.

The compiler's results are cached under a description of the user's functions. That description is made anew in each
call: from a function's code and variables if it can be, or else by tracing the function.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from jax_attn._mods.options import Mod
from jax_attn._mods.tracing import closures, frontend, replay
from jax_attn._mods.tracing.hoisted import ShardPositions
from jax_attn._problem import Arrays, CallShape, Operand, Option, meshes
from jax_attn._problem.operands import QUERY
from jax_attn._problem.option import OptionValues

_Description = tuple | replay.ComparableJaxpr
_Descriptions = Mapping[type[Mod], tuple[_Description, Sequence[Array]]]  # With the arrays that each function reads.


class _Request(NamedTuple):
    """The arguments of `frontend.add_mods`, without the values of any array."""

    descriptions: tuple[tuple[type[Mod], _Description], ...]
    call: CallShape
    operands: tuple[Operand, ...]
    options: tuple[Option, ...]
    reproducible: bool
    tree: PyTreeDef  # Of the inputs: the arrays of the `operands`, those of each option, and those of each function.
    types: tuple[ShapedArray, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Compiled:
    options: tuple[Option, ...]
    tree: PyTreeDef  # Of the results: the new arrays of the request's `operands`, and those of each option.
    run: replay.Runner


def add_mods(
    functions: Mapping[type[Mod], object],
    arrays: Arrays,
    call: CallShape,
    options: OptionValues,
    reproducible: bool,
    shard: ShardPositions | None,
) -> tuple[Arrays, OptionValues]:
    """`frontend.add_mods`, for functions that may be None."""
    functions = {mod_type: function for mod_type, function in functions.items() if function is not None}
    if not functions:
        return arrays, options
    inputs = [*arrays.values(), *(x for values in options.values() for x in values)]
    if not any(isinstance(x, jax.core.Tracer) for x in inputs) and meshes.mesh_of(jax.typeof(arrays[QUERY])).empty:
        from_cache = functools.partial(_from_cache, arrays, call, options, reproducible)
        with contextlib.suppress(closures.Opaque):
            return from_cache({mod_type: closures.describe(function) for mod_type, function in functions.items()})
        jaxprs = {mod_type: frontend.trace(mod_type, function, call) for mod_type, function in functions.items()}
        with contextlib.suppress(closures.Opaque):
            return from_cache({mod_type: (replay.comparable(x.jaxpr), x.consts) for mod_type, x in jaxprs.items()})
        functions = jaxprs
    return frontend.add_mods(functions, arrays, call, options, reproducible, shard)


def _from_cache(
    arrays: Arrays, call: CallShape, options: OptionValues, reproducible: bool, functions: _Descriptions
) -> tuple[Arrays, OptionValues]:
    captured = [list(own) for _, own in functions.values()]
    inputs, tree = jax.tree.flatten((list(arrays.values()), list(options.values()), captured))
    types = tuple(map(jax.typeof, inputs))
    if any(isinstance(x, jax.core.Tracer) for x in inputs) or not meshes.mesh_of(*types).empty:
        raise closures.Opaque
    descriptions = tuple((mod_type, description) for mod_type, (description, _) in functions.items())
    request = _Request(descriptions, call, tuple(arrays), tuple(options), reproducible, tree, types)
    compiled: _Compiled | None = _compile.trace(request).out_tree.unflatten([])
    if compiled is None:
        raise closures.Opaque
    results, values = compiled.tree.unflatten(compiled.run(inputs))
    return dict(zip(arrays, results, strict=True)), dict(zip(compiled.options, values, strict=True))


@functools.partial(jax.jit, static_argnums=0)
def _compile(request: _Request) -> _Compiled | None:
    """It is only ever traced: `jit` serves as a cache that knows which of JAX's settings change a trace."""
    found: list[Option] = []

    def add_to_call(inputs: list[Array]) -> tuple[list[Array], list[tuple[Array, ...]]]:
        given, values, captured = request.tree.unflatten(inputs)
        functions = {
            mod_type: ClosedJaxpr(x.jaxpr, own) if isinstance(x, replay.ComparableJaxpr) else closures.rebuild(x, own)
            for (mod_type, x), own in zip(request.descriptions, captured, strict=True)
        }
        arrays, options = (
            dict(zip(request.operands, given, strict=True)),
            dict(zip(request.options, values, strict=True)),
        )
        arrays, options = frontend.add_mods(functions, arrays, request.call, options, request.reproducible, shard=None)
        found.extend(options)
        return [arrays[operand] for operand in request.operands], list(options.values())

    try:
        jaxpr, results = jax.make_jaxpr(add_to_call, return_shape=True)(list(request.types))
    except Exception:  # A rebuilt function may lack what it needs. A user's mistake is raised by the caller's next try.
        return None
    return _Compiled(tuple(found), jax.tree.structure(results), replay.runner(jaxpr))
