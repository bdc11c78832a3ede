"""Recognises look-ups. `table[i, j]`, `table[i][j]` and `jnp.take` all become one table with an index for each axis."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_attn._mods.program.builder import Equation
from jax_attn._mods.tracing.outside import Outside


@dataclass
class View:
    table: Outside  # The same for all of a head's scores.
    shape: tuple[int, ...]  # The axes that have no index yet, but for some of size 1.
    indices: dict[int, Any]  # Scalars, by axis of the table. Each is still to be clamped.
    fills: dict[int, Any]  # For some of those axes, what an index out of range gives instead.
    found: Any = None  # Its value, once that has been needed.

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype


def indexed(
    equation: Equation, inputs: list[Any], elements_of: Callable[[Any], np.ndarray], constant: Callable[..., Any]
) -> View | None:
    """The equation's result, if it takes one index along some axes of a table and all of the others."""
    view, params = inputs[0] if inputs else None, equation.params
    match equation.primitive.name, view:
        case "squeeze" | "reshape" | "broadcast_in_dim", View():
            shape = equation.outvars[0].aval.shape
            is_same = _long_axes(shape) == _long_axes(view.shape) and not (
                params.get("dimensions") and "new_sizes" in params
            )
            return replace(view, shape=shape, found=None) if is_same else None
        case "slice", View() if not params["strides"]:
            sizes = equation.outvars[0].aval.shape
            starts = {axis: constant(np.array(at, np.int32)) for axis, at in enumerate(params["start_indices"])}
        case "dynamic_slice", View() | Outside(side="per_head"):
            sizes = params["slice_sizes"]
            starts = {axis: elements_of(index)[()] for axis, index in enumerate(inputs[1:])}
        case "gather", View() | Outside(side="per_head") if equation.invars[1].aval.ndim == 1:
            sizes = params["slice_sizes"]
            starts = dict(zip(params["dimension_numbers"].start_index_map, elements_of(inputs[1]), strict=True))
        case _:
            return None

    if isinstance(view, Outside):
        view = View(view, view.shape, {}, {})
    # Which axis of the table each one of the view is. Along one of size 1, only a fill could make an index matter.
    free = [axis for axis, size in enumerate(view.table.shape) if axis not in view.indices and size != 1]
    own = dict(zip((axis for axis, size in enumerate(view.shape) if size != 1), free, strict=True))
    own = own if view.indices or view.shape != view.table.shape else {axis: axis for axis in range(len(view.shape))}
    taken = {axis for axis in own if sizes[axis] == 1 and axis in starts}
    fills = params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
    if 0 in view.shape or any(sizes[axis] != view.shape[axis] for axis in own.keys() - taken):
        return None
    if fills and starts.keys() - taken:
        return None
    return View(
        view.table,
        equation.outvars[0].aval.shape,
        view.indices | {own[axis]: starts[axis] for axis in taken},
        view.fills | {own[axis]: params["fill_value"] for axis in taken if fills},
    )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
