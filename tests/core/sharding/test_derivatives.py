"""Each order on a mesh and in a ring, against plain JAX in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives, harness
from support.accuracy import slopes_may_miss
from support.derivatives import FIRST, SECOND, THIRD
from support.layouts import HEADS_FIRST, TIME_MAJOR
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_trees_same,
    every_option,
    every_option_by_positions,
    make_mesh,
    placed,
    plain,
    run_sharded,
    sweep,
)
from support.random_cases import by_both_tokens
from support.rings import run_ring, split_over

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
        harness.poison_beyond_lengths(inputs),
        mesh,
        SPLITS[split],
        layout=TIME_MAJOR if kind is EXPLICIT else HEADS_FIRST,
        step=step,
    )
    assert split != "batch and heads" or "all-gather" not in program.collectives
    with slopes_may_miss((kind, split) == (EXPLICIT, "queries") and order in ("vjp-of-vjp", THIRD[1])):
        derivatives.assert_accurate(got, inputs, [order])


@pytest.mark.parametrize(("zigzag", "order"), cases([(True, "jvp-of-vjp")], (False, True), (*FIRST, *SECOND, THIRD[1])))
def test_in_a_ring(zigzag, order):
    inputs = every_option(key_heads=2, without=("bias", "mask")) | ({} if zigzag else LEARNED)
    got, program = run_ring(
        inputs,
        zigzag=zigzag,
        layout=TIME_MAJOR if zigzag else HEADS_FIRST,
        step=functools.partial(derivatives.step, [order]),
    )
    derivatives.assert_accurate(got, inputs, [order])
    assert "all-gather" not in program.collectives


FUNCTIONS = {
    "score_mod": lambda s, b, h, q, k: (
        s * (1 + 0.1 * h.astype(s.dtype)) + 0.01 * (q - k).astype(s.dtype) + 0.1 * b.astype(s.dtype)
    ),
    "mask_mod": lambda b, h, q, k: ((q - k) % 3 != 1) | (h == 0),
}


def gradient_of_a_gradient(attend, **options):
    def of_squares(function):
        return jax.grad(lambda *arrays: sum((x**2).sum() for x in jax.tree.leaves(function(*arrays))), (0, 1, 2))

    return jax.jit(of_squares(of_squares(jax.checkpoint(lambda *arrays: attend(*arrays, **options)))))


def check_beside_an_auto_axis(attend, inputs, **options):
    arrays = [inputs[name] for name in ("query", "key", "value")]
    with jax.set_mesh(mesh := make_mesh(AUTO, context=4, data=2)):
        lowered = gradient_of_a_gradient(attend, **options).lower(*placed(mesh, jax.P(), *arrays))
        got = lowered.compile()(*arrays)
    assert "partition_id" not in lowered.as_text(), "XLA's partitioner refuses one in some programs"
    assert_trees_same(got, gradient_of_a_gradient(harness.attention, **options)(*arrays))


@pytest.mark.parametrize("method", ["zigzag", *(pytest.param(method, marks=sweep) for method in ("ring", "ulysses"))])
def test_a_gradient_of_a_gradient_under_checkpoint_beside_an_auto_axis(method):
    masks = {"query_segment_ids": jnp.arange(128).reshape(4, 32) // 11, "key_value_seq_lengths": np.full(4, 25)}
    check_beside_an_auto_axis(split_over(method, "context"), plain(4, 32, key_heads=1), **FUNCTIONS, **masks)


def test_a_ring_in_a_shard_map_beside_an_auto_axis_finds_its_device_without_a_partition_id():
    def attend(*arrays, **options):
        ring, tokens = (
            functools.partial(jax_attn.ring_attention, axis_name="context", **options),
            jax.P(None, "context"),
        )
        return jax.shard_map(ring, in_specs=tokens, out_specs=tokens, axis_names={"context"})(*arrays)

    check_beside_an_auto_axis(
        attend, plain(1, 8, heads=1), query_seq_lengths=5, mask_mod=lambda b, h, q, k: k <= q // 2
    )
