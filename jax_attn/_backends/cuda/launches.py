"""What the launches of both kernel families share: the operands as parameters, and the XLA work around a pass."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.merge import weigh_parts
from jax_attn._backends.cuda import source, summaries
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.parameters import Absent, Buffer, Parameter, Strided, TensorMap
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.tiles import Tiles, largest_divisor
from jax_attn._problem import dropout
from jax_attn._problem.problem import Forward, Gradients, Operands, Problem, Upstream


class Launch:
    """One kernel launch in the making. `parameters` starts with all that the mask, score and dropout code reads."""

    def __init__(self, problem: Problem, operands: Operands, tiles: Tiles) -> None:
        self.problem, self.tiles, self._plan = problem, tiles, Plan()
        config, mask, bias = problem.config, operands.mask, operands.bias
        self.parameters: dict[str, Any] = {
            "query": self.rows(operands.query),
            "key": self.rows(operands.key),
            "value": self.rows(operands.value),
            "examples": np.int32(problem.batch),
            "heads": np.int32(problem.heads),
            "group": np.int32(problem.heads // problem.key_heads),
            "queries": np.int32(problem.query_length),
            "keys": np.int32(problem.key_length),
            # mask.cuh
            "query_lengths": self.input(operands.query_lengths, np.int32),
            "key_lengths": self.input(operands.key_lengths, np.int32),
            "offsets": self.input(operands.offsets, np.int32),
            "left": np.int64(config.left or 0),
            "right": np.int64(config.right or 0),
            **self._segments("query", operands.query_segments, tiles.queries),
            **self._segments("key", operands.key_segments, tiles.keys),
            **self._per_score("mask", mask, np.bool_),
            "mask_tiles": strided(self.input(None if mask is None else summaries.mask_coverage(mask, tiles), np.uint8)),
            # score.cuh
            "scale": np.float32(config.scale or 0),
            "scales": self.input(operands.scale),
            "soft_cap": np.float32(config.soft_cap or 1),
            "inverse_soft_cap": np.float32(1 / (config.soft_cap or 1)),
            **self._per_score("bias", bias, problem.dtype),
            "slopes": self.input(operands.slopes),
            # dropout.cuh
            "query_noise": self.input(operands.query_noise, np.uint32),
            "key_noise": self.input(operands.key_noise, np.uint32),
            "dropout_threshold": dropout.threshold(config.dropout_rate),
            "survivor_scale": np.float32(1 / (1 - config.dropout_rate)),
        }

    def input(self, array: Array | None, dtype_if_absent: Any = np.float32) -> Buffer | Absent:
        return Absent(dtype_if_absent) if array is None else self._plan.input(array)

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

        A panel is the widest that divides `columns`, as in shared_tile.cuh.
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

    def run(self, file: str, blocks: int) -> dict[str, Array]:
        """Compiles and launches csrc/cuda/kernels/`file`.cu, and returns its outputs by their parameters' names."""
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

    def _segments(self, side: str, ids: Array | None, tile: int) -> dict[str, Parameter]:
        spans = None if ids is None else summaries.id_spans(ids, tile)
        return {
            f"{side}_segments": self.input(ids, np.int32),
            f"{side}_spans": Strided(self.input(spans, np.int32), batch=0 if spans is None else spans.shape[1] * 2),
        }

    def _per_score(self, name: str, array: Array | None, dtype_if_absent: Any) -> dict[str, Parameter]:
        examples = None if array is None else self.problem.examples_of(name)
        return {name: strided(self.input(array, dtype_if_absent)), f"{name}_examples": self.input(examples, np.int32)}


def strided(buffer: Buffer | Absent) -> Strided:
    """A [batch, head, row, column] array, in which an axis of size 1 is broadcast."""
    shape = buffer.shape if isinstance(buffer, Buffer) else (1, 1, 1, 1)
    batch, head, row, column = (math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4))
    return Strided(buffer, batch=batch, head=head, row=row, column=column)


class ForwardLaunch(Launch):
    """With what softmax.cuh needs. Where the keys are split, each split's results are more examples, in float32."""

    def __init__(self, problem: Problem, operands: Operands, tiles: Tiles, splits: int = 1) -> None:
        super().__init__(problem, operands, tiles)
        self._splits = splits
        slots, heads, queries = splits * problem.batch, problem.heads, problem.query_length
        dtype = problem.dtype if splits == 1 else np.float32
        self.parameters |= {
            "sinks": self.input(operands.sinks),
            "splits": np.int32(splits),
            "output": self.output_rows(slots, queries, heads, problem.value_dim, dtype),
            "row_max": self.output((slots, heads, queries)),
            "log_sum": self.output((slots, heads, queries)),
        }
        per_key_head = problem.key_length * (problem.head_dim + problem.value_dim) * problem.dtype.itemsize
        per_block_head = max(1, per_key_head * problem.key_heads * tiles.fold // heads)
        self.blocks = splits * self.schedule(heads // tiles.fold, tiles.query_tiles(problem), per_block_head)

    def finish(self, file: str, blocks: int) -> Forward:
        arrays = self.run(file, blocks)
        result = Forward(arrays["output"][..., : self.problem.value_dim], arrays["row_max"], arrays["log_sum"])
        return result if self._splits == 1 else self._merge_splits(result)

    def _merge_splits(self, parts: Forward) -> Forward:
        problem = self.problem
        statistics = (x.reshape(self._splits, problem.batch, *x.shape[1:]) for x in parts[1:])
        weights, row_max, log_sum = weigh_parts(*statistics)

        axis = int(problem.config.time_major)
        weights = weights.transpose((3, 0, 1, 2) if problem.config.time_major else (0, 1, 3, 2))[..., None]
        outputs = parts.output.reshape(*weights.shape[:-1], problem.value_dim)
        return Forward((weights * outputs).sum(axis=axis).astype(problem.dtype), row_max, log_sum)


class GradientLaunch(Launch):
    """With what softmax_gradient.cuh needs."""

    def __init__(self, problem: Problem, operands: Operands, upstream: Upstream, tiles: Tiles) -> None:
        super().__init__(problem, operands, tiles)
        additive = operands.bias is not None or operands.slopes is not None  # As Score::kAdditive.
        shift = jnp.where(additive | (abs(upstream.row_max) > source.LARGEST_FUSED_SHIFT), upstream.row_max, 0)
        self.parameters |= {
            "d_output": self.rows(upstream.d_output),
            "shift": self.input(shift),
            "log2_sum": self.input((upstream.row_max - shift + upstream.log_sum) * math.log2(math.e)),
            "delta": self.input(upstream.delta),
        }


class BackwardLaunch(GradientLaunch):
    """With the gradients of query, key and value.

    A block sums dK and dV over the query heads of a key head. Where that would leave multiprocessors idle, several
    blocks share the group and write float32 partial sums, which are small for the same reason.
    """

    def __init__(self, problem: Problem, operands: Operands, upstream: Upstream, tiles: Tiles) -> None:
        super().__init__(problem, operands, upstream, tiles)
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
            # turn.cuh
            "tickets_drawn": counters(1),
            "turns": counters(batch, heads, tiles.query_tiles(problem)),
        }
        per_query = (problem.head_dim + problem.value_dim) * problem.dtype.itemsize + 4 * problem.head_dim
        self.blocks = self.schedule(heads // per_block, key_tiles, per_block * queries * per_query)

    def finish(self, file: str) -> Gradients:
        problem, arrays = self.problem, self.run(file, self.blocks)

        def per_key_head(x: Array, dim: int) -> Array:
            if x.shape[2] > problem.key_heads:
                x = x.reshape(*x.shape[:2], problem.key_heads, -1, x.shape[3]).sum(axis=3)
            return x[..., :dim]

        d_query = arrays["d_query"][..., : problem.head_dim]
        return Gradients(
            d_query if problem.config.scale is None else d_query * problem.config.scale,
            per_key_head(arrays["d_key"], problem.head_dim),
            per_key_head(arrays["d_value"], problem.value_dim),
        )
