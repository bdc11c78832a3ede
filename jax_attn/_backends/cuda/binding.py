"""Turns a call's options into a kernel's constants and parameters, by the same rules for every option.

| In Python                           | In the kernel                                                              |
|-------------------------------------|----------------------------------------------------------------------------|
| The class `SoftCap`                 | `Options::kSoftCap`, true if the call has one                              |
| A constant or a small operand `x`   | `p.x`                                                                      |
| An int32 operand for each token     | Also `p.x_min_max`: its minimum and maximum in each tile                   |
| An operand for each score           | `p.x` with strides, `p.x_examples`, and its shape's traits in `Options::X` |
| The same, if boolean                | `p.x` as bits, `p.x_examples`, and `p.x_tiles`: each tile's `Coverage`     |
| A `score_mod` or a `mask_mod`       | C++ and operands from mods.py; for a `mask_mod` also `p.mask_mod_tiles`    |

A decoding kernel summarises the tiles itself (`Tiles.summarises_masks`), and reads no `p.x_min_max` or `p.x_tiles`.
Each such `p.x` is then a `SmallArray`, so that XLA prepares them all, and whatever computes them, in one launch.

An option that the call lacks gets null pointers and defaults, so that code which `if constexpr` discards compiles.
"""

import math
from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._backends.cuda import mask_summaries, mods
from jax_attn._backends.cuda.parameters import Arguments, Buffer, NullPointer, SmallArray, Strided
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._backends.kernel_options import ATTENTION_OPTIONS
from jax_attn._mods.options import MaskMod
from jax_attn._problem import Arrays, Operand, Problem
from jax_attn._problem.masks import KEY_SEGMENTS, QUERY_SEGMENTS, Segments
from jax_attn._problem.option import ScoreChange

# Sorted, because the order of a kernel's parameters affects its machine code.
_OPTIONS = sorted(ATTENTION_OPTIONS, key=lambda option: option.__name__)
_OPERANDS = [operand for kind in _OPTIONS for operand in kind.operands]
RESULTS = [result for kind in _OPTIONS for result in kind.results]


def flags(problem: Problem) -> dict[str, object]:
    """The members of the kernel's `Options` that follow from the call's options."""
    config = problem.config
    found: dict[str, object] = {kind.__name__: config.find(kind) is not None for kind in _OPTIONS}
    found["additive"] = is_additive(problem)
    found["has_derivative"] = has_derivative(problem)
    for operand in (each for each in _OPERANDS if each.is_large and each.dtype is not np.bool_):
        queries, keys = problem.shapes[operand].shape[-2:] if operand in problem.shapes else (1, 1)
        found[operand.name] = {"per_query": queries > 1, "per_key": keys > 1, "paired": keys % 2 == 0}
    return found


def is_additive(problem: Problem) -> bool:
    return any(change.is_additive for change in problem.config.find_all(ScoreChange))


def has_derivative(problem: Problem) -> bool:
    return any(change.has_derivative for change in problem.config.find_all(ScoreChange))


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, plan: Plan) -> Arguments:
    """The fields of the kernel's `Parameters` that hold the options' constants and operands."""
    found: Arguments = {}
    for option in (*(kind() for kind in _OPTIONS), *problem.config.options):
        found |= option.constants()
    for operand in _OPERANDS:
        found |= _operand_parameters(operand, problem, arrays.get(operand), tiles, plan)
    coverage = plan.input(mods.coverage(problem, arrays, tiles)) if problem.config.find(MaskMod) else None
    found["mask_mod_tiles"] = strided(coverage or NullPointer(np.uint8))
    return found | {"segment_tile_ranges": _segment_tile_ranges(problem, arrays, tiles, plan)}


def _segment_tile_ranges(problem: Problem, arrays: Arrays, tiles: Tiles, plan: Plan) -> Strided:
    """A block skips 32 empty tiles with each load. In a long row of documents, it must be told where to begin."""
    counts = (tiles.query_tiles(problem), tiles.key_tiles(problem))
    if not problem.config.find(Segments) or tiles.summarises_masks or min(counts) == 1 or max(counts) <= 64:
        return Strided(NullPointer(np.int32, is_input=True), batch=0, first_key_tile=0)
    ranges = mask_summaries.overlapping_tiles(arrays[QUERY_SEGMENTS], arrays[KEY_SEGMENTS], tiles)
    return Strided(plan.input(ranges), batch=2 * sum(counts), first_key_tile=counts[0])


def _operand_parameters(operand: Operand, problem: Problem, x: Array | None, tiles: Tiles, plan: Plan) -> Arguments:
    def pointer(dtype: DTypeLike, derive: Callable[[Array], Array] = lambda x: x) -> Buffer | NullPointer:
        return NullPointer(dtype) if x is None else plan.input(derive(x))

    name, dtype = operand.name, operand.dtype or problem.dtype
    if operand.is_large:
        examples = NullPointer(np.int32) if x is None else SmallArray(problem.examples_of(operand))
        found: Arguments = {f"{name}_examples": examples}
        if dtype is not np.bool_:
            return found | {name: strided(pointer(dtype))}
        if x is not None and tiles.summarises_masks:
            words = mask_summaries.pack_bits(x, tiles)
            packed = SmallArray(words, strides=_strides(words.shape))
            return found | {name: packed, f"{name}_tiles": strided(NullPointer(np.uint8))}
        return found | {
            name: strided(pointer(np.uint32, lambda x: mask_summaries.pack_bits(x, tiles))),
            f"{name}_tiles": strided(pointer(np.uint8, lambda x: mask_summaries.coverage(x, tiles))),
        }
    if operand.axes in ("bt", "bs") and dtype is np.int32:
        if x is not None and tiles.summarises_masks:
            return {name: SmallArray(x), f"{name}_min_max": Strided(NullPointer(np.int32), batch=0)}
        tile = tiles.positions if operand.axes == "bt" else tiles.keys
        stride = 0 if x is None else 2 * ceil_div(x.shape[1], tile)
        min_max = pointer(np.int32, lambda x: mask_summaries.tile_min_max(x, tile))
        return {name: pointer(dtype), f"{name}_min_max": Strided(min_max, batch=stride)}
    return {name: SmallArray(x) if x is not None and operand.axes in ("b", "bn") else pointer(dtype)}


def strided(buffer: Buffer | NullPointer) -> Strided:
    return Strided(buffer, **_strides(buffer.shape if isinstance(buffer, Buffer) else (1, 1, 1, 1)))


def _strides(shape: tuple[int, ...]) -> dict[str, int]:
    """The strides of a [batch, head, row, column, ...] array. An axis of size 1 gets stride 0, to broadcast it."""
    names = ("batch", "head", "row", "column")
    return {name: math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis, name in enumerate(names)}
