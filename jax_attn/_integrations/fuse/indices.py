"""Describes where an array's elements are among the scores, whatever was transposed, reshaped or broadcast.

A score has one coordinate for each axis of the weights that enter the second product. An index into any other array is
written with digits of those coordinates. For example, if 8 heads are reshaped to [2, 4], then the new axes have the
indices `head // 4` and `head % 4`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# Special coordinates. The others are numbered by their axis of the weights, from 0.
KEY = -1  # What the second product sums over.
VALUE_FEATURE = -2
BUCKET = -3  # What a product with a one-hot array sums over.
FIRST_FEATURE = -4  # From here downwards, each product that may be of queries and keys has one for what it sums over.


class NotFusable(Exception):
    """Its message tells the user why a softmax stays as it was."""


class Digit(NamedTuple):
    """The number `coordinate // stride % size`. Its size is at least 2."""

    coordinate: int
    stride: int
    size: int


Digits = tuple[Digit, ...]  # The index along one axis, most significant digit first. An axis of size 1 has none.


def whole(coordinate: int, size: int) -> Digits:
    return (Digit(coordinate, 1, size),) if size > 1 else ()


def extent(digits: Iterable[Digit]) -> int:
    """How many values the index takes."""
    return math.prod(digit.size for digit in digits)


def has_key(digits: Iterable[Digit]) -> bool:
    return any(digit.coordinate == KEY for digit in digits)


def merged(digits: Iterable[Digit]) -> Digits:
    """Joins neighbouring digits of one coordinate, so that equal indices are written alike."""
    result: list[Digit] = []
    for digit in digits:
        if result and result[-1][:2] == (digit.coordinate, digit.stride * digit.size):
            digit = digit._replace(size=digit.size * result.pop().size)
        result.append(digit)
    return tuple(result)


def regroup(digits: Iterable[Digit], shape: Sequence[int]) -> list[Digits] | None:
    """Splits a flat index among the axes of `shape`. None if an axis ends within a digit that it does not divide."""
    remaining, axes = list(merged(digits)), []
    for size in reversed(shape):
        axis: list[Digit] = []
        while size > 1:
            digit = remaining.pop()
            if digit.size % size == 0 and digit.size > size:
                remaining.append(Digit(digit.coordinate, digit.stride * size, digit.size // size))
                digit = digit._replace(size=size)
            if size % digit.size:
                return None
            axis.insert(0, digit)
            size //= digit.size
        axes.append(tuple(axis))
    return axes[::-1]


class Atoms:
    """The digits that result when each coordinate is cut wherever any of the given digits begins or ends."""

    def __init__(self, digits: Iterable[Digit]) -> None:
        cuts: dict[int, set[int]] = defaultdict(set)
        for digit in digits:
            cuts[digit.coordinate] |= {digit.stride, digit.stride * digit.size}
        self._atoms: dict[int, list[Digit]] = {}
        for coordinate, strides in cuts.items():
            pairs = list(itertools.pairwise(sorted(strides, reverse=True)))
            if any(end % stride for end, stride in pairs):
                raise NotFusable("one axis is reshaped in two ways that do not fit together")
            self._atoms[coordinate] = [Digit(coordinate, stride, end // stride) for end, stride in pairs]

    def of(self, digits: Iterable[Digit]) -> Digits:
        return tuple(
            atom
            for digit in digits
            for atom in self._atoms[digit.coordinate]
            if digit.stride <= atom.stride < digit.stride * digit.size
        )

    def arrange(self, x: Array, source: Sequence[Digits], target: Sequence[Digits]) -> Array:
        """Moves `x` from the axes `source` to the axes `target`. An axis along which it does not vary has size 1."""
        present = self.of(itertools.chain(*source))
        axes = [atoms if set(atoms) & set(present) else () for atoms in map(self.of, target)]
        order = list(itertools.chain(*axes))
        x = x.reshape([atom.size for atom in present]).transpose([present.index(a) for a in order if a in present])
        if len(order) > len(present):
            x = x.reshape([atom.size if atom in present else 1 for atom in order])
            x = jnp.broadcast_to(x, [atom.size for atom in order])
        return x.reshape([extent(atoms) for atoms in axes])
