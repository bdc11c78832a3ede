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

from jax_attn._api.merge import weigh_parts
from jax_attn._api.ring import chunks, schedule
from jax_attn._api.ring.schedule import Shard
from jax_attn._core import primitives
from jax_attn._core.passes import Arrays
from jax_attn._problem import blocks
from jax_attn._problem.problem import Config, Forward, accumulation_dtype, axes_of

# From a block's operands and the totals so far, both cut to that block, to the new totals.
Accumulate = Callable[[Arrays, Arrays], Arrays]

_MASKING = {"query_lengths", "key_lengths", "query_segments"}


@dataclass(frozen=True)
class Ring:
    """The `Passes` over shards along `axes`. Lengths and offsets are those of the whole sequence."""

    axes: tuple[Any, ...]
    queries: Shard
    keys: Shard

    def forward(self, config: Config, arrays: Arrays) -> Forward:
        def accumulate(block: Arrays, totals: Arrays) -> Arrays:
            parts = Forward(**totals), primitives.forward(config, block)
            outputs, row_maxes, log_sums = zip(*parts, strict=True)
            shares, row_max, log_sum = weigh_parts(jnp.stack(row_maxes), jnp.stack(log_sums))
            shares = jnp.moveaxis(shares, -1, 1 if config.time_major else -2)[..., None]
            output = shares[0] * outputs[0] + shares[1] * outputs[1].astype(shares.dtype)
            return Forward(output, row_max, log_sum)._asdict()

        # Attention to no keys is where the totals start: it counts the sinks, once.
        start = primitives.forward(config, self._without_keys(config, arrays))
        start = start._replace(output=start.output.astype(start.row_max.dtype))
        result = Forward(**self._all_rounds(config, arrays, accumulate, start._asdict()))
        return result._replace(output=result.output.astype(arrays["query"].dtype))

    def backward(self, config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        wide = accumulation_dtype(arrays["query"].dtype)
        gradients = {}
        if "d_sinks" in wanted:
            gradients = primitives.backward(config, self._without_keys(config, arrays), ("d_sinks",))

        # The output matters only through one number a row, so it need not be kept.
        arrays = dict(arrays)
        alignment = (arrays["d_output"].astype(wide) * arrays.pop("output").astype(wide)).sum(axis=-1)
        alignment = jnp.moveaxis(alignment, 0 if config.time_major else -2, -1)
        arrays["d_log_sum_exp"] = arrays.get("d_log_sum_exp", 0) - alignment

        def accumulate(block: Arrays, totals: Arrays) -> Arrays:
            parts = primitives.backward(config, block, tuple(totals))
            return {name: total + parts[name].astype(wide) for name, total in totals.items()}

        # A key's gradient is whole after its one round, so it is wide only on the way.
        start = {
            name: jnp.zeros_like(arrays[name.removeprefix("d_")], None if "s" in axes_of(name, config) else wide)
            for name in wanted
            if name != "d_sinks"
        }
        if start:
            gradients |= self._all_rounds(config, arrays, accumulate, start)
        return {name: x.astype(arrays[name.removeprefix("d_")].dtype) for name, x in gradients.items()}

    def _without_keys(self, config: Config, arrays: Arrays) -> Arrays:
        """This device's queries, with no keys. Its positions rise, so those within a length come first."""
        block = chunks.cut(config, arrays, "s", 0, 0)
        if "query_lengths" in block:
            own = self.queries.position(lax.axis_index(self.axes), jnp.arange(self.queries.length, dtype=jnp.int32))
            block["query_lengths"] = (own < block["query_lengths"][..., None]).sum(axis=-1, dtype=jnp.int32)
        return block

    def _all_rounds(self, config: Config, arrays: Arrays, accumulate: Accumulate, totals: Arrays) -> Arrays:
        """`totals` after `accumulate` has seen every block of the score matrix that they have a part in."""
        own_keys, staying = chunks.partition(config, arrays, "s")
        staying.pop("sinks", None)
        distances = schedule.distances(config, self.queries, self.keys, "offsets" in arrays)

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
        places = jnp.arange(0, self.queries.length, size, dtype=jnp.int32)
        first_queries = self.queries.position(lax.axis_index(self.axes), places)

        def meet(chunk: Array, totals: Arrays) -> Arrays:
            place = chunk * size
            block = blocks.from_corner(
                config, chunks.cut(config, arrays, "t", place, size), first_queries[chunk], first_key
            )
            return chunks.paste(
                config, totals, "t", place, accumulate(block, chunks.cut(config, totals, "t", place, size))
            )

        if config.left is None and config.right is None and not _MASKING & arrays.keys():
            return _loop(range(self.queries.chunks), meet, totals)
        visible = schedule.may_see(config, arrays, first_queries, first_key, (size, self.keys.chunk))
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
