"""Sequence sharding under `jit`: queries stay, keys and values are gathered, and their gradients scattered."""

import jax
import numpy as np
import pytest

from jax_attn import dot_product_attention
from support import harness
from support.meshes import (
    assert_trees_same,
    check_sharded,
    every_option,
    every_option_by_positions,
    gradients,
    in_each_layout,
    make_mesh,
    on_both_kinds,
    placed,
    plain,
    run_sharded,
    sweep,
)

SEQUENCE = {"t": "context", "s": "context"}


@on_both_kinds
def test_only_keys_and_values_move(kind):
    inputs = harness.make_inputs(2, 32, heads=4, key_heads=2, dim=8, value_dim=12, dtype=np.float32)
    program = check_sharded(inputs | {"is_causal": True}, make_mesh(kind, context=8), SEQUENCE)
    program.assert_kernels_get((2, 4, 4, 8), (2, 32, 2, 8))
    assert {kind: set(shapes) for kind, shapes in program.collectives.items()} == {
        "all-gather": {(2, 32, 2, 8), (2, 32, 2, 12)},
        "reduce-scatter": {(2, 4, 2, 8), (2, 4, 2, 12)},
    }


@in_each_layout
@pytest.mark.slow
def test_every_option_with_batch_and_heads_sharded_too(kind, layout):
    mesh, split = make_mesh(kind, data=2, context=2, model=2), SEQUENCE | {"b": "data", "n": "model", "k": "model"}
    program = check_sharded(every_option(key_heads=2), mesh, split, layout=layout)
    program.assert_kernels_get(layout.reorder("query", (2, 8, 2, 8)), layout.reorder("key", (2, 24, 1, 8)))
    assert program.collectives.keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    assert all(24 in shape and 16 not in shape for shape in program.collectives["all-gather"])
    assert all(np.prod(shape) <= 4 for shape in program.collectives["all-reduce"]), "only the sinks and the scale"


@on_both_kinds
@pytest.mark.slow
def test_positions_and_the_largest_scores(kind):
    check_sharded(every_option_by_positions(), make_mesh(kind, data=2, context=4), SEQUENCE | {"b": "data"})


@sweep
@on_both_kinds
@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (4, 4, 16, 1), (1, 4, 16, 16)])
def test_broadcast_bias(kind, shape):
    rng = np.random.default_rng(0)
    inputs = plain(bias=rng.standard_normal(shape, np.float32), sinks=np.ones(4, np.float32), is_causal=True)
    check_sharded(inputs, make_mesh(kind, data=2, context=4), SEQUENCE | {"b": "data"})


@on_both_kinds
@pytest.mark.parametrize(
    ("split", "queries", "keys"),
    [({"t": "context"}, 4, 24), pytest.param({"s": "context"}, 16, 6, marks=sweep)],
    ids=["queries", "keys"],
)
def test_one_side_sharded(kind, split, queries, keys):
    inputs = plain(2, 16, 24, is_causal=True, causal_alignment="bottom_right")
    program = check_sharded(inputs, make_mesh(kind, context=4), split)
    program.assert_kernels_get((2, queries, 4, 8), (2, keys, 4, 8))


@on_both_kinds
@pytest.mark.parametrize("implementation", ["blockwise", pytest.param("xla", marks=sweep)])
def test_the_plain_implementations_with_a_part_of_each_rows_keys(kind, implementation):
    inputs = plain(2, 16, 24, sinks=np.ones(4, np.float32), implementation=implementation)
    check_sharded(inputs, make_mesh(kind, context=4), {"s": "context"})


@sweep
@on_both_kinds
def test_axes_in_another_order_than_the_meshs(kind):
    axes = ("inner", "outer")
    program = check_sharded(plain(is_causal=True), make_mesh(kind, outer=2, inner=4), {"t": axes, "s": axes})
    program.assert_kernels_get((4, 2, 4, 8), (4, 16, 4, 8))


@sweep
@on_both_kinds
def test_simulated_cuda_kernels(kind):
    inputs = harness.make_inputs(2, 128, heads=2, key_heads=1, dtype=jax.numpy.bfloat16) | {"is_causal": True}
    mesh, split = make_mesh(kind, data=2, context=2, model=2), SEQUENCE | {"b": "data", "n": "model"}
    with harness.SM80.active() as launches:
        got, _ = run_sharded(inputs, mesh, split)
    assert len(launches) == 2 * mesh.size
    harness.assert_matches_reference(harness.SM80, got, inputs)


@sweep
@on_both_kinds
@pytest.mark.parametrize("sizes", [(0, 8, 8), (2, 0, 8), (2, 8, 0), (2, 0, 0)])
def test_empty_axes(kind, sizes):
    arrays = [plain(*sizes)[name] for name in ("query", "key", "value")]
    mesh = make_mesh(kind, data=2, context=4)
    with jax.set_mesh(mesh):
        step = jax.jit(lambda *x: (dot_product_attention(*x), gradients(dot_product_attention)(*x)))
        got = step(*placed(mesh, jax.P("data", "context"), *arrays))
    assert_trees_same(got, (np.zeros_like(arrays[0]), [np.zeros_like(x) for x in arrays]))
