"""How busy the backward pass's blocks keep an H100, in a model that knows only the launch's parameters."""

import heapq

import jax
import pytest

from jax_attn._backends.cuda import source
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.operands import OUTPUT, QUERY, ROW_MAX, ROW_SUM
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import problem_of

MULTIPROCESSORS = 132
# (batch, heads, key heads, length)
SHAPES = [
    *((1, 32, 8, length) for length in (4096, 8192, 16384, 32768)),
    *((2, 32, 8, length) for length in (4096, 8192)),
    *((4, 32, 8, length) for length in (2048, 4096, 8192)),
    *((1, *heads, 8192) for heads in [(64, 8), (32, 4), (28, 4), (8, 1)]),
    *[(4, 16, 1, 4096), (1, 24, 8, 4608), (2, 16, 16, 8192)],
]


class CapturedError(Exception):
    pass


@pytest.fixture
def backward_launch(monkeypatch):
    """A function that returns the backward launch's tiles and parameters, without compiling anything."""

    def capture(file, problem, tiles, parameters):
        raise CapturedError(tiles, parameters)

    def launch_for(batch, heads, key_heads, length, is_causal):
        call = SampleCall(
            batch=batch, heads=heads, key_heads=key_heads, query_length=length, options=("causal",) * is_causal
        )
        problem = problem_of(call, "sm_90a")
        rows = jax.ShapeDtypeStruct((batch, heads, length), "float32")
        query = problem.shapes[QUERY]
        arrays = problem.shapes | {OUTPUT: query, D_OUTPUT: query, ROW_MAX: rows, ROW_SUM: rows}
        with pytest.raises(CapturedError) as captured:
            jax.eval_shape(lambda arrays: Sm90().backward(problem, arrays, ()), arrays)
        return captured.value.args

    monkeypatch.setattr(source, "specialise", capture)
    return launch_for


def occupancy(tiles, p, is_causal):
    """Simulates the launch: each block takes the first free multiprocessor, for its iterations plus two."""
    heads, count, section = int(p["examples"] * p["scheduled_heads"]), int(p["tiles"]), int(p["section_heads"])
    free_at, useful = [0] * MULTIPROCESSORS, 0
    for index in range(heads * count):
        first = index // (section * count) * section
        tile = (index - first * count) // min(section, heads - first)
        steps = int(p["heads_per_block"] * (p["queries"] - is_causal * tile * tiles.keys)) // tiles.queries
        heapq.heappush(free_at, heapq.heappop(free_at) + steps + 2)
        useful += steps
    return useful / MULTIPROCESSORS / max(free_at)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_causal_mask_leaves_no_long_tail(backward_launch, shape):
    assert occupancy(*backward_launch(*shape, True), True) >= 0.92


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equal_blocks_come_in_full_waves(backward_launch, shape):
    """No order helps the 864 blocks of the 24 heads, which are 6.55 waves."""
    assert occupancy(*backward_launch(*shape, False), False) >= (0.90 if shape == (1, 24, 8, 4608) else 0.92)


def test_partial_sums_are_written_only_where_a_whole_group_would_leave_a_tail(backward_launch):
    assert backward_launch(1, 32, 8, 8192, True)[1]["heads_per_block"] == 4
    assert backward_launch(1, 8, 1, 8192, True)[1]["heads_per_block"] < 8
