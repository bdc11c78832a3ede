"""The passes of a ring. Queries stay; keys and values go round, with their tangents, and their gradients behind them.

Each pass is three loops: over the chunks of this device's keys, each of which makes a trip of its own; over the
steps of that trip; and over the chunks of this device's queries. So only one chunk is ever in flight.

The innermost loop skips the blocks that have no work, but not on CUDA, where the host would have to wait to learn what
to launch. There the loops are static, the kernels skip by themselves, and a kernel hides every transfer.

Devices skip different blocks, so a collective in that loop would deadlock. Hence a pass is divided over all other mesh
axes as a whole, before it gets here: this code sees one device's arrays, and XLA has nothing left to move between them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._core import primitive
from jax_attn._parallel.ring import schedule, transfers
from jax_attn._parallel.ring.schedule import Part, Shard
from jax_attn._problem import blocks, rows
from jax_attn._problem.blocks import Accumulate
from jax_attn._problem.config import Config
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, ROW_MAX, Arrays, Operand, accumulation_dtype
from jax_attn._problem.option import Mask
from jax_attn._problem.passes import FORWARD, TANGENT, BackwardPass, ForwardPass, Pass
from jax_attn._problem.softmax import Sinks


@dataclass(frozen=True)
class Ring:
    """A `Pass` over the shards that a `group` of devices holds. Lengths and offsets are those of the whole sequence."""

    group: DeviceGroup
    queries: Shard
    keys: Shard
    on_cuda: bool

    def __call__(self, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        if isinstance(pass_, BackwardPass):
            return self._backward(config, arrays, pass_.wrt)
        return (self._forward if isinstance(pass_, ForwardPass) else self._tangent)(config, arrays)

    def local_lengths(self, query_lengths: Array) -> Array:
        """This device's positions rise, so those within a length come first."""
        own = self.queries.position(self.group.index(), jnp.arange(self.queries.length, dtype=jnp.int32))
        is_within = jnp.expand_dims(own, range(query_lengths.ndim)) < query_lengths[..., None]
        return is_within.sum(axis=-1, dtype=jnp.int32)

    def _forward(self, config: Config, arrays: Arrays) -> Arrays:
        def accumulate(config: Config, block: Arrays, totals: Arrays) -> Arrays:
            return rows.merge_two(totals, primitive.run(config, FORWARD, block), config.layout)

        # Attention to no keys is where the totals start: it counts the sinks, once.
        start = primitive.run(config, FORWARD, self._without_keys(config, arrays))
        wide = {name: x.astype(start[ROW_MAX].dtype) for name, x in start.items()}
        return rows.round_output(self._all_trips(config, arrays, accumulate, wide), start[OUTPUT].dtype)

    def _tangent(self, config: Config, arrays: Arrays) -> Arrays:
        operands = rows.drop_output(arrays)
        of_sinks = primitive.run(config, TANGENT, self._without_keys(config, operands))
        sums = self._all_trips(config, operands, functools.partial(_add_block, TANGENT), of_sinks)
        return rows.normalise_tangents(sums, arrays, config.layout)

    def _backward(self, config: Config, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        wide = accumulation_dtype(arrays[QUERY].dtype)
        gradients = {}
        if from_rows := tuple(name for name in wrt if name in config.gradients_from_rows(arrays)):
            gradients = primitive.run(config, BackwardPass(from_rows), self._without_keys(config, arrays))

        # A key's gradient is whole after its one trip, so it is wide only on the way.
        rest = BackwardPass(tuple(name for name in wrt if name not in from_rows))
        start = {name.gradient: jnp.zeros_like(arrays[name], None if "s" in name.axes else wide) for name in rest.wrt}
        # Each row's `delta` is found once, unless it may have to match products in TF32, which only the kernels know.
        if not (self.on_cuda and arrays[QUERY].dtype == jnp.float32):
            arrays = rows.fold_output_into_cotangent(arrays, config.layout)
        if start:
            gradients |= self._all_trips(
                replace(config, has_all_keys=False), arrays, functools.partial(_add_block, rest), start
            )
        return {name: x.astype(arrays[name.wrt].dtype) for name, x in gradients.items()}

    def _without_keys(self, config: Config, arrays: Arrays) -> Arrays:
        """This device's queries, with no keys."""
        block = blocks.cut(config, arrays, "s", 0, 0)
        if QUERY_LENGTHS in block:
            block[QUERY_LENGTHS] = self.local_lengths(block[QUERY_LENGTHS])
        return block

    def _all_trips(self, config: Config, arrays: Arrays, accumulate: Accumulate, totals: Arrays) -> Arrays:
        """`totals` after `accumulate` has seen every block of the score matrix that they have a part in."""
        config = config.without(Sinks)
        own_keys, staying = blocks.partition(config, config.select(arrays), "s")
        trips = schedule.trips(config, self.queries, self.keys)

        def one_chunk(chunk: Array, totals: Arrays) -> Arrays:
            place = chunk * self.keys.chunk
            of_keys, of_queries = blocks.partition(config, totals, "s")

            @functools.partial(jax.jit, static_argnums=0)  # To be traced once for the first, the middle and last steps.
            def visit(part: Part, distance: Array, keys: Arrays, of_queries: Arrays) -> tuple[Arrays, Arrays]:
                wide = accumulation_dtype(keys[KEY].dtype)
                owed = {name: jnp.zeros_like(keys[name.wrt], wide) for name in of_keys}
                first_key = self.keys.position((self.group.index() - distance) % self.keys.devices, place)
                found = self._visit(config, staying | keys, part, first_key, accumulate, owed | of_queries)
                return blocks.partition(config, found, "s")

            keys = blocks.cut(config, own_keys, "s", place, self.keys.chunk)
            owed: Arrays = {}
            for trip, at_home in zip(trips, self._at_home(trips, bool(of_keys)), strict=True):
                more, of_queries = self._travel(trip, at_home, visit, keys, of_queries)
                owed = _added(owed, more)
            return blocks.paste(config, of_keys, "s", place, owed) | of_queries

        return _loop(range(self.keys.chunks), one_chunk, totals)

    def _at_home(self, trips: list[range], has_return: bool) -> list[tuple[Part, Part]]:
        """For each trip, the queries that meet our own keys while those leave, and while their gradients return."""
        nobody = Part(self.queries, range(0))
        if not self.on_cuda or len(trips[0]) == 1:
            return [(self.queries.parts(1)[0], nobody), (nobody, nobody)][: len(trips)]
        if not has_return:
            return [(part, nobody) for part in self.queries.parts(len(trips))]
        parts = self.queries.parts(2 * len(trips))
        return list(zip(parts[::2], parts[1::2], strict=True))

    def _travel(
        self, trip: range, at_home: tuple[Part, Part], visit: Callable[..., Any], keys: Arrays, totals: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Sends `keys` on a trip. Returns what all devices' visits owe them, and this device's `totals`."""
        (everyone,), (leaving, returning) = self.queries.parts(1), at_home

        def send_and_visit(sent: Arrays, by: int, part: Part, distance: Any, keys: Arrays, totals: Arrays) -> Any:
            """Neither needs anything of the other, so the transfer can be under way while the kernels run."""
            distance = jnp.asarray(distance, jnp.int32)
            if not self.on_cuda:
                return transfers.send(self.group, sent, by), *visit(part, distance, keys, totals)
            # Without the barriers, XLA would put two visits under one transfer, and none under the next.
            sent, parted = transfers.joined(sent)
            sent, keys, totals = lax.optimization_barrier((sent, keys, totals))
            arrived, found = lax.optimization_barrier(
                (transfers.send(self.group, sent, by), visit(part, distance, keys, totals))
            )
            return parted(arrived), *found

        def step(distance: Any, state: tuple[Arrays, ...], part: Part = everyone, onward: bool = True) -> Any:
            keys, owed, totals = state
            arrived, more, totals = send_and_visit(
                (keys if onward else {}) | owed, trip.step, part, distance, keys, totals
            )
            return {name: arrived.pop(name) for name in keys if onward}, _added(arrived, more), totals

        state = step(0, (keys, {}, totals), leaving, onward=len(trip) > 1)
        if len(trip) > 1:
            state = step(trip[-1], _loop(trip[1:-1], step, state), onward=False)
        _, owed, totals = state
        if not returning.chunks:
            return transfers.send(self.group, owed, -trip[-1]), totals
        arrived, more, totals = send_and_visit(owed, -trip[-1], returning, 0, keys, totals)
        return _added(arrived, more), totals

    def _visit(
        self, config: Config, arrays: Arrays, part: Part, first_key: Array, accumulate: Accumulate, totals: Arrays
    ) -> Any:
        """`totals` after each chunk of a part of this device's queries has met the one chunk of keys in `arrays`."""
        size, indices = part.shard.chunk, jnp.arange(part.shard.chunks, dtype=jnp.int32)
        first_queries = part.shard.position(self.group.index(), indices * size)

        def meet(chunk: Array, totals: Arrays) -> Arrays:
            place = chunk * size
            block = config.at_block(blocks.cut(config, arrays, "t", place, size), first_queries[chunk], first_key)
            found = accumulate(*block, blocks.cut(config, totals, "t", place, size))
            return blocks.paste(config, totals, "t", place, found)

        if self.on_cuda or not config.find(Mask) or not part.chunks:
            return _loop(part.chunks, meet, totals)
        visible = config.visible(config.grid(arrays, first_queries, first_key[None], (size, self.keys.chunk)))
        visible = visible[..., 0].any(axis=range(visible.ndim - 2))  # To any example.

        is_own = (indices >= part.chunks.start) & (indices < part.chunks.stop)
        return blocks.loop_where(visible & is_own, meet, totals)


def _add_block(pass_: Pass, config: Config, block: Arrays, totals: Arrays) -> Arrays:
    parts = primitive.run(config, pass_, block)
    return {name: total + parts[name].astype(total.dtype) for name, total in totals.items()}


def _added(earlier: Arrays, more: Arrays) -> Arrays:
    return more | {name: x + more[name] for name, x in earlier.items()}


def _loop(indices: range, body: Callable[[Any, Any], Any], state: Any) -> Any:
    if len(indices) <= 1:
        return body(indices[0], state) if indices else state
    return lax.scan(lambda state, i: (body(i, state), None), state, jnp.asarray(indices, jnp.int32))[0]
