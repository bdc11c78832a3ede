"""The forward and backward passes of a ring. Queries stay; keys and values go round, with their gradients behind them.

Both passes are three loops: over the chunks of this device's keys, each of which makes a round of its own; over the
steps of that round; and over those chunks of this device's queries that may see the visiting keys. So only one chunk
is ever in flight, and a kernel is called only on a block that has work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._api.ring import chunks, schedule
from jax_attn._api.ring.schedule import Shard
from jax_attn._core import primitives
from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays, accumulation_dtype
from jax_attn._problem.option import Mask
from jax_attn._problem.signature import is_forward
from jax_attn._problem.softmax import Sinks

# From a block's call and the totals so far, cut to that block, to the new totals.
Accumulate = Callable[[Config, Arrays, Arrays], Arrays]


@dataclass(frozen=True)
class Ring:
    """A `Pass` over shards along `axes`. Lengths and offsets are those of the whole sequence."""

    axes: tuple[Any, ...]
    queries: Shard
    keys: Shard

    def __call__(self, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
        return (self._forward if is_forward(outputs) else self._backward)(config, arrays, outputs)

    def _forward(self, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
        def accumulate(config: Config, block: Arrays, totals: Arrays) -> Arrays:
            return rows.merge_two(totals, primitives.run(config, block, outputs), config.time_major)

        # Attention to no keys is where the totals start: it counts the sinks, once.
        start = primitives.run(config, self._without_keys(config, arrays), outputs)
        wide = start | {"output": start["output"].astype(start["row_max"].dtype)}
        results = self._all_rounds(config, arrays, accumulate, wide)
        return {name: results[name].astype(x.dtype) for name, x in start.items()}

    def _backward(self, config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        wide = accumulation_dtype(arrays["query"].dtype)
        gradients = {}
        if from_rows := tuple(name for name in wanted if name in config.gradients_from_rows(arrays)):
            gradients = primitives.run(config, self._without_keys(config, arrays), from_rows)

        # The output matters only through one number a row, so it need not be kept.
        arrays = dict(arrays)
        alignment = rows.row_dots(arrays["d_output"], arrays.pop("output"), config.time_major)
        arrays["d_log_sum_exp"] = arrays.get("d_log_sum_exp", 0) - alignment

        def accumulate(config: Config, block: Arrays, totals: Arrays) -> Arrays:
            parts = primitives.run(config, block, tuple(totals))
            return {name: total + parts[name].astype(wide) for name, total in totals.items()}

        # A key's gradient is whole after its one round, so it is wide only on the way.
        start = {
            name: jnp.zeros_like(arrays[name.removeprefix("d_")], None if "s" in config.axes_of(name) else wide)
            for name in wanted
            if name not in gradients
        }
        if start:
            gradients |= self._all_rounds(config, arrays, accumulate, start)
        return {name: x.astype(arrays[name.removeprefix("d_")].dtype) for name, x in gradients.items()}

    def _without_keys(self, config: Config, arrays: Arrays) -> Arrays:
        """This device's queries, with no keys. Its positions rise, so those within a length come first."""
        block = chunks.cut(config, arrays, "s", 0, 0)
        if "query_lengths" in block:
            own = self.queries.position(lax.axis_index(self.axes), jnp.arange(self.queries.length, dtype=jnp.int32))
            lengths = block["query_lengths"]
            is_within = jnp.expand_dims(own, range(lengths.ndim)) < lengths[..., None]
            block["query_lengths"] = is_within.sum(axis=-1, dtype=jnp.int32)
        return block

    def _all_rounds(self, config: Config, arrays: Arrays, accumulate: Accumulate, totals: Arrays) -> Arrays:
        """`totals` after `accumulate` has seen every block of the score matrix that they have a part in."""
        config = config.keeping(lambda option: not isinstance(option, Sinks))
        own_keys, staying = chunks.partition(config, config.own(arrays), "s")
        distances = schedule.distances(config, self.queries, self.keys)

        def one_round(chunk: Array, totals: Arrays) -> Arrays:
            place = chunk * self.keys.chunk
            of_keys, of_queries = chunks.partition(config, totals, "s")

            @jax.jit  # To be traced once for the first, the middle and the last steps.
            def visit(distance: Array, keys: Arrays, of_queries: Arrays) -> tuple[Arrays, Arrays]:
                wide = accumulation_dtype(keys["key"].dtype)
                owed = {name: jnp.zeros_like(keys[name.removeprefix("d_")], wide) for name in of_keys}
                first_key = self.keys.position((lax.axis_index(self.axes) - distance) % self.keys.devices, place)
                found = self._visit(config, staying | keys, first_key, accumulate, owed | of_queries)
                return chunks.partition(config, found, "s")

            keys = chunks.cut(config, own_keys, "s", place, self.keys.chunk)
            owed, of_queries = self._circulate(distances, visit, keys, of_queries)
            return chunks.paste(config, of_keys, "s", place, owed) | of_queries

        return _loop(range(self.keys.chunks), one_round, totals)

    def _circulate(self, distances: range, visit: Callable[..., Any], keys: Arrays, totals: Arrays) -> Any:
        """Sends `keys` round. Returns what all devices' visits owe them, and this device's `totals`."""

        def step(distance: Any, state: tuple[Arrays, Arrays, Arrays], is_last: bool = False) -> Any:
            keys, owed, totals = state
            # The visit needs neither of these, so both can be under way while its kernels run.
            following = {} if is_last else chunks.send(self.axes, keys, 1)
            earlier = chunks.send(self.axes, owed, 1)
            owed, totals = visit(jnp.asarray(distance, jnp.int32), keys, totals)
            return following, owed | {name: x + owed[name] for name, x in earlier.items()}, totals

        state: Any = chunks.send(self.axes, keys, distances[0]), {}, totals
        if len(distances) > 1:
            state = _loop(distances[1:-1], step, step(distances[0], state))
        _, owed, totals = step(distances[-1], state, is_last=True)
        return chunks.send(self.axes, owed, -distances[-1]), totals

    def _visit(self, config: Config, arrays: Arrays, first_key: Array, accumulate: Accumulate, totals: Arrays) -> Any:
        """`totals` after each chunk of this device's queries has met the one chunk of keys in `arrays`."""
        size = self.queries.chunk
        places = jnp.arange(self.queries.chunks, dtype=jnp.int32) * size
        first_queries = self.queries.position(lax.axis_index(self.axes), places)

        def meet(chunk: Array, totals: Arrays) -> Arrays:
            place = chunk * size
            block = config.at_block(chunks.cut(config, arrays, "t", place, size), first_queries[chunk], first_key)
            found = accumulate(*block, chunks.cut(config, totals, "t", place, size))
            return chunks.paste(config, totals, "t", place, found)

        if not config.find(Mask):
            return _loop(range(self.queries.chunks), meet, totals)
        visible = config.visible(config.grid(arrays, first_queries, first_key[None], (size, self.keys.chunk)))
        visible = visible[..., 0].any(axis=range(visible.ndim - 2))  # To any example.
        indices = jnp.arange(self.queries.chunks, dtype=jnp.int32)

        def first_from(chunk: Array | int) -> Array:
            return jnp.where(visible & (indices >= chunk), indices, self.queries.chunks).min()

        # A loop that skips, where a conditional would have XLA copy the totals.
        return lax.while_loop(
            lambda state: state[0] < self.queries.chunks,
            lambda state: (first_from(state[0] + 1), meet(*state)),
            (first_from(0), totals),
        )[1]


def _loop(indices: range, body: Callable[[Any, Any], Any], state: Any) -> Any:
    if len(indices) <= 1:
        return body(indices[0], state) if indices else state
    return lax.scan(lambda state, i: (body(i, state), None), state, jnp.asarray(indices, jnp.int32))[0]
