"""Everything about a call that is known while tracing, apart from shapes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._problem.derivatives import TANGENT_RESULTS, Tangents
from jax_attn._problem.grid import Grid
from jax_attn._problem.layout import Layout
from jax_attn._problem.operands import (
    INPUTS,
    KEY,
    LOG_SUM_EXP,
    OUTPUT_PARTS,
    QUERY,
    REMAINDER,
    RESULTS,
    VALUE,
    Arrays,
    Operand,
    Shapes,
    accumulation_dtype,
)
from jax_attn._problem.option import Block, Mask, Option, RowGradient
from jax_attn._problem.positions import OFFSETS, Offsets, Placement
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.storage import Ragged, Storage
from jax_attn._problem.tuning import Winner

OptionT = TypeVar("OptionT", bound=Option)


@dataclass(frozen=True)
class Config:
    options: tuple[Option, ...] = ()
    layout: Layout = Layout.BATCH_MAJOR
    reproducible: bool = False
    precise_gradients: bool = False  # Whether derivatives get the output's remainder. Only 16-bit calls have one.
    upcast_from: np.dtype | None = None  # The caller's dtype, in the float32 passes of a precise second derivative.
    has_all_keys: bool = True  # False if other devices hold some of each row's keys, which the output counts too.
    precision: str | None = None  # `jax.default_matmul_precision` where the call was traced.
    implementation: str | None = None
    arch: str | None = None  # The GPU to compile for, when it is not the one present.
    is_lowered_by_xla: bool = False  # On Auto mesh axes, one device's pass is lowered only while XLA compiles.
    # The tuning file's entries are read while tracing, so that they are part of every compilation cache's key.
    winners: tuple[Winner, ...] = ()
    watcher: Callable[..., None] | None = None  # `tune` sets it, to be told of each device's `Problem` and pass.

    def find_all(self, option_type: type[OptionT]) -> list[OptionT]:
        return [option for option in self.options if isinstance(option, option_type)]

    def find(self, option_type: type[OptionT]) -> OptionT | None:
        return next(iter(self.find_all(option_type)), None)

    def filter_options(self, is_kept: Callable[[Option], bool]) -> "Config":
        """Drops the other options, and the tangents of their operands."""
        dropped = {operand for option in self.options if not is_kept(option) for operand in option.operands}

        def prune(option: Option) -> Option:
            kept = tuple(operand for operand in option.operands if operand.primal not in dropped)
            return replace(option, operands=kept) if isinstance(option, Tangents) else option

        return replace(self, options=tuple(prune(option) for option in self.options if is_kept(option)))

    def without(self, *option_types: type[Option]) -> "Config":
        return self.filter_options(lambda option: not isinstance(option, option_types))

    def for_differentiation(self) -> "Config":
        """The config of a forward pass that is being differentiated: with precise gradients, it keeps the remainder."""
        if not self.precise_gradients or self.find(OutputRemainder):
            return self
        return replace(self, options=(*self.options, OutputRemainder()))

    def for_derivative_kernels(self) -> "Config":
        """Drops what concerns only the forward pass."""
        return replace(self.filter_options(lambda option: not option.is_forward_only), precise_gradients=False)

    @property
    def directions(self) -> list[Tangents]:
        return self.find_all(Tangents)

    @property
    def needs_positions(self) -> bool:
        return any(option.needs_positions for option in self.options)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return INPUTS + tuple(operand for option in self.options for operand in option.operands)

    @functools.cached_property
    def operands_by_name(self) -> dict[str, Operand]:
        """The programs of users' functions refer to operands by their names."""
        return {operand.name: operand for operand in self.operands}

    @property
    def results(self) -> tuple[Operand, ...]:
        """What the forward pass returns."""
        return RESULTS + tuple(result for option in self.options for result in option.results)

    def result_dtype(self, result: Operand, input_dtype: DTypeLike) -> np.dtype:
        if result in OUTPUT_PARTS or result.dtype is np.int32:
            return np.dtype(result.dtype or input_dtype)
        return accumulation_dtype(input_dtype)

    def gradients_from_rows(self, shapes: Shapes) -> dict[Operand, RowGradient]:
        return {wrt: how for option in self.options for wrt, how in option.gradients_from_rows(shapes).items()}

    def select(self, arrays: Arrays) -> Arrays:
        """Drops the arrays that belong to options which this call does not have."""
        known = {*self.operands, *self.results, *TANGENT_RESULTS, LOG_SUM_EXP, REMAINDER}
        return {operand: x for operand, x in arrays.items() if operand.wrt in known}

    def axes_of(self, operand: Operand) -> str:
        """Its axis letters in this call. The layout applies to the arrays that have a head dim, or lists of keys."""
        axes = operand.axes
        if axes[-1] in "dvuc":
            axes = "".join(self.layout.ordered(*axes[:3])) + axes[3]
        for option in self.find_all(Storage) if operand.is_keyed else ():
            axes = option.stored_axes(axes)
        return axes

    def axis_labels(self, operand: Operand, ndim: int) -> tuple[str, ...]:
        """One label for each axis: the letters of `axes_of`, with the batch axes numbered "b0", "b1" and so on."""
        before, after = self.axes_of(operand).split("b")
        return (*before, *batch_labels(ndim - len(before) - len(after)), *after)

    def axis_of(self, operand: Operand, letter: str) -> int:
        """The index of an axis, or of the first batch axis. It is negative after the batch axes, to suit any rank."""
        axes = self.axes_of(operand)
        at = axes.index(letter)
        return at if at <= axes.index("b") else at - len(axes)

    def sizes_of(self, operand: Operand, shape: tuple[int, ...]) -> dict[str, int]:
        """One array's size along each of its axis labels."""
        return dict(zip(self.axis_labels(operand, len(shape)), shape, strict=True))

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The call's size along each axis label."""
        value, key, query = (self.sizes_of(operand, shapes[operand].shape) for operand in (VALUE, KEY, QUERY))
        return functools.reduce(dict.__or__, (option.sizes(shapes) for option in self.options), value | key | query)

    def full_shape(self, operand: Operand, shapes: Shapes) -> tuple[int, ...]:
        """The shape that an array has if none of its axes is shared."""
        sizes = self.sizes(shapes)
        if self.find(Ragged) and operand in self.results:
            sizes |= self.sizes_of(QUERY, shapes[QUERY].shape)
        if operand.is_table:
            sizes = self.sizes_of(operand, shapes[operand].shape) | sizes
        ndim = len(shapes[QUERY].shape) + len(self.axes_of(operand)) - 4
        return tuple(sizes[label] for label in self.axis_labels(operand, ndim))

    def grid(self, arrays: Arrays, first_queries: Array, first_keys: Array, tile: tuple[int, int] = (1, 1)) -> Grid:
        """The grid of the tiles that begin at these indices. `arrays` hold exactly those tiles' queries and keys."""
        rank = arrays[QUERY].ndim

        def with_score_axes(operand: Operand) -> Array:
            missing = [at for at, letter in enumerate("nts", -3) if letter not in operand.axes]
            return jnp.expand_dims(arrays[operand], () if operand.is_table else missing)

        options = self.without(Tangents).options
        operands = {operand: with_score_axes(operand) for option in options for operand in option.operands}
        first_queries = jnp.expand_dims(first_queries, (*range(rank - 2), -1))
        first_keys = jnp.expand_dims(first_keys, range(rank - 1))
        return Grid(operands, first_queries, first_keys, accumulation_dtype(arrays[QUERY].dtype), tile)

    def visible(self, grid: Grid) -> Array:
        """The conjunction of all the masks."""
        everything = jnp.ones((1,) * grid.first_keys.ndim, bool)
        return functools.reduce(jnp.logical_and, (mask.visible(grid) for mask in self.find_all(Mask)), everything)

    def at_block(self, arrays: Arrays, first_query: Array | int, first_key: Array | int) -> tuple["Config", Arrays]:
        """Makes a block of the score matrix a call of its own. `arrays` are already cut to that block."""
        config, sizes = self, self.sizes(arrays)
        if self.needs_positions and not self.find(Placement):
            config = replace(self, options=(*self.options, Offsets()))
            arrays = arrays | {OFFSETS: jnp.zeros((1,) * (arrays[QUERY].ndim - 3), np.int32)}
        for option in config.options:
            arrays = arrays | option.at_block(arrays, Block(first_query, first_key, sizes["t"], sizes["s"]))
        return config, arrays


def batch_labels(rank: int) -> list[str]:
    """The axis labels of so many batch axes."""
    return [f"b{axis}" for axis in range(rank)]
