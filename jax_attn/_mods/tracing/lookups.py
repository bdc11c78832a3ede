"""Recognises look-ups. `table[i, j]`, `table[i][j]` and `jnp.take` all become one table with an index for each axis."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_attn._mods.jaxprs import avals
from jax_attn._mods.tracing.hoisted import Hoisted, Scalar


@dataclass
class TableView:
    """A table that has been indexed along some axes. The look-up is put off, since more indices may follow."""

    table: Hoisted  # The same for all of a head's scores.
    shape: tuple[int, ...]  # The axes that have no index yet, give or take some of size 1.
    indices: dict[int, Scalar]  # By axis of the table. They are not yet clamped.
    fills: dict[int, float]  # For some of those axes, the value that an index out of range gives.
    resolved: "TracedValue | None" = None  # The result of the look-up, once something has needed it.

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype


TracedValue = Scalar | np.ndarray | TableView  # What a jaxpr's variable holds: see partial_eval.py.


def match_indexing(
    equation: JaxprEqn,
    inputs: list[TracedValue],
    elements_of: Callable[[TracedValue], np.ndarray],
    constant: Callable[[np.ndarray], Hoisted],
) -> TableView | None:
    """Returns the equation's result, if it takes one index along some axes of a table and all of the others."""
    if not inputs or not equation.outvars or not isinstance(view := inputs[0], TableView | Hoisted):
        return None
    params, out_aval = equation.params, avals(equation.outvars)[0]
    starts: dict[int, Scalar]
    match equation.primitive.name, view:
        case "squeeze" | "reshape" | "broadcast_in_dim", TableView():
            is_transposed = params.get("dimensions") and "new_sizes" in params
            is_same = _long_axes(out_aval.shape) == _long_axes(view.shape) and not is_transposed
            return replace(view, shape=out_aval.shape, resolved=None) if is_same else None
        case "slice", TableView() if not params["strides"]:
            starts = {axis: constant(np.array(at, np.int32)) for axis, at in enumerate(params["start_indices"])}
        case "dynamic_slice", TableView() | Hoisted(read="per_head"):
            starts = {axis: elements_of(index).item() for axis, index in enumerate(inputs[1:])}
        case "gather", TableView() | Hoisted(read="per_head") if avals(equation.invars)[1].ndim == 1:
            starts = dict(zip(params["dimension_numbers"].start_index_map, elements_of(inputs[1]), strict=True))
        case _:
            return None

    view = TableView(view, view.shape, {}, {}) if isinstance(view, Hoisted) else view
    sizes = params.get("slice_sizes", out_aval.shape)
    # Maps the view's axes to the table's. Along one of size 1, only a fill value could make an index matter.
    free = [axis for axis, size in enumerate(view.table.shape) if axis not in view.indices and size != 1]
    table_axis = dict(zip((axis for axis, size in enumerate(view.shape) if size != 1), free, strict=True))
    if not view.indices and view.shape == view.table.shape:
        table_axis = {axis: axis for axis in range(len(view.shape))}
    taken = {axis for axis in table_axis if sizes[axis] == 1 and axis in starts}
    fills = params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
    if 0 in view.shape or any(sizes[axis] != view.shape[axis] for axis in table_axis.keys() - taken):
        return None
    if fills and starts.keys() - taken:
        return None
    indices = view.indices | {table_axis[axis]: starts[axis] for axis in taken}
    fill_values = view.fills | {table_axis[axis]: params["fill_value"] for axis in taken if fills}
    return TableView(view.table, out_aval.shape, indices, fill_values)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
