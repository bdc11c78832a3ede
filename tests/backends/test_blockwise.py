"""What is particular to `blockwise`: its blocks, which it skips, and the calls that no kernel serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._api.attention import prepare_call
from jax_attn._backends import blockwise, reference
from jax_attn._core.device_pass import runner_for
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.operands import KEY
from jax_attn._problem.passes import FORWARD, BackwardPass
from jax_attn._problem.problem import Target
from support import derivatives
from support.derivative_inputs import with_all_that_is_learned
from support.harness import BLOCKWISE, check, make_inputs
from support.meshes import assert_trees_same
from support.random_cases import random_case

pytestmark = pytest.mark.slow
sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_SIDE_ON_CPU", 16)
    jax.clear_caches()
    with BLOCKWISE.active():
        yield
    jax.clear_caches()


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=sweep) for seed in range(3, 40))])
def test_random_options_across_blocks(seed):
    inputs, layout = random_case(200 + seed, longest=60, dims=(8, 19))
    check(BLOCKWISE, inputs, layout=layout)


@pytest.mark.parametrize("order", ["jvp", *(pytest.param(order, marks=sweep) for order in derivatives.SECOND)])
def test_derivatives_across_blocks(order):
    derivatives.check(BLOCKWISE, with_all_that_is_learned(np.float32, 37, 50), [order])


@sweep
def test_float64_is_exact_to_any_order():
    inputs = make_inputs(2, 20, 35, dim=8, dtype=np.float64) | {"is_causal": True, "logits_soft_cap": 2.0}
    inputs |= {"d_log_sum_exp": np.ones((2, 20, 2)), "query_seq_lengths": np.array([20, 7])}
    orders = ("jvp", "jvp-of-vjp", "vjp-of-jvp-of-jvp")
    with jax.enable_x64():
        got = derivatives.run(inputs, orders)
    for name, x in derivatives.expected(inputs, orders).items():
        np.testing.assert_allclose(got[name], x, rtol=0, atol=1e-12, strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 64),
        ({"is_causal": True}, 36),
        ({"local_window_size": (16, 0)}, 15),
        pytest.param({"local_window_size": jnp.array([16, 0]), "query_offset": 64}, 9, marks=sweep),
        pytest.param({"query_segment_ids": np.arange(128)[None] // 32}, 16, marks=sweep),
        pytest.param({"mask_mod": lambda batch, head, query, key: key < 40, "query_seq_lengths": 17}, 6, marks=sweep),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, dict) else None,
)
def test_every_pass_skips_the_empty_blocks(monkeypatch, options, blocks):
    assert blocks_of_both_passes(monkeypatch, options) == 3 * blocks, "the backward pass has two sweeps"


def test_blocks_grow_with_a_learned_table(monkeypatch):
    """Each block costs as much as the table's gradient is large."""
    table = jnp.ones((64, 64))
    options = {"score_mod": lambda score, batch, head, query, key: score * table[query * key % 64, key % 64]}
    assert blocks_of_both_passes(monkeypatch, options) == 64 + 64 + 4


def blocks_of_both_passes(monkeypatch, options):
    """It runs the passes themselves: a callback is an effect, which the primitive does not declare."""
    visits, scores = [], reference._scores

    def counted(config, arrays):
        if arrays[KEY].shape[1]:
            jax.debug.callback(lambda: visits.append(1))
        return scores(config, arrays)

    monkeypatch.setattr(reference, "_scores", counted)
    x = make_inputs(1, 128, heads=1, dim=8, dtype=np.float32)["query"]
    config, arrays, _ = prepare_call(x, x, x, **options)
    run = jax.jit(runner_for(Target("cpu")), static_argnums=(0, 1))
    results = run(config, FORWARD, arrays)
    backward = BackwardPass(tuple(operand for operand in arrays if operand.has_gradient))
    jax.block_until_ready(run(config, backward, arrays | results | {D_OUTPUT: x}))
    jax.effects_barrier()
    return len(visits)


@sweep
def test_it_exports_with_symbolic_sizes():
    def gradient(x):
        return jax.grad(lambda x: (jax_attn.dot_product_attention(x, x, x, is_causal=True) ** 2).sum())(x)

    exported = jax.export.export(jax.jit(gradient))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), "f4"))
    for length in (5, 41):
        x = make_inputs(2, length, dim=8, dtype=np.float32)["query"]
        assert_trees_same(exported.call(x), jax.jit(gradient)(x))
