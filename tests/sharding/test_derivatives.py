"""Each order on a mesh and in a ring, against plain JAX in float64."""

import functools

import numpy as np
import pytest

import derivatives
import harness
from derivatives import FIRST, SECOND, THIRD
from random_cases import by_both_tokens
from sharding.meshes import AUTO, EXPLICIT, every_option, every_option_by_positions, make_mesh, run_sharded, sweep
from sharding.rings import run_ring

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")]
LEARNED = {"score_mod": by_both_tokens, "learned": np.random.default_rng(0).standard_normal((4, 16), np.float32)}
SPLITS = {
    "batch and heads": {"b": "x", "n": "y", "k": "y"},
    "queries": {"t": "x", "n": "y"},
    "keys": {"s": "x", "b": "y"},
}


def cases(quick, *axes):
    every = functools.reduce(lambda some, axis: [(*case, each) for case in some for each in axis], axes, [()])
    return [case if case in quick else pytest.param(*case, marks=[sweep]) for case in every]


@pytest.mark.parametrize(
    ("kind", "split", "order"),
    cases(
        [(AUTO, "batch and heads", "jvp-of-vjp"), (EXPLICIT, "keys", "vjp-of-jvp")],
        (AUTO, EXPLICIT),
        SPLITS,
        (*FIRST, *SECOND, THIRD[1]),
    ),
)
def test_on_a_mesh(kind, split, order):
    inputs = every_option(key_heads=2) if kind is AUTO else every_option_by_positions(key_heads=2)
    step, mesh = functools.partial(derivatives.step, [order]), make_mesh(kind, x=2, y=2)
    got, program = run_sharded(
        harness.poison_beyond_lengths(inputs), mesh, SPLITS[split], time_major=kind is EXPLICIT, step=step
    )
    derivatives.assert_accurate(got, inputs, [order])
    assert split != "batch and heads" or "all-gather" not in program.collectives


@pytest.mark.parametrize(("zigzag", "order"), cases([(True, "jvp-of-vjp")], (False, True), (*FIRST, *SECOND, THIRD[1])))
def test_in_a_ring(zigzag, order):
    inputs = every_option(key_heads=2, without=("bias", "mask")) | ({} if zigzag else LEARNED)
    got, program = run_ring(inputs, zigzag=zigzag, time_major=zigzag, step=functools.partial(derivatives.step, [order]))
    derivatives.assert_accurate(got, inputs, [order])
    assert "all-gather" not in program.collectives
