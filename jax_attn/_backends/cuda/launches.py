"""Builds the launches that both kernel families have: their parameters, and the XLA operations around them."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._backends.backend import query_and_scale_gradients
from jax_attn._backends.cuda import binding, chosen_keys, gpus, heuristics, kv_cache, mods, schedule, source
from jax_attn._backends.cuda.parameters import (
    Arguments,
    Buffer,
    BufferSlice,
    NullPointer,
    SmallArray,
    Strided,
    TensorMap,
    null_tensor,
)
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, dq_block_rows
from jax_attn._mods.program.ir import Program
from jax_attn._problem import Arrays, Operand, Pass, Problem, rows
from jax_attn._problem.cost import pass_cost
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import KEY, OUTPUT_PARTS, QUERY, RESULTS, VALUE
from jax_attn._problem.passes import BACKWARD, FORWARD, TANGENT
from jax_attn._problem.sparse import ENTRY_WEIGHTS, ValuesInKeys
from jax_attn._problem.storage import Storage

_SPLITS_PER_LANE = 8  # As in attention/split_kv.cuh.
_WORDS_PER_COUNTER = 32  # A cache line, as in ptx/wait.cuh.


class LaunchBuilder:
    """Collects one kernel launch's `parameters`, starting with Q, K, V, their sizes and the options.

    `derived` are programs derived from the call's `score_mod`, whose operands the kernel also reads.
    """

    costs_as: Pass = FORWARD  # The pass that has as many matrix products as this kernel.

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *derived: Program) -> None:
        self.problem, self.arrays, self.tiles, self.plan = problem, arrays, tiles, Plan()
        query, key = self.input_tensor(arrays[QUERY]), self._key_or_value(KEY)
        self.parameters: Arguments = {
            "query": query,
            "key": key,
            "value": key if problem.config.find(ValuesInKeys) else self._key_or_value(VALUE),  # XLA drops the slice.
            "examples": np.int32(problem.batch),
            "heads": np.int32(problem.heads),
            "group_size": np.int32(problem.heads // problem.key_heads),
            "queries": np.int32(problem.query_length),
            "keys": np.int32(problem.key_length),
            **binding.parameters(problem, arrays, tiles, self.plan),
            **mods.parameters(problem, arrays, tiles, self.plan, *derived),
        }
        for operand in (KEY, VALUE):
            examples = SmallArray(problem.examples_of(operand)) if problem.is_shared(operand) else NullPointer(np.int32)
            self.parameters[f"{operand.name}_examples"] = examples

    def counter(self, is_needed: bool = True) -> SmallArray | NullPointer:
        """An int32 that starts at 0. As a `SmallArray`, it needs no launch of its own to be cleared."""
        if not is_needed:
            return NullPointer(np.int32)
        return SmallArray(jnp.zeros(_WORDS_PER_COUNTER, np.int32), is_written=True)

    def input_tensor(self, array: Array) -> Strided:
        """An input that is laid out like Q or K. If its head dim is no multiple of 8, it is copied to pad it."""
        missing = source.padded_dim(array.shape[-1]) - array.shape[-1]
        return self.strided(self.plan.input(jnp.pad(array, [(0, 0)] * 3 + [(0, missing)]) if missing else array))

    def output_tensor(self, batch: int, length: int, heads: int, dim: int, dtype: DTypeLike) -> Strided:
        shape = self.problem.config.layout.shape([batch], length, heads, source.padded_dim(dim))
        return self.strided(self.plan.output(shape, dtype))

    def strided(self, buffer: Buffer) -> Strided:
        """A buffer that is laid out like Q or K."""
        batch, row, head = self.problem.config.layout.strides(buffer.shape)
        return Strided(buffer, batch=batch, row=row, head=head)

    def sum_over_group(self, x: Array) -> Array:
        """Adds up the partial results of the blocks that divide a GQA group, which lie along the head axis."""
        at, key_heads = self.problem.config.layout.head_axis, self.problem.key_heads
        if x.shape[at] == key_heads:
            return x
        return x.reshape(*x.shape[:at], key_heads, -1, *x.shape[at + 1 :]).sum(axis=at)

    def tensor(self, name: str) -> Strided:
        tensor = self.parameters[name]
        assert isinstance(tensor, Strided)
        return tensor

    def add_tensor_map(self, name: str, rows: int, columns: int, packed_heads: int = 1) -> None:
        """Adds the parameter `{name}_map`, by which TMA moves that tensor in boxes of `rows` rows and one panel.

        A panel is the widest swizzle that divides `columns`, as in tile/shared_tile.cuh.
        """
        tensor = self.tensor(name)
        assert isinstance(tensor.data, Buffer)
        (*leading, dim), itemsize = tensor.data.shape, tensor.data.dtype.itemsize
        swizzle = math.gcd(128, columns * itemsize)
        sizes = dict(zip(self.problem.config.layout.ordered("batch", "row", "head"), leading, strict=True))
        box = {"row": rows // packed_heads, "head": packed_heads, "batch": 1}
        axes = ("row", "head", "batch") if packed_heads == 1 else ("head", "row", "batch")  # Pack-GQA interleaves them.
        self.parameters[f"{name}_map"] = TensorMap(
            tensor.data,
            dims=(dim, *(sizes[axis] for axis in axes)),
            strides=[tensor.strides[axis] * itemsize for axis in axes],
            box=(swizzle // itemsize, *(box[axis] for axis in axes)),
            swizzle=swizzle,
        )

    def set_schedule(self, heads: int, tiles: int, section_heads: int) -> int:
        """Sets what tile_scheduler.cuh reads, for `tiles` tiles in each of `heads` heads. Returns the grid's size."""
        counts = {"scheduled_heads": heads, "tiles": tiles, "section_heads": self.tiles.section_heads or section_heads}
        self.parameters |= {name: np.int32(count) for name, count in counts.items()}
        return self.problem.batch * heads * tiles

    def run(self, file: Source, blocks: int) -> dict[str, Array]:
        """Compiles and launches the kernel, and returns its outputs by their parameters' names."""
        tiles, slices = self.tiles, self._concatenate_small_arrays()
        parameters = {name: slices[name] if isinstance(x, SmallArray) else x for name, x in self.parameters.items()}
        kernel = source.specialise(file, self.problem, tiles, parameters)
        self.plan.launch(
            kernel, blocks=blocks, threads=tiles.threads, shared_bytes=tiles.shared_bytes, parameters=parameters
        )
        arrays = self.plan.run(pass_cost(self.problem, self.costs_as))
        buffers = {name: value.data if isinstance(value, Strided) else value for name, value in parameters.items()}
        return {name: arrays[value] for name, value in buffers.items() if isinstance(value, Buffer) and value in arrays}

    def _concatenate_small_arrays(self) -> dict[str, BufferSlice | Strided]:
        small = {name: value for name, value in self.parameters.items() if isinstance(value, SmallArray)}
        if not small:
            return {}
        # The counters come first, so that each is aligned to a cache line of its own. A packed mask, the one array
        # with strides, follows them, since it is read 16 bytes at a time.
        small = dict(sorted(small.items(), key=lambda item: (not item[1].is_written, not item[1].strides)))
        words = jnp.concatenate([each.array.reshape(-1).view(np.uint32) for each in small.values()])
        buffer = (self.plan.output_from if any(each.is_written for each in small.values()) else self.plan.input)(words)
        starts = itertools.accumulate((each.array.size for each in small.values()), initial=0)

        def pointer(x: SmallArray, start: int) -> BufferSlice | Strided:
            data = BufferSlice(buffer, x.array.dtype, start)
            return Strided(data, **x.strides) if x.strides else data

        return {name: pointer(small[name], start) for name, start in zip(small, starts, strict=False)}

    def _key_or_value(self, operand: Operand) -> Strided:
        if self.problem.config.find(Storage):
            return kv_cache.strided(self.problem, operand, self.arrays[operand], self.plan)
        tensor = self.input_tensor(self.arrays[operand])
        return Strided(tensor.data, **tensor.strides, layer=0)


class ForwardLaunch(LaunchBuilder):
    """A launch of a forward kernel. A work tile is one tile of queries against one split of the keys.

    With split-KV, the splits' float32 results are stacked along the batch axis, and the final ones are `merged_*`.
    """

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        is_split = tiles.splits > 1
        examples, heads = math.prod(problem.batch_shape(QUERY)), problem.heads // tiles.packed_heads
        self._add_results("", tiles.splits * examples, np.float32 if is_split else problem.dtype)
        self._add_results("merged_", is_split * examples, problem.dtype)

        if heuristics.uses_varlen_schedule(problem):
            self.set_schedule(heads, tiles=0, section_heads=1)
            self.work_tiles = heads * kv_cache.max_work_tiles(problem, tiles)
        else:
            order = schedule.forward(problem, tiles)
            self.work_tiles = tiles.splits * self.set_schedule(heads, tiles.query_tiles(problem), order.section_heads)
        chunks_per_warp = 32 >> (ceil_div(tiles.splits, _SPLITS_PER_LANE) - 1).bit_length()
        chunks = examples * problem.heads * problem.query_length * source.padded_dim(problem.value_dim) // 4
        self.merging_warps = is_split * ceil_div(chunks, chunks_per_warp)  # The most that could have work.
        self.parameters |= {
            **kv_cache.parameters(problem, arrays, tiles, self.plan),
            "result_examples": np.int32(examples),
            "work_tiles": np.uint32(self.work_tiles),
            "splits": np.int32(tiles.splits),
            "chunks_per_warp": np.uint32(chunks_per_warp),
            "work_counter": self.counter(is_split),
            "splits_written": self.counter(is_split),
            **chosen_keys.parameters(problem, arrays, self.plan),
        }

    def _add_results(self, prefix: str, examples: int, output_dtype: DTypeLike) -> None:
        """Adds an output buffer for each result, or null pointers if `examples` is 0."""
        problem, (heads, queries) = self.problem, (self.problem.heads, self.problem.query_length)
        for result in (*RESULTS, *binding.RESULTS):
            dtype, is_present = result.dtype or output_dtype, examples and result in problem.config.results
            buffer: Strided | Buffer | NullPointer
            if result not in OUTPUT_PARTS:
                buffer = self.plan.output((examples, heads, queries), dtype) if is_present else NullPointer(dtype)
            elif is_present:
                buffer = self.output_tensor(examples, queries, heads, problem.value_dim, dtype)
            else:
                buffer = null_tensor(dtype)
            self.parameters[prefix + result.name] = buffer

    def finish(self, file: Source, blocks: int) -> Arrays:
        found, prefix = self.run(file, blocks), "merged_" * (self.tiles.splits > 1)
        results = {each: found[prefix + each.name] for each in self.problem.config.results if each != ENTRY_WEIGHTS}
        return {each: x[..., : self.problem.value_dim] if each in OUTPUT_PARTS else x for each, x in results.items()}


class DerivativeLaunch(LaunchBuilder):
    """A launch that recomputes the attention weights from the row statistics, as weights.cuh does."""

    costs_as: Pass = TANGENT

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *derived: Program) -> None:
        super().__init__(problem, arrays, tiles, *derived)
        stats = rows.RowStatistics(arrays, problem.config.layout)
        is_always_shifted = binding.is_additive(problem) or problem.needs_split_tf32
        is_shifted = is_always_shifted | (abs(stats.row_max) > source.LARGEST_FUSED_SHIFT)
        shift = jnp.where(is_shifted, stats.row_max, 0)
        self.parameters |= {
            "shift": self.plan.input(shift),
            "log2_sum": self.plan.input((stats.row_max - shift + stats.log_sum) * math.log2(math.e)),
        }


class GradientLaunch(DerivativeLaunch):
    """A launch that also computes dS, as softmax_gradient.cuh does from dO and delta."""

    costs_as: Pass = FORWARD

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles, *derived: Program) -> None:
        super().__init__(problem, arrays, tiles, *derived)
        delta = rows.RowStatistics(_with_tf32_cotangent(problem, arrays), problem.config.layout).delta
        self.parameters |= {"d_output": self.input_tensor(arrays[D_OUTPUT]), "delta": self.plan.input(delta)}


def _with_tf32_cotangent(problem: Problem, arrays: Arrays) -> Arrays:
    """Rounds a float32 `d_output` as the kernels do, so that `delta` cancels against their d_output . value."""
    if arrays[D_OUTPUT].dtype != jnp.float32 or problem.needs_split_tf32:
        return arrays
    bits = arrays[D_OUTPUT].view(jnp.uint32)
    rounded = ((bits + jnp.uint32(0x1000)) & jnp.uint32(0xFFFFE000)).view(jnp.float32)
    return arrays | {D_OUTPUT: jnp.where(jnp.isnan(arrays[D_OUTPUT]), jnp.nan, rounded)}


class BackwardLaunch(GradientLaunch):
    """A launch of a backward kernel, which computes dQ, dK and dV.

    A block sums dK and dV over the query heads of a GQA group. If that would leave multiprocessors idle, several blocks
    divide the group and write float32 partial sums.
    """

    costs_as: Pass = BACKWARD

    def __init__(self, problem: Problem, arrays: Arrays, tiles: Tiles) -> None:
        super().__init__(problem, arrays, tiles)
        batch, heads, queries, keys = problem.batch, problem.heads, problem.query_length, problem.key_length
        per_block = schedule.heads_per_block(problem, tiles)
        dtype = problem.dtype if per_block == heads // problem.key_heads else np.float32
        dq_blocks = (batch, heads, ceil_div(queries, 16), source.padded_dim(problem.head_dim) // 8)
        self.d_query = self.plan.output((*dq_blocks, dq_block_rows(problem) * 8), zeroed=True)
        self.parameters |= {
            "heads_per_block": np.int32(per_block),
            "d_query": self.d_query,
            "d_key": self.output_tensor(batch, keys, heads // per_block, problem.head_dim, dtype),
            "d_value": self.output_tensor(batch, keys, heads // per_block, problem.value_dim, dtype),
            "work_counter": self.counter(problem.config.reproducible),
            "semaphores": NullPointer(np.int32),
        }
        if problem.config.reproducible:
            shape = (batch, heads, tiles.query_tiles(problem), _WORDS_PER_COUNTER)
            self.parameters["semaphores"] = self.plan.output(shape, np.int32, zeroed=True)
        order = schedule.backward(problem, tiles, per_block)
        self.blocks = self.set_schedule(heads // per_block, tiles.key_tiles(problem), order.section_heads)

    def finish(self, file: Source) -> Arrays:
        problem, found = self.problem, self.run(file, self.blocks)

        d_query = _from_fragment_order(problem, found["d_query"])
        # A padded query's weights are 0, but 0 times a NaN in K or V is still NaN.
        d_query = problem.config.layout.zero_beyond(d_query, self.arrays.get(QUERY_LENGTHS))
        return query_and_scale_gradients(problem, self.arrays, d_query) | {
            KEY.gradient: self.sum_over_group(found["d_key"])[..., : problem.head_dim],
            VALUE.gradient: self.sum_over_group(found["d_value"])[..., : problem.value_dim],
        }


def _from_fragment_order(problem: Problem, sums: Array) -> Array:
    """Converts the dQ accumulator from the fragment order of query_gradient.cuh to the query's layout."""
    batch, heads, block_rows, block_columns, _ = sums.shape
    height = dq_block_rows(problem)
    # In a block, lane 4g + t has a value in row 8r + g and column 2t + c.
    sizes = {"g": min(height, 8), "r": ceil_div(height, 8), "t": 4, "c": 2}
    block = "gtrc" if gpus.has_vector_atomics(problem) and height == 16 else "crgt"
    sums = sums.reshape(batch, heads, block_rows, block_columns, *(sizes[axis] for axis in block))
    layout = problem.config.layout
    order = f"{''.join(layout.ordered('b', 'irg', 'n'))}jtc"
    # XLA would tile a transpose that moves r past pairs of float32, which is 17 times as slow as a loop on an H100. So
    # each value of r is transposed by itself, and a select joins them.
    parts = [jnp.einsum(f"bnij{block}->{order}", part) for part in jnp.split(sums, sizes["r"], 4 + block.index("r"))]
    is_first = np.reshape(np.arange(sizes["r"]) == 0, [-1 if axis == "r" else 1 for axis in order])
    ordered = jnp.where(is_first, parts[0], parts[-1])
    ordered = ordered.reshape(layout.shape([batch], height * block_rows, heads, 8 * block_columns))
    return jax.lax.slice(ordered, (0,) * 4, layout.shape([batch], problem.query_length, heads, problem.head_dim))
