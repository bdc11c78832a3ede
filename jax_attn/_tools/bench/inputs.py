"""A case's random inputs, and the float64 reference that each contender must match before it is timed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.attention import dot_product_attention
from jax_attn._core.verification import comparison, reference
from jax_attn._tools.bench import derivatives
from jax_attn._tools.bench.case import BUCKETS, Case

_POOL = 1_000_003  # A prime, so that a long array does not repeat its rows.
_CHECKED_ROWS = 48
QUANTUM = 1 / 32  # The scale of a quantised cache.
_BEYOND_CACHES = 256 << 20


def noise(seed: int, shape: Sequence[int], dtype: str, stored: str | None = None) -> np.ndarray:
    """Standard normal values. Repeating a pool takes a hundredth of the time of drawing them all.

    They are such that a cache of the dtype `stored` holds them exactly.
    """
    return np.resize(_pool(seed, dtype, stored)[: math.prod(shape)], shape)


@functools.cache
def _pool(seed: int, dtype: str, stored: str | None) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(_POOL, np.float32)
    if stored:
        values = (values / QUANTUM).clip(-127, 127).astype(jnp.dtype(stored)).astype(np.float32) * QUANTUM
    return values.astype(jnp.dtype(dtype))


def relative_bias_of(case: Case) -> dict[str, np.ndarray]:
    """The first two arguments of `Case.relative_biases`."""
    return {"table": noise(4, (case.heads, BUCKETS), "float32"), "buckets": case.buckets()}


def shared_bias_of(case: Case) -> np.ndarray:
    return noise(5, (1, case.heads, case.queries, case.keys), case.dtype)


class Inputs:
    """Host arrays, batch-major.

    The check costs little because its cotangent, `probe`, is zero outside a few rows of each example: then the
    gradients of all keys and values follow from those rows alone.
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
        # Where bandwidth is the limit, calls take turns with several copies, so that no cache holds their inputs.
        self.copies = min(16, -(-_BEYOND_CACHES // case.forward_bytes())) if case.queries == 1 else 1
        self._placed: dict[Any, Any] = {}

    def array(self, name: str) -> np.ndarray:
        case = self.case
        if name == "value" and case.latent:
            return self.array("key")[..., : case.value_head_dim]
        if name != "probe":
            stored = case.cache_dtype if name in ("key", "value") else None
            return noise(list(self.shapes).index(name), self.shapes[name], case.dtype, stored)
        d_output = self.array("d_output")
        probe = np.zeros_like(d_output)
        for example in range(self.case.batch):
            probe[example, self._rows(example)] = d_output[example, self._rows(example)]
        return probe

    def placed(self, place: Callable[[np.ndarray], Any], name: str, copy: int = 0) -> Any:
        """An array in the case's layout, as `place` makes it. The contenders of one framework share it."""
        if (place, name, copy) not in self._placed:
            array = self.array(name)
            self._placed[place, name, copy] = place(array.swapaxes(0, 1).copy() if self.case.time_major else array)
        return self._placed[place, name, copy]

    def error_of(self, results: Sequence[np.ndarray]) -> float:
        """In the case's layout: of the output, of it and three gradients for `probe`, or of a highest derivative."""
        results = [x.swapaxes(0, 1) if self.case.time_major else x for x in results[:4]]
        return max(
            comparison.relative_error(got[example, positions, heads], expected)
            for example, parts in self._expected
            for got, (positions, heads, expected) in zip(results, parts, strict=False)
        )

    def _rows(self, example: int) -> np.ndarray:
        length = self.case.lengths()[0][example]
        return np.unique(np.linspace(length - 1, 0, _CHECKED_ROWS).astype(int))

    @functools.cached_property
    def _expected(self) -> list[tuple[int, list[tuple[Any, Any, np.ndarray]]]]:
        """For the first key head of the first example and the last of the last: each result's part, and its place."""
        case, arrays, found = self.case, [self.array(name) for name in self.shapes], []
        group = case.heads // case.key_heads
        for example, key_head in {(0, 0), (case.batch - 1, case.key_heads - 1)}:
            rows, keys = self._rows(example), slice(case.lengths()[1][example])
            of_queries, of_keys = (rows, slice(key_head * group, (key_head + 1) * group)), (keys, key_head)
            places: tuple[Any, ...] = (of_queries, of_keys, of_keys, of_queries, of_queries, of_keys, of_keys)[
                : len(arrays)
            ]
            parts = [x[example][place] for x, place in zip(arrays, places, strict=True)]
            bias = np.where(case.visible(example, rows)[:, None, keys], 0, -np.inf)
            if case.relative_bias:
                query, head, key = np.ix_(rows, np.arange(case.heads)[of_queries[1]], np.arange(case.keys)[keys])
                bias = bias + case.relative_biases(**relative_bias_of(case), head=head, query=query, key=key)
            if case.shared_bias:
                bias = bias + shared_bias_of(case)[0, of_queries[1]][:, rows, keys].swapaxes(0, 1).astype(np.float64)
            derivative = derivatives.DERIVATIVES.get(case.task)
            places = places[: 1 if derivative.is_like_output else 3] if derivative else (of_queries, *places[:3])
            results = reference.in_float64(functools.partial(_of_one_key_head, case.task, case.soft_cap), bias, *parts)
            found.append((example, [(*place, x) for place, x in zip(places, results, strict=False)]))
        return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_one_key_head(task: str, soft_cap: int | None, bias: Array, *arrays: Array) -> list[Array]:
    """The task's results. Queries are [rows, group, D], keys [S, D], and the bias has the mask in it."""

    def attend(query: Array, key: Array, value: Array) -> Array:
        options: dict[str, Any] = {"logits_soft_cap": soft_cap, "implementation": reference.IMPLEMENTATION}
        return dot_product_attention(query, key[:, None], value[:, None], bias.swapaxes(0, 1), **options)

    query, key, value, d_output, *direction = arrays
    if task in derivatives.DERIVATIVES:
        return derivatives.results_of(
            task, attend, (query, key, value), (direction[0], direction[1], direction[2]), d_output
        )
    output, pull_back = jax.vjp(attend, query, key, value)
    return [output, *pull_back(d_output)]
