"""Each order on a mesh and in a ring, against plain JAX in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import derivatives
import harness
from derivatives import FIRST, SECOND, THIRD
from random_cases import MASK_MODS, by_both_tokens
from sharding.meshes import (
    AUTO,
    EXPLICIT,
    assert_trees_same,
    every_option,
    every_option_by_positions,
    make_mesh,
    placed,
    run_sharded,
    sweep,
)
from sharding.rings import run_ring, split_over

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


@pytest.mark.parametrize("method", ["zigzag", *(pytest.param(method, marks=sweep) for method in ("ring", "ulysses"))])
def test_a_gradient_of_a_gradient_under_checkpoint_beside_auto_axes(method):
    """XLA's partitioner can refuse a `PartitionId` there, so none may reach it."""
    options = LEARNED | {"mask_mod": MASK_MODS[0], "query_segment_ids": np.arange(32).reshape(2, 16) // 7}

    def second_order(attend):
        first = jax.grad(lambda x: jnp.sin(jax.checkpoint(lambda x: attend(x, x, x, **options))(x)).sum())
        return jax.jit(jax.grad(lambda x: jnp.square(first(x)).sum()))

    x, mesh = np.random.default_rng(0).standard_normal((2, 16, 4, 8), np.float32), make_mesh(AUTO, data=2, context=2)
    with jax.set_mesh(mesh):
        sharded = placed(mesh, jax.P("data", "context"), x)
        lowered = second_order(split_over(method, "context")).lower(*sharded)
        assert "partition_id" not in lowered.as_text()
        got = lowered.compile()(*sharded)
    assert_trees_same(got, second_order(harness.attention)(x))
