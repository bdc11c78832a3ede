"""A case's random inputs, and the float64 reference that each contender must match before it is timed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.attention import dot_product_attention
from jax_attn._core.verification import comparison, reference
from jax_attn._tools.bench import derivatives
from jax_attn._tools.bench.case import BUCKETS, Case

DeviceArray = TypeVar("DeviceArray")
Index = tuple[np.ndarray | slice | int, ...]

CACHE_SCALE = 1 / 32  # The quantisation scale of an 8-bit KV cache.
_POOL_SIZE = 1_000_003  # A prime, so that a long array does not repeat its rows.
_CHECKED_ROWS = 48
_MORE_THAN_ANY_CACHE = 256 << 20  # In bytes.
_PER_KEY = ("key", "value", "t_key", "t_value")  # The other arrays have a row for each query.


def noise(seed: int, shape: Sequence[int], dtype: str, cache_dtype: str | None = None) -> np.ndarray:
    """Standard normal values, which a quantised cache of `cache_dtype` can hold exactly.

    They repeat a pool of values, which takes a hundredth of the time of drawing them all.
    """
    return np.resize(_pool(seed, dtype, cache_dtype)[: math.prod(shape)], shape)


@functools.cache
def _pool(seed: int, dtype: str, cache_dtype: str | None) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(_POOL_SIZE, np.float32)
    if cache_dtype:
        values = (values / CACHE_SCALE).clip(-127, 127).astype(jnp.dtype(cache_dtype)).astype(np.float32) * CACHE_SCALE
    return values.astype(jnp.dtype(dtype))


def relative_bias_of(case: Case) -> dict[str, np.ndarray]:
    """Returns the first two arguments of `Case.relative_biases`."""
    return {"table": noise(4, (case.heads, BUCKETS), "float32"), "buckets": case.buckets()}


def shared_bias_of(case: Case) -> np.ndarray:
    return noise(5, (1, case.heads, case.queries, case.keys), case.dtype)


def lists_of(case: Case, seed: int = 0) -> np.ndarray:
    """The [B,T,1,count] `indices` of a sparse case: distinct visible blocks, in no order, and then -1.

    The blocks that a query sees are divided into equal runs, and it takes a random one from each, and from the last its
    own. So neighbouring queries share keys only by chance, which is the worst case for a processor's cache.
    """
    assert case.chosen
    rng, count = np.random.default_rng(seed), case.chosen // case.block_size
    lists = np.full((case.batch, case.queries, 1, count), -1, np.int32)
    for example in range(case.batch):
        for row, end in enumerate(case.key_range(example, np.arange(case.queries))[1]):
            blocks = -(-end // case.block_size)
            edges = np.linspace(0, blocks, min(blocks, count) + 1).astype(int)
            entries = np.append(rng.integers(edges[:-2], edges[1:-1]), blocks - 1)
            lists[example, row, 0, : len(entries)] = rng.permutation(entries)
    return lists


class Inputs:
    """A case's arrays, on the host and batch-major.

    The check is cheap because its cotangent, the array "probe", is zero outside a few rows of each example. The
    reference then needs only those rows to compute the gradients of all keys and values.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.shapes = {
            "query": (case.batch, case.queries, case.heads, case.head_dim),
            "key": (case.batch, case.keys, case.key_heads, case.head_dim),
            "value": (case.batch, case.keys, case.key_heads, case.value_head_dim),
            "d_output": (case.batch, case.queries, case.heads, case.value_head_dim),
        }
        if case.task in derivatives.DERIVATIVES:
            self.shapes |= {f"t_{name}": self.shapes[name] for name in ("query", "key", "value")}
        # Memory-bound calls cycle through several copies of their inputs, so that no processor cache can hold them.
        self.copies = min(16, -(-_MORE_THAN_ANY_CACHE // case.forward_bytes())) if case.queries == 1 else 1
        self._on_device: dict[object, object] = {}

    def array(self, name: str) -> np.ndarray:
        case = self.case
        if name == "value" and case.latent:
            return self.array("key")[..., : case.value_head_dim]
        if name != "probe":
            cache_dtype = case.cache_dtype if name in ("key", "value") else None
            return noise(list(self.shapes).index(name), self.shapes[name], case.dtype, cache_dtype)
        d_output = self.array("d_output")
        probe = np.zeros_like(d_output)
        for example in range(case.batch):
            probe[example, self.checked_rows(example)] = d_output[example, self.checked_rows(example)]
        return probe

    def arguments(self, put: Callable[[np.ndarray], DeviceArray], copy: int | None = None) -> list[DeviceArray]:
        """Returns the task's arrays in the case's layout: the timed `copy` of them, or by default those to check.

        `put` transfers an array to the device. Contenders that pass the same `put` share their arrays.
        """
        names = ["probe" if name == "d_output" and copy is None else name for name in self.shapes]
        keys = [(put, name, copy or 0) for name in names[: 3 if self.case.task == "forward" else None]]
        for key in keys:
            if key not in self._on_device:
                in_layout = np.moveaxis(self.array(key[1]), 1, self.case.layout.length_axis)
                self._on_device[key] = put(np.ascontiguousarray(in_layout))
        return [cast(DeviceArray, self._on_device[key]) for key in keys]

    def error_of(self, results: Sequence[np.ndarray]) -> float:
        """`results`, in the case's layout, are the output and any gradients for the probe, or a higher derivative."""
        results = [np.moveaxis(x, self.case.layout.length_axis, 1) for x in results[:4]]
        return max(
            comparison.relative_error(got[index], expected)
            for parts in self._expected
            for got, (index, expected) in zip(results, parts, strict=False)
        )

    def checked_rows(self, example: int) -> np.ndarray:
        length = self.case.lengths()[0][example]
        return np.unique(np.linspace(length - 1, 0, _CHECKED_ROWS).astype(int))

    @functools.cached_property
    def _expected(self) -> list[list[tuple[Index, np.ndarray]]]:
        """For the batch's first and last key head: the index of each result's checked part, and its exact values."""
        case, arrays, found = self.case, {name: self.array(name) for name in self.shapes}, []
        group = case.heads // case.key_heads
        for example, key_head in {(0, 0), (case.batch - 1, case.key_heads - 1)}:
            rows, keys = self.checked_rows(example), slice(case.lengths()[1][example])
            heads = slice(key_head * group, (key_head + 1) * group)
            per_query, per_key = (example, rows, heads), (example, keys, key_head)
            parts = [x[per_key] if name in _PER_KEY else x[per_query] for name, x in arrays.items()]
            visible = case.visible(example, rows)
            if case.chosen:
                blocks = np.arange(case.keys) // case.block_size
                visible &= np.stack([np.isin(blocks, entries) for entries in lists_of(case)[example, rows]])
            bias = np.where(visible[:, None, keys], 0, -np.inf)
            if case.relative_bias:
                query, head, key = np.ix_(rows, np.arange(case.heads)[heads], np.arange(case.keys)[keys])
                bias = bias + case.relative_biases(**relative_bias_of(case), head=head, query=query, key=key)
            if case.shared_bias:
                bias = bias + shared_bias_of(case)[0, heads][:, rows, keys].swapaxes(0, 1).astype(np.float64)
            indices: list[Index] = [per_query, per_query, per_key, per_key]  # Of the output, dQ, dK and dV.
            if derivative := derivatives.DERIVATIVES.get(case.task):
                indices = indices[:1] if derivative.is_like_output else indices[1:]
            results = reference.in_float64(functools.partial(_reference, case.task, case.soft_cap), bias, *parts)
            if case.latent:  # The values' gradient is part of the keys'.
                output, d_query, d_key, d_value = results
                results = [output, d_query, d_key + np.pad(d_value, [(0, 0), (0, case.head_dim - case.value_head_dim)])]
            found.append(list(zip(indices, results, strict=False)))
        return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reference(task: str, soft_cap: int | None, bias: Array, *arrays: Array) -> list[Array]:
    """The task's results for one key head. Queries are [rows, group, D], keys [S, D], and `bias` includes the mask."""

    def attention(query: Array, key: Array, value: Array) -> Array:
        operands = (query, key[:, None], value[:, None], bias.swapaxes(0, 1))
        return dot_product_attention(*operands, logits_soft_cap=soft_cap, implementation=reference.IMPLEMENTATION)

    if task in derivatives.DERIVATIVES:
        return derivatives.results_of(task, attention, arrays[:3], arrays[4:], arrays[3])
    output, pull_back = jax.vjp(attention, *arrays[:3])
    return [output, *pull_back(arrays[3])]
