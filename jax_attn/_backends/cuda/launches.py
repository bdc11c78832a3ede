"""What the launches of both kernel families share: the operands as parameters, and the XLA work around a pass."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.backend import through_the_scale
from jax_attn._backends.cuda import binding, source
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.parameters import Absent, Buffer, Strided, TensorMap
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, largest_divisor
from jax_attn._problem import rows
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem


class LaunchBuilder:
    """One kernel launch in the making. `parameters` starts with the inputs, their sizes and the options."""

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        self.problem, self.arrays, self.tiles, self._plan = problem, arrays, tiles, Plan()
        self.parameters: dict[str, Any] = {
            "query": self.rows(arrays["query"]),
            "key": self.rows(arrays["key"]),
            "value": self.rows(arrays["value"]),
            "examples": np.int32(problem.batch),
            "heads": np.int32(problem.heads),
            "group": np.int32(problem.heads // problem.key_heads),
            "queries": np.int32(problem.query_length),
            "keys": np.int32(problem.key_length),
            **binding.parameters(problem, arrays, tiles, self.input),
        }
        for name in ("key", "value"):
            examples = self.input(problem.examples_of(name)) if problem.is_shared(name) else Absent(np.int32)
            self.parameters[f"{name}_examples"] = examples

    def input(self, array: Array) -> Buffer:
        return self._plan.input(array)

    def output(self, shape: tuple[int, ...], dtype: Any = np.float32, zeroed: bool = False) -> Buffer:
        return self._plan.output(shape, dtype, zeroed)

    def rows(self, array: Array) -> Strided:
        """A query-like or key-like input. An odd head dim costs a padded copy."""
        missing = source.stored_dim(array.shape[-1]) - array.shape[-1]
        return self._by_row(self._plan.input(jnp.pad(array, [(0, 0)] * 3 + [(0, missing)]) if missing else array))

    def output_rows(self, batch: int, length: int, heads: int, dim: int, dtype: Any, zeroed: bool = False) -> Strided:
        leading = (length, batch) if self.problem.config.time_major else (batch, length)
        return self._by_row(self.output((*leading, heads, source.stored_dim(dim)), dtype, zeroed))

    def add_map(self, name: str, rows: int, columns: int) -> None:
        """Adds `name`_map, by which TMA moves the array `name` in boxes of so many rows and one swizzled panel.

        A panel is the widest that divides `columns`, as in tile/shared_tile.cuh.
        """
        tensor = self.parameters[name]
        *leading, heads, dim = tensor.data.shape
        length, batch = leading if self.problem.config.time_major else reversed(leading)
        itemsize = tensor.data.dtype.itemsize
        span = math.gcd(128, columns * itemsize)
        self.parameters[f"{name}_map"] = TensorMap(
            tensor.data,
            dims=(dim, length, heads, batch),
            strides=[tensor.strides[axis] * itemsize for axis in ("row", "head", "batch")],
            box=(span // itemsize, rows, 1, 1),
            swizzle=span,
        )

    def schedule(self, heads: int, tiles: int, streamed_bytes: int) -> int:
        """Sets what schedule.cuh reads, for `heads` per example that each stream so many bytes. Returns the blocks."""
        section = max(1, gpu_of(self.problem).l2_bytes * 2 // 3 // streamed_bytes)
        self.parameters |= {
            "block_heads": np.int32(heads),
            "tiles": np.int32(tiles),
            "section_heads": np.int32(min(1 << (section.bit_length() - 1), self.problem.batch * heads)),
        }
        return self.problem.batch * heads * tiles

    def run(self, file: Source, blocks: int) -> Arrays:
        """Compiles and launches the kernel, and returns its outputs by their parameters' names."""
        tiles, parameters = self.tiles, self.parameters
        kernel = source.specialise(file, self.problem, tiles, parameters)
        self._plan.launch(
            kernel, blocks=blocks, threads=tiles.threads, shared_bytes=tiles.shared_bytes, parameters=parameters
        )
        arrays = self._plan.run()
        buffers = {name: value.data if isinstance(value, Strided) else value for name, value in parameters.items()}
        return {name: arrays[value] for name, value in buffers.items() if isinstance(value, Buffer) and value in arrays}

    def _by_row(self, buffer: Buffer) -> Strided:
        outer, inner, head = (math.prod(buffer.shape[axis:]) for axis in (1, 2, 3))
        batch, row = (inner, outer) if self.problem.config.time_major else (outer, inner)
        return Strided(buffer, batch=batch, row=row, head=head)


class ForwardLaunch(LaunchBuilder):
    """With what softmax.cuh needs. Where the keys are split, each split's results are more examples, in float32."""

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        slots, heads, queries = tiles.splits * problem.batch, problem.heads, problem.query_length
        dtype = problem.config.result_dtype("output", problem.dtype) if tiles.splits == 1 else np.float32
        self.parameters |= {name: Absent(np.float32) for name, *_ in binding.RESULTS}
        self.parameters |= {name: self.output((slots, heads, queries)) for name, *_ in problem.config.results[1:]}
        self.parameters |= {
            "splits": np.int32(tiles.splits),
            "output": self.output_rows(slots, queries, heads, problem.value_dim, dtype),
        }
        per_key_head = problem.key_length * (problem.head_dim + problem.value_dim) * problem.dtype.itemsize
        per_block_head = max(1, per_key_head * problem.key_heads * tiles.packed_heads // heads)
        block_heads = heads // tiles.packed_heads
        self.blocks = tiles.splits * self.schedule(block_heads, tiles.query_tiles(problem), per_block_head)

    def finish(self, file: Source, blocks: int) -> Arrays:
        problem, config, found = self.problem, self.problem.config, self.run(file, blocks)
        results = {name: found[name] for name, *_ in config.results}
        results["output"] = results["output"][..., : problem.value_dim]
        if self.tiles.splits == 1:
            return results

        def by_split(name: str, x: Array) -> Array:
            at = config.axis_of(name, "b")
            return x.reshape(*x.shape[:at], self.tiles.splits, problem.batch, *x.shape[at + 1 :])

        merged = rows.merge_stacked({name: by_split(name, x) for name, x in results.items()}, config.time_major)
        return {name: x.astype(config.result_dtype(name, problem.dtype)) for name, x in merged.items()}


class GradientLaunch(LaunchBuilder):
    """With what softmax_gradient.cuh needs."""

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        row = rows.Rows(arrays, problem.config.time_major)
        is_shifted = binding.is_additive(problem) | (abs(row.row_max) > source.LARGEST_FUSED_SHIFT)
        shift = jnp.where(is_shifted, row.row_max, 0)
        self.parameters |= {
            "d_output": self.rows(arrays["d_output"]),
            "shift": self.input(shift),
            "log2_sum": self.input((row.row_max - shift + row.log_sum) * math.log2(math.e)),
            "delta": self.input(row.delta),
        }


class BackwardLaunch(GradientLaunch):
    """With the gradients of query, key and value.

    A block sums dK and dV over the query heads of a key head. Where that would leave multiprocessors idle, several
    blocks divide the group and write float32 partial sums, which are small for the same reason.
    """

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        batch, heads, queries, keys = problem.batch, problem.heads, problem.query_length, problem.key_length
        group, key_tiles = heads // problem.key_heads, tiles.key_tiles(problem)
        per_block = largest_divisor(group, batch * heads * key_tiles // (2 * gpu_of(problem).multiprocessors))
        dtype = problem.dtype if per_block == group else np.float32

        def counters(*shape: int) -> Buffer | Absent:
            return self.output(shape, np.int32, zeroed=True) if problem.config.reproducible else Absent(np.int32)

        self.parameters |= {
            "heads_per_block": np.int32(per_block),
            "d_query": self.output_rows(batch, queries, heads, problem.head_dim, np.float32, zeroed=True),
            "d_key": self.output_rows(batch, keys, heads // per_block, problem.head_dim, dtype),
            "d_value": self.output_rows(batch, keys, heads // per_block, problem.value_dim, dtype),
            # semaphore.cuh
            "tickets_drawn": counters(1),
            "semaphores": counters(batch, heads, tiles.query_tiles(problem)),
        }
        per_query = (problem.head_dim + problem.value_dim) * problem.dtype.itemsize + 4 * problem.head_dim
        self.blocks = self.schedule(heads // per_block, key_tiles, per_block * queries * per_query)

    def finish(self, file: Source) -> Arrays:
        problem, found = self.problem, self.run(file, self.blocks)

        def per_key_head(x: Array, dim: int) -> Array:
            if x.shape[2] > problem.key_heads:
                x = x.reshape(*x.shape[:2], problem.key_heads, -1, x.shape[3]).sum(axis=3)
            return x[..., :dim]

        return through_the_scale(problem, self.arrays, found["d_query"][..., : problem.head_dim]) | {
            "d_key": per_key_head(found["d_key"], problem.head_dim),
            "d_value": per_key_head(found["d_value"], problem.value_dim),
        }
