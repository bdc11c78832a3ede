"""What the launches of both kernel families share: the operands as parameters, and the XLA work around a pass."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.backend import query_and_scale_gradients
from jax_attn._backends.cuda import binding, gpus, programs, schedule, source, stored
from jax_attn._backends.cuda.parameters import Absent, Buffer, Strided, TensorMap, Within
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, lists_jobs, sum_rows
from jax_attn._mods.program.steps import Program
from jax_attn._problem import rows
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import D_OUTPUT, KEY, OUTPUT_PARTS, QUERY, RESULTS, VALUE, Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Storage

_SPLITS_PER_LANE = 8  # As in splits.cuh.
_WORDS_PER_COUNTER = 32  # A cache line, as in ptx/wait.cuh.


class _Small(NamedTuple):
    array: Array
    is_written: bool


class LaunchBuilder:
    """One kernel launch in the making. `parameters` starts with the inputs, their sizes and the options.

    They include the operands of `more` programs than the call's own.
    """

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *more: Program) -> None:
        self.problem, self.arrays, self.tiles, self._plan = problem, arrays, tiles, Plan()
        self.parameters: dict[str, Any] = {
            "query": self.rows(arrays[QUERY]),
            "key": self._stored(KEY),
            "value": self._stored(VALUE),
            "examples": np.int32(problem.batch),
            "heads": np.int32(problem.heads),
            "group": np.int32(problem.heads // problem.key_heads),
            "queries": np.int32(problem.query_length),
            "keys": np.int32(problem.key_length),
            **binding.parameters(problem, arrays, tiles, self),
            **programs.parameters(problem, arrays, tiles, self.input, *more),
        }
        for name in (KEY, VALUE):
            examples = self.small(problem.examples_of(name)) if problem.is_shared(name) else Absent(np.int32)
            self.parameters[f"{name.name}_examples"] = examples

    def input(self, array: Array) -> Buffer:
        return self._plan.input(array)

    def small(self, array: Array) -> _Small:
        """32-bit numbers for each example or head. All such inputs share a buffer, which XLA fills in one launch."""
        return _Small(array, is_written=False)

    def counter(self, is_needed: bool = True) -> _Small | Absent:
        """An int32 that starts at 0. It joins the small inputs, so that clearing it takes no launch of its own."""
        return _Small(jnp.zeros(_WORDS_PER_COUNTER, np.int32), is_written=True) if is_needed else Absent(np.int32)

    def output(self, shape: tuple[int, ...], dtype: Any = np.float32, zeroed: bool = False) -> Buffer:
        return self._plan.output(shape, dtype, zeroed)

    def rows(self, array: Array) -> Strided:
        """A query-like or key-like input. An odd head dim costs a padded copy."""
        missing = source.stored_dim(array.shape[-1]) - array.shape[-1]
        return self._by_row(self._plan.input(jnp.pad(array, [(0, 0)] * 3 + [(0, missing)]) if missing else array))

    def _stored(self, name: Operand) -> Strided:
        if self.problem.config.find(Storage):
            return stored.array(self.problem, name, self.arrays[name], self)
        rows = self.rows(self.arrays[name])
        return Strided(rows.data, **rows.strides, layer=0)

    def output_rows(self, batch: int, length: int, heads: int, dim: int, dtype: Any) -> Strided:
        shape = self.problem.config.layout.shape([batch], length, heads, source.stored_dim(dim))
        return self._by_row(self.output(shape, dtype))

    def add_map(self, name: str, rows: int, columns: int, packed_heads: int = 1) -> None:
        """Adds `name`_map, by which TMA moves the array `name` in boxes of so many rows and one swizzled panel.

        A panel is the widest that divides `columns`, as in tile/shared_tile.cuh. Heads that are packed lie inside
        the rows.
        """
        tensor = self.parameters[name]
        *leading, dim = tensor.data.shape
        itemsize = tensor.data.dtype.itemsize
        span = math.gcd(128, columns * itemsize)
        sizes = dict(zip(self.problem.config.layout.ordered("batch", "row", "head"), leading, strict=True))
        box = {"row": rows // packed_heads, "head": packed_heads, "batch": 1}
        axes = ("row", "head", "batch") if packed_heads == 1 else ("head", "row", "batch")
        self.parameters[f"{name}_map"] = TensorMap(
            tensor.data,
            dims=(dim, *(sizes[axis] for axis in axes)),
            strides=[tensor.strides[axis] * itemsize for axis in axes],
            box=(span // itemsize, *(box[axis] for axis in axes)),
            swizzle=span,
        )

    def schedule(self, heads: int, tiles: int, order: schedule.Order) -> int:
        """Sets what schedule.cuh reads, for so many `heads` an example and `tiles` a head. Returns the blocks."""
        counts = {"block_heads": heads, "tiles": tiles, "section_heads": self.tiles.section_heads or order.section}
        self.parameters |= {name: np.int32(count) for name, count in counts.items()}
        return self.problem.batch * heads * tiles

    def run(self, file: Source, blocks: int) -> dict[str, Array]:
        """Compiles and launches the kernel, and returns its outputs by their parameters' names."""
        tiles, parameters = self.tiles, self.parameters | self._joined_small_inputs()
        kernel = source.specialise(file, self.problem, tiles, parameters)
        self._plan.launch(
            kernel, blocks=blocks, threads=tiles.threads, shared_bytes=tiles.shared_bytes, parameters=parameters
        )
        arrays = self._plan.run()
        buffers = {name: value.data if isinstance(value, Strided) else value for name, value in parameters.items()}
        return {name: arrays[value] for name, value in buffers.items() if isinstance(value, Buffer) and value in arrays}

    def _joined_small_inputs(self) -> dict[str, Within]:
        small = {name: value for name, value in self.parameters.items() if isinstance(value, _Small)}
        if not small:
            return {}
        # The counters come first, where each fills a cache line of its own.
        small = dict(sorted(small.items(), key=lambda item: not item[1].is_written))
        words = jnp.concatenate([each.array.reshape(-1).view(np.uint32) for each in small.values()])
        buffer = (self._plan.output_from if any(each.is_written for each in small.values()) else self.input)(words)
        firsts = itertools.accumulate((each.array.size for each in small.values()), initial=0)
        return {
            name: Within(buffer, small[name].array.dtype, first) for name, first in zip(small, firsts, strict=False)
        }

    def _by_row(self, buffer: Buffer) -> Strided:
        batch, row, head = self.problem.config.layout.strides(buffer.shape)
        return Strided(buffer, batch=batch, row=row, head=head)


class ForwardLaunch(LaunchBuilder):
    """With what softmax.cuh and splits.cuh need. A job is one split of the keys, for one tile of queries.

    Where there are several splits, each one's results are more examples, in float32, and the call's are `merged_`.
    """

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        is_split = tiles.splits > 1
        examples, heads = math.prod(problem.batch_shape(QUERY)), problem.heads // tiles.packed_heads
        self._add_results("", tiles.splits * examples, np.float32 if is_split else problem.dtype)
        self._add_results("merged_", is_split * examples, problem.dtype)

        if lists_jobs(problem):
            self.schedule(heads, 0, schedule.Order(1, 1))
            self.jobs = heads * stored.most_jobs(problem, tiles)
        else:
            self.jobs = tiles.splits * self.schedule(
                heads, tiles.query_tiles(problem), schedule.forward(problem, tiles)
            )
        pieces_per_warp = 32 >> (ceil_div(tiles.splits, _SPLITS_PER_LANE) - 1).bit_length()
        pieces = examples * problem.heads * problem.query_length * source.stored_dim(problem.value_dim) // 4
        self.merging_warps = is_split * ceil_div(pieces, pieces_per_warp)  # As many as could be busy.
        self.parameters |= {
            **stored.parameters(problem, arrays, tiles, self),
            "result_examples": np.int32(examples),
            "jobs": np.uint32(self.jobs),
            "splits": np.int32(tiles.splits),
            "pieces_per_warp": np.uint32(pieces_per_warp),
            "tickets_drawn": self.counter(is_split),
            "splits_written": self.counter(is_split),
        }

    def _add_results(self, prefix: str, examples: int, output_dtype: Any) -> None:
        """With no examples, they are absent."""
        problem, (heads, queries) = self.problem, (self.problem.heads, self.problem.query_length)
        for result in (*RESULTS, *binding.RESULTS):
            dtype, is_present = result.dtype or output_dtype, examples and result in problem.config.results
            buffer: Strided | Buffer | Absent
            if result not in OUTPUT_PARTS:
                buffer = self.output((examples, heads, queries), dtype) if is_present else Absent(dtype)
            elif is_present:
                buffer = self.output_rows(examples, queries, heads, problem.value_dim, dtype)
            else:
                buffer = Strided(Absent(dtype), batch=0, row=0, head=0)
            self.parameters[prefix + result.name] = buffer

    def finish(self, file: Source, blocks: int) -> Arrays:
        found, prefix = self.run(file, blocks), "merged_" * (self.tiles.splits > 1)
        results = {name: found[prefix + name.name] for name in self.problem.config.results}
        return {name: x[..., : self.problem.value_dim] if name in OUTPUT_PARTS else x for name, x in results.items()}


class DerivativeLaunch(LaunchBuilder):
    """With what weights.cuh needs."""

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *more: Program) -> None:
        super().__init__(problem, arrays, tiles, *more)
        row = rows.RowStatistics(arrays, problem.config.layout)
        is_shifted = binding.is_additive(problem) | (abs(row.row_max) > source.LARGEST_FUSED_SHIFT)
        shift = jnp.where(is_shifted, row.row_max, 0)
        self.parameters |= {
            "shift": self.input(shift),
            "log2_sum": self.input((row.row_max - shift + row.log_sum) * math.log2(math.e)),
        }


class GradientLaunch(DerivativeLaunch):
    """With what softmax_gradient.cuh needs."""

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *more: Program) -> None:
        super().__init__(problem, arrays, tiles, *more)
        delta = rows.RowStatistics(_with_tf32_cotangent(arrays), problem.config.layout).delta
        self.parameters |= {"d_output": self.rows(arrays[D_OUTPUT]), "delta": self.input(delta)}


def _with_tf32_cotangent(arrays: Arrays) -> Arrays:
    """Rounds a float32 `d_output` as the kernels do, so that `delta` cancels against their d_output . value."""
    if arrays[D_OUTPUT].dtype != jnp.float32:
        return arrays
    bits = arrays[D_OUTPUT].view(jnp.uint32)
    rounded = ((bits + jnp.uint32(0x1000)) & jnp.uint32(0xFFFFE000)).view(jnp.float32)
    return arrays | {D_OUTPUT: jnp.where(jnp.isnan(arrays[D_OUTPUT]), jnp.nan, rounded)}


class BackwardLaunch(GradientLaunch):
    """With the gradients of query, key and value.

    A block sums dK and dV over the query heads of a key head. Where that would leave multiprocessors idle, several
    blocks divide the group and write float32 partial sums.
    """

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        batch, heads, queries, keys = problem.batch, problem.heads, problem.query_length, problem.key_length
        per_block = schedule.heads_per_block(problem, tiles)
        dtype = problem.dtype if per_block == heads // problem.key_heads else np.float32
        blocks_of_sums = (batch, heads, ceil_div(queries, 16), source.stored_dim(problem.head_dim) // 8)
        self.parameters |= {
            "heads_per_block": np.int32(per_block),
            "d_query": self.output((*blocks_of_sums, sum_rows(problem) * 8), zeroed=True),
            "d_key": self.output_rows(batch, keys, heads // per_block, problem.head_dim, dtype),
            "d_value": self.output_rows(batch, keys, heads // per_block, problem.value_dim, dtype),
            "tickets_drawn": self.counter(problem.config.reproducible),
            "semaphores": Absent(np.int32),
        }
        if problem.config.reproducible:
            self.parameters["semaphores"] = self.output(
                (batch, heads, tiles.query_tiles(problem), _WORDS_PER_COUNTER), np.int32, zeroed=True
            )
        order = schedule.backward(problem, tiles, per_block)
        self.blocks = self.schedule(heads // per_block, tiles.key_tiles(problem), order)

    def finish(self, file: Source) -> Arrays:
        problem, found = self.problem, self.run(file, self.blocks)

        def per_key_head(x: Array, dim: int) -> Array:
            if x.shape[at := problem.config.layout.head_axis] > problem.key_heads:
                x = x.reshape(*x.shape[:at], problem.key_heads, -1, *x.shape[at + 1 :]).sum(axis=at)
            return x[..., :dim]

        d_query = _from_fragment_order(problem, found["d_query"])
        if QUERY_LENGTHS in self.arrays:  # A row beyond them has weights of 0, which a visible NaN would still spoil.
            is_within = rows.RowStatistics(self.arrays, problem.config.layout).is_within_length
            d_query = jnp.where(problem.config.layout.broadcast_rows(is_within), d_query, 0)
        return query_and_scale_gradients(problem, self.arrays, d_query) | {
            KEY.gradient: per_key_head(found["d_key"], problem.head_dim),
            VALUE.gradient: per_key_head(found["d_value"], problem.value_dim),
        }


def _from_fragment_order(problem: Problem, sums: Array) -> Array:
    """dQ, laid out like the query, from its sums as query_gradient.cuh has them."""
    batch, heads, down, across, _ = sums.shape
    height = sum_rows(problem)
    # In a block, lane 4g + t has a value in row 8r + g and column 2t + c.
    sizes = {"g": min(height, 8), "r": ceil_div(height, 8), "t": 4, "c": 2}
    block = "gtrc" if gpus.adds_four_at_once(problem) and height == 16 else "crgt"
    sums = sums.reshape(batch, heads, down, across, *(sizes[axis] for axis in block))
    layout = problem.config.layout
    ordered = jnp.einsum(f"bnij{block}->{''.join(layout.ordered('b', 'irg', 'n'))}jtc", sums)
    ordered = ordered.reshape(layout.shape([batch], height * down, heads, 8 * across))
    return jax.lax.slice(ordered, (0,) * 4, layout.shape([batch], problem.query_length, heads, problem.head_dim))
