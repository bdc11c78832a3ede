"""How options reach a kernel. Every kind of option is bound alike, so nothing here names one.

| In Python                           | In the kernel                                                              |
|-------------------------------------|----------------------------------------------------------------------------|
| The class `SoftCap`                 | `Options::kSoftCap`, true if the call has one                              |
| A constant or a small operand `x`   | `p.x`                                                                      |
| An int32 operand for each token     | Also `p.x_spans`: its least and greatest value in each tile                |
| An operand for each score           | `p.x` with strides, `p.x_examples`, and its shape's traits in `Options::X` |
| The same, if boolean                | Also `p.x_tiles`: the `Coverage` of each tile                              |

What a call lacks is a null pointer or a default, so that the code which `if constexpr` discards still compiles.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.parameters import Absent, Buffer, Parameter, Strided
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._problem.kinds import KINDS
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Option, ScoreChange
from jax_attn._problem.problem import Problem

_OPERANDS = [operand for kind in KINDS for operand in kind.operands]
RESULTS = [result for kind in KINDS for result in kind.results]


def flags(problem: Problem) -> dict[str, Any]:
    """The options' compile-time constants."""
    config = problem.config
    found: dict[str, Any] = {kind.__name__: config.find(kind) is not None for kind in KINDS}
    found["additive"] = is_additive(problem)
    found["has_derivative"] = has_derivative(problem)
    for name in (operand.name for operand in _OPERANDS if operand.is_large):
        queries, keys = problem.shapes[name].shape[-2:] if name in problem.shapes else (1, 1)
        traits = {"per_query": queries > 1, "per_key": keys > 1, "paired": keys % 2 == 0}
        found[name] = {"present": name in problem.shapes} | traits
    return found


def is_additive(problem: Problem) -> bool:
    return any(change.is_additive for change in problem.config.every(ScoreChange))


def has_derivative(problem: Problem) -> bool:
    return any(change.has_derivative for change in problem.config.every(ScoreChange))


def is_read(kind: type[Option]) -> bool:
    """Whether the kernels' code names all that is bound for it. An option that they did not know would be ignored."""
    names = [*(array.name for array in (*kind.operands, *kind.results)), *kind().constants()]
    patterns = [rf"\bp_?\.{name}\b" for name in names] or [rf"Options::k{kind.__name__}\b"]
    return all(re.search(pattern, _code()) for pattern in patterns)


@functools.cache
def _code() -> str:
    return re.sub("//.*", "", "\n".join(nvrtc.sources().values()))


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, add: Callable[[Array], Buffer]) -> dict[str, Parameter]:
    """The options' arguments. `add` makes an array an input of the launch."""
    found: dict[str, Parameter] = {}
    for option in (*(kind() for kind in KINDS), *problem.config.options):
        found |= option.constants()
    for operand in _OPERANDS:
        found |= _pointers(operand, problem, arrays.get(operand.name), tiles, add)
    return found


def _pointers(
    operand: Operand, problem: Problem, array: Array | None, tiles: Tiles, add: Callable[[Array], Buffer]
) -> dict[str, Parameter]:
    def pointer(dtype: Any, derive: Callable[[Array], Array] = lambda x: x) -> Buffer | Absent:
        return Absent(dtype) if array is None else add(derive(array))

    name, data = operand.name, pointer(operand.dtype or problem.dtype)
    if operand.is_large:
        examples = pointer(np.int32, lambda _: problem.examples_of(name))
        found: dict[str, Parameter] = {name: strided(data), f"{name}_examples": examples}
        if operand.dtype is np.bool_:
            found[f"{name}_tiles"] = strided(pointer(np.uint8, lambda x: _coverage(x, tiles)))
        return found
    if operand.axes in ("bt", "bs") and operand.dtype is np.int32:
        tile = tiles.queries if operand.axes == "bt" else tiles.keys
        stride = 0 if array is None else 2 * ceil_div(array.shape[1], tile)
        return {name: data, f"{name}_spans": Strided(pointer(np.int32, lambda x: _spans(x, tile)), batch=stride)}
    return {name: data}


def strided(buffer: Buffer | Absent) -> Strided:
    """A [batch, head, row, column] array, in which an axis of size 1 is broadcast."""
    shape = buffer.shape if isinstance(buffer, Buffer) else (1, 1, 1, 1)
    batch, head, row, column = (math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4))
    return Strided(buffer, batch=batch, head=head, row=row, column=column)


def _spans(values: Array, tile: int) -> Array:
    """[B, tiles, 2]."""
    batch, length = values.shape
    tiled = jnp.pad(values, ((0, 0), (0, -length % tile)), mode="edge").reshape(batch, ceil_div(length, tile), tile)
    return jnp.stack([tiled.min(axis=-1), tiled.max(axis=-1)], axis=-1)


def _coverage(mask: Array, tiles: Tiles) -> Array:
    """[B, N / packed heads, query tiles, key tiles], with the mask's size-1 axes kept."""
    window: tuple[int, ...] = (1, tiles.packed_heads, tiles.queries, tiles.keys)
    window = tuple(min(step, size) for step, size in zip(window, mask.shape, strict=True))
    codes = jnp.where(mask, jnp.uint8(1), jnp.uint8(2))
    codes = jnp.pad(codes, [(0, -size % step) for size, step in zip(mask.shape, window, strict=True)])
    tiled = codes.reshape(
        [part for size, step in zip(codes.shape, window, strict=True) for part in (size // step, step)]
    )
    return jax.lax.reduce_or(tiled, axes=(1, 3, 5, 7))
