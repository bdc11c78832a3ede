"""The passes of ring attention. Queries stay; keys and values go round with their tangents, followed by dK and dV.

Each pass is three nested loops: over the chunks of this device's keys; over the steps of that chunk's route round the
ring; and over the chunks of this device's queries. So only one chunk is ever in flight.

The innermost loop skips the blocks that have no work, but not on CUDA, where the host would have to wait to learn what
to launch. There the loops are static, the kernels skip by themselves, and every transfer overlaps with a kernel.

Devices skip different blocks, so a collective in that loop would deadlock. Hence a pass is divided over all other mesh
axes as a whole, before it gets here: this code sees one device's arrays, and XLA has nothing left to move between them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._core import primitive
from jax_attn._parallel.ring import schedule, transfers
from jax_attn._parallel.ring.schedule import ChunkRange, Shard
from jax_attn._problem import Arrays, Config, Operand, Pass, blocks, rows
from jax_attn._problem.blocks import Accumulate
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, ROW_MAX, accumulation_dtype
from jax_attn._problem.option import Mask
from jax_attn._problem.passes import FORWARD, TANGENT, BackwardPass, ForwardPass
from jax_attn._problem.softmax import Sinks

State = TypeVar("State")
Index = Array | int
# Runs some query chunks against the chunk of keys that started so many devices back. Takes those two, the keys, and the
# totals of the queries. Returns these keys' dK and dV, and the new totals.
RunStep = Callable[[ChunkRange, Array, Arrays, Arrays], tuple[Arrays, Arrays]]
RouteState = tuple[Arrays, Arrays, Arrays]  # The keys in hand, their dK and dV so far, and the totals of the queries.


@dataclass(frozen=True)
class Ring:
    """A `Runner` over the shards that a `group` of devices holds. Lengths and offsets are the whole sequence's."""

    group: DeviceGroup
    queries: Shard
    keys: Shard
    on_cuda: bool

    def __call__(self, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        if isinstance(pass_, BackwardPass):
            return self._backward(config, arrays, pass_.wrt)
        return (self._forward if isinstance(pass_, ForwardPass) else self._tangent)(config, arrays)

    def local_lengths(self, query_lengths: Array) -> Array:
        """See `Composite`. A device's positions rise, also in zigzag order, so those within a length come first."""
        positions = self.queries.position(self.group.index(), jnp.arange(self.queries.length, dtype=jnp.int32))
        is_within = jnp.expand_dims(positions, range(query_lengths.ndim)) < query_lengths[..., None]
        return is_within.sum(axis=-1, dtype=jnp.int32)

    def _forward(self, config: Config, arrays: Arrays) -> Arrays:
        def accumulate(config: Config, block: Arrays, totals: Arrays) -> Arrays:
            return rows.merge_parts([totals, primitive.run(config, FORWARD, block)], config.layout)

        # The totals start as attention to no keys, which counts the sinks exactly once.
        start = primitive.run(config, FORWARD, self._without_keys(config, arrays))
        wide = {result: x.astype(start[ROW_MAX].dtype) for result, x in start.items()}
        return rows.round_output(self._over_all_blocks(config, arrays, accumulate, wide), start[OUTPUT].dtype)

    def _tangent(self, config: Config, arrays: Arrays) -> Arrays:
        operands = rows.drop_output(arrays)
        of_sinks = primitive.run(config, TANGENT, self._without_keys(config, operands))
        sums = self._over_all_blocks(config, operands, functools.partial(_add_block, TANGENT), of_sinks)
        return rows.normalise_tangents(sums, arrays, config.layout)

    def _backward(self, config: Config, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        wide, gradients = accumulation_dtype(arrays[QUERY].dtype), {}
        if from_rows := tuple(operand for operand in wrt if operand in config.gradients_from_rows(arrays)):
            gradients = primitive.run(config, BackwardPass(from_rows), self._without_keys(config, arrays))
        rest = BackwardPass(tuple(operand for operand in wrt if operand not in from_rows))
        # A chunk's dK and dV are complete after its one route, so they are float32 only on the way.
        start = {each.gradient: jnp.zeros_like(arrays[each], None if "s" in each.axes else wide) for each in rest.wrt}
        # Each row's `delta` is computed once, unless it may have to match TF32 products, which only the kernels know.
        if not (self.on_cuda and arrays[QUERY].dtype == jnp.float32):
            arrays = rows.fold_output_into_cotangent(arrays, config.layout)
        if start:
            accumulate = functools.partial(_add_block, rest)
            gradients |= self._over_all_blocks(replace(config, has_all_keys=False), arrays, accumulate, start)
        return {gradient: x.astype(arrays[gradient.wrt].dtype) for gradient, x in gradients.items()}

    def _without_keys(self, config: Config, arrays: Arrays) -> Arrays:
        """The arrays of a call that has this device's queries and no keys."""
        block = blocks.cut(config, arrays, "s", 0, 0)
        if QUERY_LENGTHS in block:
            block[QUERY_LENGTHS] = self.local_lengths(block[QUERY_LENGTHS])
        return block

    def _over_all_blocks(self, config: Config, arrays: Arrays, accumulate: Accumulate, totals: Arrays) -> Arrays:
        """Returns `totals` after `accumulate` has seen every block of the score matrix that contributes to them."""
        config = config.without(Sinks)
        local_keys, stationary = blocks.partition(config, config.select(arrays), "s")
        routes = schedule.routes(config, self.queries, self.keys)

        def one_chunk(chunk: Index, totals: Arrays) -> Arrays:
            start = chunk * self.keys.chunk
            key_totals, query_totals = blocks.partition(config, totals, "s")

            @functools.partial(jax.jit, static_argnums=0)  # So that the first, middle and last steps share one trace.
            def run_step(queries: ChunkRange, distance: Array, keys: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
                wide = accumulation_dtype(keys[KEY].dtype)
                totals = {gradient: jnp.zeros_like(keys[gradient.wrt], wide) for gradient in key_totals} | totals
                first_key = self.keys.position((self.group.index() - distance) % self.keys.devices, start)
                totals = self._over_query_chunks(config, stationary | keys, queries, first_key, accumulate, totals)
                return blocks.partition(config, totals, "s")

            keys = blocks.cut(config, local_keys, "s", start, self.keys.chunk)
            key_gradients: Arrays = {}
            for route, local_work in zip(routes, self._split_local_work(routes, bool(key_totals)), strict=True):
                more, query_totals = self._circulate(route, local_work, run_step, keys, query_totals)
                key_gradients = _add(key_gradients, more)
            return blocks.paste(config, key_totals, "s", start, key_gradients) | query_totals

        return _loop(range(self.keys.chunks), one_chunk, totals)

    def _split_local_work(self, routes: list[range], gradients_return: bool) -> list[tuple[ChunkRange, ChunkRange]]:
        """For each route, the query chunks that attend to this device's own keys while those are being sent, and while
        their gradients are coming back. On CUDA, that gives each of those transfers a kernel to overlap with."""
        none = ChunkRange(self.queries, range(0))
        if not self.on_cuda or len(routes[0]) == 1:
            return [(self.queries.split(1)[0], none), (none, none)][: len(routes)]
        if not gradients_return:
            return [(part, none) for part in self.queries.split(len(routes))]
        parts = self.queries.split(2 * len(routes))
        return list(zip(parts[::2], parts[1::2], strict=True))

    def _circulate(
        self, route: range, local_work: tuple[ChunkRange, ChunkRange], run_step: RunStep, keys: Arrays, totals: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Sends `keys` along a route. Returns their accumulated dK and dV, and the totals of this device's queries."""
        (all_queries,), (while_sending, while_returning) = self.queries.split(1), local_work

        def send_and_run(sent: Arrays, by: int, queries: ChunkRange, distance: Index, *arrays: Arrays) -> RouteState:
            """Neither depends on the other, so the transfer can be under way while the kernels run."""
            distance = jnp.asarray(distance, jnp.int32)
            if not self.on_cuda:
                return transfers.send(self.group, sent, by), *run_step(queries, distance, *arrays)
            # Without the barriers, XLA would overlap two steps with one transfer, and none with the next.
            sent, unpack = transfers.pack(sent)
            sent, arrays = lax.optimization_barrier((sent, arrays))
            arrived, (gradients, totals) = lax.optimization_barrier(
                (transfers.send(self.group, sent, by), run_step(queries, distance, *arrays))
            )
            return unpack(arrived), gradients, totals

        def step(
            distance: Index, state: RouteState, queries: ChunkRange = all_queries, last: bool = False
        ) -> RouteState:
            keys, gradients, totals = state
            sent = gradients if last else keys | gradients
            arrived, more, totals = send_and_run(sent, route.step, queries, distance, keys, totals)
            return {operand: arrived.pop(operand) for operand in keys if not last}, _add(arrived, more), totals

        state = step(0, (keys, {}, totals), while_sending, last=len(route) == 1)
        if len(route) > 1:
            state = step(route[-1], _loop(route[1:-1], step, state), last=True)
        _, gradients, totals = state
        if not while_returning.chunks:
            return transfers.send(self.group, gradients, -route[-1]), totals
        arrived, more, totals = send_and_run(gradients, -route[-1], while_returning, 0, keys, totals)
        return _add(arrived, more), totals

    def _over_query_chunks(
        self,
        config: Config,
        arrays: Arrays,
        queries: ChunkRange,
        first_key: Array,
        accumulate: Accumulate,
        totals: Arrays,
    ) -> Arrays:
        """Returns `totals` after each chunk of `queries` has attended to the one chunk of keys in `arrays`."""
        size, indices = queries.shard.chunk, jnp.arange(queries.shard.chunks, dtype=jnp.int32)
        first_queries = queries.shard.position(self.group.index(), indices * size)

        def one_block(chunk: Index, totals: Arrays) -> Arrays:
            start = chunk * size
            block = config.at_block(blocks.cut(config, arrays, "t", start, size), first_queries[chunk], first_key)
            updated = accumulate(*block, blocks.cut(config, totals, "t", start, size))
            return blocks.paste(config, totals, "t", start, updated)

        if self.on_cuda or not config.find(Mask) or not queries.chunks:
            return _loop(queries.chunks, one_block, totals)
        visible = config.visible(config.grid(arrays, first_queries, first_key[None], (size, self.keys.chunk)))
        visible = visible[..., 0].any(axis=range(visible.ndim - 2))  # In any example and head.
        is_in_range = (indices >= queries.chunks.start) & (indices < queries.chunks.stop)
        return blocks.loop_where(visible & is_in_range, one_block, totals)


def _add_block(pass_: Pass, config: Config, block: Arrays, totals: Arrays) -> Arrays:
    parts = primitive.run(config, pass_, block)
    return {result: total + parts[result].astype(total.dtype) for result, total in totals.items()}


def _add(earlier: Arrays, more: Arrays) -> Arrays:
    return more | {operand: x + more[operand] for operand, x in earlier.items()}


def _loop(indices: range, body: Callable[[Index, State], State], state: State) -> State:
    if len(indices) <= 1:
        return body(indices[0], state) if indices else state
    return lax.scan(lambda state, i: (body(i, state), None), state, jnp.asarray(indices, jnp.int32))[0]
