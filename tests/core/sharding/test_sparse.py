"""`sparse_attention` on meshes, against one device."""

import jax
import numpy as np
import pytest

import jax_attn
from support import derivatives
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_same,
    check_sharded,
    in_each_layout,
    make_mesh,
    mapped,
    on_both_kinds,
    run_sharded,
)
from support.sparse import as_latent, every_sparse_option, sparse_inputs

pytestmark = pytest.mark.interface


def with_options(heads=4, key_heads=2, **sizes):
    inputs = sparse_inputs(2, 12, 24, heads, key_heads, count=5, block_size=3, dim=8, dtype=np.float32, **sizes)
    return inputs | every_sparse_option(inputs)


@in_each_layout
def test_batch_heads_and_queries_at_once(kind, layout):
    split = {"b": "x", "n": "y", "k": "y", "t": "z"}
    program = check_sharded(with_options(), make_mesh(kind, x=2, y=2, z=2), split, layout=layout)
    program.assert_kernels_get(layout.reorder("query", (1, 6, 2, 8)), layout.reorder("key", (1, 24, 1, 8)))
    assert "all-gather" not in program.collectives


@on_both_kinds
@pytest.mark.parametrize(
    ("heads", "key_heads", "lists"), [(4, 1, 1), (8, 2, 2), (12, 3, 1)], ids=["MQA", "few key heads", "one list"]
)
def test_the_weights_are_summed_over_heads_on_other_devices(kind, heads, key_heads, lists):
    check_sharded(as_latent(with_options(heads, key_heads, lists=lists)), make_mesh(kind, x=4), {"n": "x"})


@on_both_kinds
def test_keys_that_arrive_split_are_gathered(kind):
    program = check_sharded(with_options(), make_mesh(kind, x=4), {"t": "x", "s": "x"})
    program.assert_kernels_get((2, 3, 4, 8), (2, 24, 2, 8))


@pytest.mark.parametrize(("kind", "implementation"), [(EXPLICIT, "xla"), (AUTO, "blockwise")])
def test_in_plain_jax(kind, implementation):
    with jax_attn.use_implementation(implementation):
        check_sharded(with_options(), make_mesh(kind, x=2, y=2), {"t": "x", "n": "y"})


def test_inside_shard_map():
    inputs = sparse_inputs(2, 12, 24, 4, 2, count=5, dim=8, dtype=np.float32)
    mesh, split = make_mesh(AUTO, x=2, y=2), {"b": "x", "n": "y", "k": "y"}
    check_sharded(inputs, mesh, split, function=mapped(jax_attn.sparse_attention, mesh, ("x", "y"), split))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax_attn runs")
@on_both_kinds
def test_a_second_derivative(kind):
    inputs, orders = with_options() | {"return_weights": False}, ("jvp-of-vjp",)
    step = jax.tree_util.Partial(derivatives.step, orders)
    got, _ = run_sharded(inputs, make_mesh(kind, x=2, y=2), {"t": "x", "n": "y"}, step=step)
    assert_same(got, derivatives.run(inputs, orders))


def test_latent_values_of_keys_whose_features_are_sharded():
    x, indices = np.random.default_rng(0).standard_normal((2, 4, 2, 8), np.float32), np.tile([0, 2], (2, 4, 1, 1))
    expected = jax_attn.sparse_attention(x, x, x[..., :3], indices)
    with jax.set_mesh(make_mesh(EXPLICIT, x=2)):
        x = jax.device_put(x, jax.P(None, None, None, "x"))
        np.testing.assert_allclose(
            jax_attn.sparse_attention(x, x, None, indices, value_head_dim=3), expected, atol=1e-6
        )
