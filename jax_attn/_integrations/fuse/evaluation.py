"""Computes expressions: as arrays with the axes of the scores, or for a single score, as a mod needs them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._integrations.fuse.axes import CallAxes
from jax_attn._integrations.fuse.expressions import LAX_FUNCTIONS, Node, walk
from jax_attn._integrations.fuse.indices import Digits, extent, merged
from jax_attn._problem import meshes

Slots = Mapping[int, Array]  # The program's arrays that the expressions read.


def slots_of(*roots: Node) -> list[int]:
    return sorted({x.slot for x in walk(*roots) if x.operation in ("array", "lookup")})


def evaluate(root: Node, slots: Slots, known: Callable[[Node], Array | None]) -> Array:
    """`known` gives the value of each position and array, and may give that of any other node."""

    @functools.cache
    def value(node: Node) -> Array:
        if (result := known(node)) is not None:
            return result
        if node.operation == "constant":
            return node.number  # type: ignore[return-value]
        inputs = list(map(value, node.inputs))
        if node.operation == "cast":
            return lax.convert_element_type(inputs[0], node.dtype)
        if node.operation == "lookup":
            slot, mode, fill = node.detail
            entry = slots[slot].at[tuple(inputs)]
            return entry.get(mode=mode, fill_value=fill and fill.number.item(), wrap_negative_indices=False)
        if node.operation in ("select", "clamp"):
            inputs = jnp.broadcast_arrays(*inputs)
        return (lax.select if node.operation == "select" else LAX_FUNCTIONS[node.operation])(*inputs, *node.detail)

    return jnp.asarray(value(root))


def read_array(array: Node, slots: Slots, axes: CallAxes, target: Sequence[Digits]) -> Array:
    """Returns the part of the program's array that an "array" node covers, with the axes `target`."""
    slot, source = array.detail
    x, sizes = slots[slot], tuple(map(extent, source))
    if all(start.number is not None for start in array.inputs):
        # Within one part of a concatenation, the index may run past the array. What is read there is not selected.
        firsts = (int(start.number or 0) for start in array.inputs)
        edges = [(-first, first + size - whole, 0) for first, size, whole in zip(firsts, sizes, x.shape, strict=True)]
        x = lax.pad(x, np.zeros((), x.dtype), edges) if any(map(any, edges)) else x
    else:
        starts = (evaluate(start, slots, functools.partial(_read_scalar, slots, axes)) for start in array.inputs)
        x = lax.dynamic_slice(x, meshes.varying_alike(list(starts)), sizes)
    return axes.atoms.arrange(x, source, target)


def _read_scalar(slots: Slots, axes: CallAxes, node: Node) -> Array | None:
    return read_array(node, slots, axes, []) if node.operation == "array" else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operands:
    """The arrays and positions that some expressions read. Each has the axes of the scores, or size 1 there."""

    arrays: list[Array]
    nodes: tuple[Node, ...] = field(metadata={"static": True})
    axes: CallAxes = field(metadata={"static": True})

    @classmethod
    def read(cls, roots: Iterable[Node], slots: Slots, axes: CallAxes) -> "Operands":
        def read(node: Node) -> Array:
            if node.operation == "array":
                return read_array(node, slots, axes, axes.of_scores)
            return axes.atoms.arrange(jnp.arange(extent(node.detail), dtype=np.int32), [node.detail], axes.of_scores)

        nodes = tuple(x for x in walk(*roots) if x.operation in ("array", "position"))
        return cls(list(map(read, nodes)), nodes, axes)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates expressions within one call, whose scores are [batch, heads, query, key]."""

    operands: Operands
    slots: Slots
    builds_arrays: bool = False  # Whether to compute masks and biases beforehand, since kernels lack an operation.

    @property
    def axes(self) -> CallAxes:
        return self.operands.axes

    def is_dense(self, node: Node) -> bool:
        """Whether an expression takes memory for each query and key in any case."""
        return self.axes.mixes_tokens(node) if self.builds_arrays else self.axes.is_dense(node)

    def array(self, node: Node) -> Array:
        known = dict(zip(self.operands.nodes, self.operands.arrays, strict=True))
        result = evaluate(node, self.slots, known.get)
        return result if result.ndim else result.reshape(1, 1, 1, 1)

    def function(self, root: Node, score: Node | None = None) -> Callable[..., Array]:
        """Returns `root` as a `mask_mod`, or as a `score_mod` that is given the value of the node `score`."""
        positions = {merged(self.axes.query): 2, merged(self.axes.key): 3}
        tables: dict[Node, Array] = {}
        stack = [root]
        while stack:
            node = stack.pop()
            if node is score or node in tables or (node.operation == "position" and merged(node.detail) in positions):
                continue
            if node.operation in ("array", "position") or (not node.has_product and self.is_dense(node)):
                tables[node] = self.array(node)
            else:
                stack += node.inputs

        def mod(*arguments: Array) -> Array:
            index = arguments[-4:]

            def known(node: Node) -> Array | None:
                if node is score:
                    return arguments[0].astype(node.dtype)
                if node in tables:
                    at = tuple(i for i, size in zip(index, tables[node].shape, strict=True) if size > 1)
                    return squeezed[node][at]
                return index[positions[merged(node.detail)]] if node.operation == "position" else None

            return evaluate(root, self.slots, known)

        squeezed = {node: table.squeeze() for node, table in tables.items()}
        return mod
