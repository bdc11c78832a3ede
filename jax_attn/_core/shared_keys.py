"""Keys and values that several examples share. Kernels read them in place, but two things are left to do here.

Where nothing else tells those examples apart, they become more query heads of the same key head. The kernels' pack-GQA
then reads each key once for all of them, and sums its gradient as it goes.

Otherwise some kernels write each example's gradient, to be summed afterwards. So that those take little memory, their
backward pass goes through the examples a few at a time.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._problem import Arrays, Config, Operand, Pass, Runner, Shapes
from jax_attn._problem.config import batch_labels
from jax_attn._problem.operands import KEY, QUERY, VALUE, accumulation_dtype, sum_to
from jax_attn._problem.passes import BACKWARD, ForwardPass
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Storage

_SHORT = 64  # With more queries than this, a forward kernel's tiles are full, and packing would be a needless copy.
_SMALL = 2**21  # Per-example gradients of up to this many elements are never worth a loop.


def run_packed(inner: Runner, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
    packing = Packing.create(config, arrays, pass_)
    results = inner(config, pass_, packing.pack(arrays))
    return {each: packing.unpack(each, results[each], arrays.get(each.wrt)) for each in pass_.results(config)}


def describe(config: Config, shapes: Shapes) -> list[str]:
    sizes, packed = config.sizes(shapes), Packing.create(config, shapes, BACKWARD).labels
    lines: list[str] = []
    if config.find(Storage):
        return lines
    if packed:
        examples = math.prod(sizes[label] for label in packed)
        lines.append(f"{examples} examples share keys and values, and count as more query heads")
    if set(_sharing_labels(config, shapes)) - set(packed):
        lines.append("examples read shared keys or values in place")
    return lines


@dataclass(frozen=True)
class Packing:
    """Turns batch axes that share keys into more query heads of each key head. Those axes are left with size 1."""

    config: Config
    sizes: dict[str, int]
    labels: tuple[str, ...]  # Of the batch axes to move.

    @classmethod
    def create(cls, config: Config, shapes: Shapes, pass_: Pass) -> "Packing":
        sizes = config.sizes(shapes)
        beside_queries = (operand for operand in config.operands if not operand.axes.startswith("btn"))
        others = {operand: config.sizes_of(operand, shapes[operand].shape) for operand in beside_queries}
        # A small operand with heads is rearranged as the query is. The others must stay as they are.
        fixed = [own for operand, own in others.items() if operand.is_large or operand.is_table or "n" not in own]
        is_long = isinstance(sizes["t"], int) and sizes["t"] > _SHORT
        if (
            (isinstance(pass_, ForwardPass) and is_long)
            or config.find(Storage)
            or config.find(ChosenKeys)
            or any(own.get("n", 1) != 1 for own in fixed)
        ):
            return cls(config, sizes, ())
        labels = (label for label in _batch_labels(sizes) if all(own[label] == 1 for own in fixed))
        return cls(config, sizes, tuple(labels))

    def pack(self, arrays: Arrays) -> Arrays:
        return {operand: self._pack(operand, x) if self._moves(operand, x) else x for operand, x in arrays.items()}

    def unpack(self, operand: Operand, x: Array, primal: Array | None) -> Array:
        """Undoes `pack` for a result. If it is a gradient, `primal` is the unpacked array that it belongs to."""
        if not self._moves(operand, x):
            return x
        own = self.config.sizes_of(operand, x.shape)
        moved, heads = self._axes(own)
        group = self.sizes["n"] // self.sizes["k"]
        x = x.squeeze(moved)
        at = heads - len(moved)
        x = x.reshape(*x.shape[:at], self.sizes["k"], *map(self.sizes.get, self.labels), group, *x.shape[at + 1 :])
        x = jnp.moveaxis(x, range(at + 1, heads + 1), moved).reshape(self._whole(own))
        return x if primal is None else sum_to(x, primal.shape).astype(primal.dtype)

    def _pack(self, operand: Operand, x: Array) -> Array:
        own = self.config.sizes_of(operand, x.shape)
        moved, heads = self._axes(own)
        x = jnp.broadcast_to(x, self._whole(own))
        x = x.reshape(*x.shape[:heads], self.sizes["k"], self.sizes["n"] // self.sizes["k"], *x.shape[heads + 1 :])
        x = jnp.moveaxis(x, moved, range(heads + 1 - len(moved), heads + 1))
        all_heads = math.prod(self.sizes[label] for label in (*self.labels, "n"))
        return x.reshape(tuple((own | dict.fromkeys(self.labels, 1) | {"n": all_heads}).values()))

    def _moves(self, operand: Operand, x: Array) -> bool:
        own = self.config.sizes_of(operand, x.shape)
        return bool(self.labels) and "n" in own and any(own[label] != 1 for label in (*self.labels, "n"))

    def _axes(self, own: dict[str, int]) -> tuple[list[int], int]:
        return [list(own).index(label) for label in self.labels], list(own).index("n")

    def _whole(self, own: dict[str, int]) -> tuple[int, ...]:
        return tuple((own | {label: self.sizes[label] for label in (*self.labels, "n")}).values())


def _batch_labels(sizes: dict[str, int]) -> list[str]:
    """The labels of the batch axes that are longer than 1."""
    return [label for label in batch_labels(len(sizes)) if sizes.get(label, 1) != 1]


def _sharing_labels(config: Config, shapes: Shapes) -> list[str]:
    """The labels of the batch axes along which the keys or the values are shared."""
    inputs = [config.sizes_of(operand, shapes[operand].shape) for operand in (KEY, VALUE)]
    return [label for label in _batch_labels(config.sizes(shapes)) if any(own[label] == 1 for own in inputs)]


def run_in_groups(inner: Runner, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
    """The backward pass, over so few examples at a time that their keys' gradients are no larger than the query."""
    sizes = config.sizes(arrays)
    groups = {label: _group_size(config, arrays, sizes[label]) for label in _sharing_labels(config, arrays)}
    label, group = next(((label, size) for label, size in groups.items() if size != sizes[label]), (None, 0))
    if label is None:
        return inner(config, pass_, arrays)

    def window(operand: Operand, x: Array, number: Array) -> tuple[Array | int, int, int]:
        axis = config.axis_labels(operand, x.ndim).index(label)
        return (0, 1, axis) if x.shape[axis] == 1 else (number * group, group, axis)

    def add_group(number: Array, totals: Arrays) -> Arrays:
        some = {operand: lax.dynamic_slice_in_dim(x, *window(operand, x, number)) for operand, x in arrays.items()}
        for operand, part in run_in_groups(inner, config, pass_, some).items():
            first, size, axis = window(operand, totals[operand], number)
            part = lax.dynamic_slice_in_dim(totals[operand], first, size, axis) + part.astype(totals[operand].dtype)
            totals[operand] = lax.dynamic_update_slice_in_dim(totals[operand], part, first, axis)
        return totals

    operands = {operand: arrays[operand.wrt] for operand in pass_.results(config)}
    zeros = {operand: jnp.zeros(x.shape, accumulation_dtype(x.dtype)) for operand, x in operands.items()}
    totals = lax.fori_loop(0, sizes[label] // group, add_group, zeros)
    return {operand: totals[operand].astype(x.dtype) for operand, x in operands.items()}


def _group_size(config: Config, shapes: Shapes, examples: int) -> int:
    """How many of the `examples` to run at once. It divides their number."""
    expanded = sum(math.prod(config.full_shape(operand, shapes)) for operand in (KEY, VALUE)) // 2
    query = math.prod(shapes[QUERY].shape)
    if jax.export.is_symbolic_dim(expanded * query):
        return 1
    most = max(1, min(examples, examples * max(query, _SMALL) // expanded))
    return max(size for size in range(1, most + 1) if examples % size == 0)
