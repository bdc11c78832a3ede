"""Everything about a call that is known while tracing, apart from shapes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import (
    INPUTS,
    LOG_SUM_EXP,
    REMAINDER,
    RESULTS,
    TANGENT_RESULTS,
    Arrays,
    Operand,
    Types,
    accumulation_dtype,
)
from jax_attn._problem.option import Block, Mask, Option
from jax_attn._problem.positions import Offsets, Placement
from jax_attn._problem.rows import Rows
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.storage import Ragged, Storage
from jax_attn._problem.tangents import Tangents, primal_of
from jax_attn._problem.tuning import Winner

Kind = TypeVar("Kind", bound=Option)


@dataclass(frozen=True)
class Config:
    options: tuple[Option, ...] = ()
    time_major: bool = False
    reproducible: bool = False
    precise_gradients: bool = False  # Whether derivatives get the output's remainder. Only 16-bit calls have one.
    widened_from: np.dtype | None = None  # The caller's dtype, in the float32 passes of a precise second derivative.
    has_all_keys: bool = True  # Otherwise other devices have some of a row's, and the output counts those too.
    precision: str | None = None  # `jax.default_matmul_precision` where the call was traced.
    implementation: str | None = None
    arch: str | None = None  # The GPU to compile for, when it is not the one present.
    is_lowered_by_xla: bool = False  # On Auto axes, one device's pass is lowered only while XLA compiles.
    # From the tuning file. They are read while tracing, so that every cache of programs tells them apart.
    winners: tuple[Winner, ...] = ()
    watcher: Callable[..., None] | None = None  # Tells `tune` of each device's `Problem`, and the pass's outputs.

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [option for option in self.options if isinstance(option, kind)]

    def find(self, kind: type[Kind]) -> Kind | None:
        return next(iter(self.every(kind)), None)

    def keeping(self, is_kept: Callable[[Option], bool]) -> "Config":
        """The tangents of an option's operands go with it."""
        lost = {operand.name for option in self.options if not is_kept(option) for operand in option.operands}

        def pruned(option: Option) -> Option:
            kept = tuple(operand for operand in option.operands if primal_of(operand.name) not in lost)
            return replace(option, operands=kept) if isinstance(option, Tangents) else option

        return replace(self, options=tuple(pruned(option) for option in self.options if is_kept(option)))

    def without_tangents(self) -> "Config":
        return self.keeping(lambda option: not isinstance(option, Tangents))

    def for_differentiation(self) -> "Config":
        """That of a forward pass whose results a derivative will take."""
        if not self.precise_gradients or self.find(OutputRemainder):
            return self
        return replace(self, options=(*self.options, OutputRemainder()))

    def without_remainder(self) -> "Config":
        return self.keeping(lambda option: not isinstance(option, OutputRemainder))

    def for_derivative_kernels(self) -> "Config":
        """Without what concerns only the forward pass."""
        return replace(self.keeping(lambda option: not option.is_forward_only), precise_gradients=False)

    @property
    def directions(self) -> int:
        return len(self.every(Tangents))

    @property
    def needs_positions(self) -> bool:
        return any(option.needs_positions for option in self.options)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return INPUTS + tuple(operand for option in self.options for operand in option.operands)

    @property
    def results(self) -> tuple[Operand, ...]:
        """Of the forward pass."""
        return RESULTS + tuple(result for option in self.options for result in option.results)

    def result_dtype(self, name: str, input_dtype: DTypeLike) -> np.dtype:
        narrow = {"output": input_dtype, REMAINDER.name: REMAINDER.dtype}.get(name)
        return accumulation_dtype(input_dtype) if narrow is None else np.dtype(narrow)

    def gradients_from_rows(self, types: Types) -> dict[str, Callable[[Rows], Array]]:
        return {name: how for option in self.options for name, how in option.gradients_from_rows(types).items()}

    def operand(self, name: str) -> Operand:
        """The operand or result `name`, or the one whose gradient that is."""
        return self._by_name[name.removeprefix("d_")]

    @functools.cached_property
    def _by_name(self) -> dict[str, Operand]:
        of_derivatives = (*TANGENT_RESULTS, LOG_SUM_EXP, REMAINDER)
        return {operand.name: operand for operand in (*self.operands, *self.results, *of_derivatives)}

    def own(self, arrays: Arrays) -> Arrays:
        """Without those of options that this call lacks."""
        return {name: x for name, x in arrays.items() if name.removeprefix("d_") in self._by_name}

    def axes_of(self, name: str) -> str:
        """Only the arrays that have a head dim are ever time-major."""
        axes = self.operand(name).axes
        axes = axes[1] + "b" + axes[2:] if self.time_major and axes[-1] in "dvu" else axes
        for option in self.every(Storage) if "k" in axes else ():
            axes = option.stored_axes(axes)
        return axes

    def labels_of(self, name: str, ndim: int) -> tuple[str, ...]:
        """One label an axis: the letters of `axes_of`, with the batch axes spelled out as "b0", "b1" and so on."""
        before, after = self.axes_of(name).split("b")
        return (*before, *(f"b{axis}" for axis in range(ndim - len(before) - len(after))), *after)

    def axis_of(self, name: str, letter: str) -> int:
        """Where an array has the axis `letter`, or its first batch axis, however many of those there are."""
        axes = self.axes_of(name)
        at = axes.index(letter)
        return at if at <= axes.index("b") else at - len(axes)

    def sizes_in(self, name: str, shape: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(self.labels_of(name, len(shape)), shape, strict=True))

    def sizes(self, types: Types) -> dict[str, int]:
        """The call's size along each label."""
        value, key, query = (self.sizes_in(name, types[name].shape) for name in ("value", "key", "query"))
        return functools.reduce(dict.__or__, (each.sizes(types) for each in self.every(Storage)), value | key | query)

    def full_shape(self, name: str, types: Types) -> tuple[int, ...]:
        """That of the array `name` where nothing is shared."""
        sizes = self.sizes(types)
        if self.find(Ragged) and self.operand(name) in self.results:
            sizes |= self.sizes_in("query", types["query"].shape)
        if self.operand(name).is_table:
            sizes = self.sizes_in(name, types[name].shape) | sizes
        ndim = types["query"].ndim + len(self.axes_of(name)) - 4
        return tuple(sizes[label] for label in self.labels_of(name, ndim))

    def grid(self, arrays: Arrays, first_queries: Array, first_keys: Array, tile: tuple[int, int] = (1, 1)) -> Grid:
        """The tiles that begin at these indices. `arrays` hold just their queries and keys."""
        rank = arrays["query"].ndim

        def laid_out(operand: Operand) -> Array:
            missing = [at for at, letter in enumerate("nts", -3) if letter not in operand.axes]
            return jnp.expand_dims(arrays[operand.name], () if operand.is_table else missing)

        operands = {
            operand.name: laid_out(operand) for option in self.without_tangents().options for operand in option.operands
        }
        first_queries = jnp.expand_dims(first_queries, (*range(rank - 2), -1))
        first_keys = jnp.expand_dims(first_keys, range(rank - 1))
        return Grid(operands, first_queries, first_keys, accumulation_dtype(arrays["query"].dtype), tile)

    def visible(self, grid: Grid) -> Array:
        """What all the masks leave."""
        everything = jnp.ones((1,) * grid.first_keys.ndim, bool)
        return functools.reduce(jnp.logical_and, (mask.visible(grid) for mask in self.every(Mask)), everything)

    def at_block(self, arrays: Arrays, first_query: Array | int, first_key: Array | int) -> tuple["Config", Arrays]:
        """A block of the score matrix as a call of its own. `arrays` are already cut to size."""
        config, sizes = self, self.sizes(arrays)
        if self.needs_positions and not self.find(Placement):
            config = replace(self, options=(*self.options, Offsets()))
            arrays = arrays | {"offsets": jnp.zeros((1,) * (arrays["query"].ndim - 3), np.int32)}
        for option in config.options:
            arrays = arrays | option.at_block(arrays, Block(first_query, first_key, sizes["t"], sizes["s"]))
        return config, arrays
