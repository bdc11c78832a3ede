"""How options reach a kernel. Every kind of option is bound alike, so nothing here names one.

| In Python                           | In the kernel                                                              |
|-------------------------------------|----------------------------------------------------------------------------|
| The class `SoftCap`                 | `Options::kSoftCap`, true if the call has one                              |
| A constant or a small operand `x`   | `p.x`                                                                      |
| An int32 operand for each token     | Also `p.x_spans`: its least and greatest value in each tile                |
| An operand for each score           | `p.x` with strides, `p.x_examples`, and its shape's traits in `Options::X` |
| The same, if boolean                | `p.x` as bits, `p.x_examples`, and `p.x_tiles`: each tile's `Coverage`     |
| A user's function                   | C++ and operands from programs.py; for a mask also `p.mask_mod_tiles`      |

What a call lacks is a null pointer or a default, so that the code which `if constexpr` discards still compiles.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jax import Array

from jax_attn._backends.cuda import programs, summaries
from jax_attn._backends.cuda.parameters import Absent, Buffer, Parameter, Strided
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._backends.kernel_options import ATTENTION_OPTIONS
from jax_attn._mods.options import MaskMod
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.problem import Problem

# In the order of the parameters, which affects the machine code.
_OPTIONS = sorted(ATTENTION_OPTIONS, key=lambda option: option.__name__)
_OPERANDS = [operand for kind in _OPTIONS for operand in kind.operands]
RESULTS = [result for kind in _OPTIONS for result in kind.results]


def flags(problem: Problem) -> dict[str, Any]:
    """The options' compile-time constants."""
    config = problem.config
    found: dict[str, Any] = {kind.__name__: config.find(kind) is not None for kind in _OPTIONS}
    found["additive"] = is_additive(problem)
    found["has_derivative"] = has_derivative(problem)
    for name in (operand for operand in _OPERANDS if operand.is_large and operand.dtype is not np.bool_):
        queries, keys = problem.shapes[name].shape[-2:] if name in problem.shapes else (1, 1)
        found[name.name] = {"per_query": queries > 1, "per_key": keys > 1, "paired": keys % 2 == 0}
    return found


def is_additive(problem: Problem) -> bool:
    return any(change.is_additive for change in problem.config.find_all(ScoreChange))


def has_derivative(problem: Problem) -> bool:
    return any(change.has_derivative for change in problem.config.find_all(ScoreChange))


class Carrier(Protocol):
    """How arrays become inputs of a launch."""

    def input(self, array: Array) -> Buffer: ...
    def small(self, array: Array) -> Any: ...


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, inputs: Carrier) -> dict[str, Parameter]:
    """The options' arguments."""
    found: dict[str, Parameter] = {}
    for option in (*(kind() for kind in _OPTIONS), *problem.config.options):
        found |= option.constants()
    for operand in _OPERANDS:
        found |= _pointers(operand, problem, arrays.get(operand), tiles, inputs)
    coverage = (
        inputs.input(programs.coverage(problem, arrays, tiles)) if problem.config.find(MaskMod) else Absent(np.uint8)
    )
    return found | {"mask_mod_tiles": strided(coverage)}


def _pointers(
    operand: Operand, problem: Problem, array: Array | None, tiles: Tiles, inputs: Carrier
) -> dict[str, Parameter]:
    def pointer(dtype: Any, derive: Callable[[Array], Array] = lambda x: x, add: Any = inputs.input) -> Any:
        return Absent(dtype) if array is None else add(derive(array))

    name, dtype = operand.name, operand.dtype or problem.dtype
    if operand.is_large:
        found = {f"{name}_examples": pointer(np.int32, lambda _: problem.examples_of(operand), inputs.small)}
        if dtype is not np.bool_:
            return found | {name: strided(pointer(dtype))}
        return found | {
            name: strided(pointer(np.uint32, lambda x: summaries.bits(x, tiles))),
            f"{name}_tiles": strided(pointer(np.uint8, lambda x: summaries.coverage(x, tiles))),
        }
    if operand.axes in ("bt", "bs") and dtype is np.int32:
        tile = tiles.positions if operand.axes == "bt" else tiles.keys
        stride = 0 if array is None else 2 * ceil_div(array.shape[1], tile)
        spans = pointer(np.int32, lambda x: summaries.spans(x, tile))
        return {name: pointer(dtype), f"{name}_spans": Strided(spans, batch=stride)}
    return {name: pointer(dtype, add=inputs.small if operand.axes in ("b", "bn") else inputs.input)}


def strided(buffer: Buffer | Absent) -> Strided:
    """A [batch, head, row, column, ...] array, in which an axis of size 1 is broadcast."""
    shape = buffer.shape if isinstance(buffer, Buffer) else (1, 1, 1, 1)
    batch, head, row, column = (math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4))
    return Strided(buffer, batch=batch, head=head, row=row, column=column)
