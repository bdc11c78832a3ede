"""Operands that are sharded each their own way: the large ones stay, and the small ones move."""

import functools
import math

import jax
import numpy as np
import pytest

from jax_attn import dot_product_attention
from support import harness
from support.meshes import (
    EXPLICIT,
    Program,
    assert_same,
    both_passes,
    check_sharded,
    every_option,
    every_option_by_positions,
    in_each_layout,
    make_mesh,
    on_both_kinds,
    plain,
    sweep,
)

pytestmark = pytest.mark.interface

P = jax.P


def check_with_specs(inputs, mesh, in_context=True, **specs):
    """As `check_sharded`, with a spec for each argument that is not replicated. Gradients are left as they come."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    static = {name: x for name, x in inputs.items() if name not in arrays}
    arrays = {name: jax.device_put(x, jax.NamedSharding(mesh, specs.get(name, P()))) for name, x in arrays.items()}
    with jax.set_mesh(mesh if in_context else None):
        compiled = jax.jit(functools.partial(both_passes, dot_product_attention, static)).lower(arrays).compile()
    assert_same(jax.tree.map(np.asarray, compiled(arrays)), harness.run(inputs))
    return Program(compiled.as_text())


def largest_transfer(program):
    return max(math.prod(shape) for shapes in program.collectives.values() for shape in shapes)


def rows(spec):
    return dict.fromkeys(("query", "key", "value", "d_output"), spec)


@on_both_kinds
def test_sinks_on_the_batchs_axis(kind):
    inputs = plain(sinks=np.arange(4, dtype=np.float32), alibi_slopes=np.arange(4, dtype=np.float32) / 8)
    specs = rows(P("data")) | {"sinks": P("data"), "alibi_slopes": P("model")}
    assert largest_transfer(check_with_specs(inputs, make_mesh(kind, data=4, model=2), **specs)) <= 4


@on_both_kinds
@pytest.mark.parametrize("in_context", [True, pytest.param(False, marks=sweep)])
def test_lengths_and_offsets_each_on_other_axes(kind, in_context):
    inputs = plain(8, is_causal=True, causal_alignment="bottom_right")
    names = ("query_seq_lengths", "key_value_seq_lengths", "query_offset", "query_segment_ids")
    inputs |= dict(zip(names, np.random.default_rng(0).integers(1, 16, (3, 8), np.int32), strict=False))
    inputs["query_segment_ids"] = np.tile(np.arange(16, dtype=np.int32) // 9, (8, 1))
    specs = rows(P(("data", "model"))) | dict(
        zip(names, [P("data"), P("model"), P(("model", "data")), P(None, "data")], strict=True)
    )
    program = check_with_specs(inputs, make_mesh(kind, data=2, model=4), in_context, **specs)
    program.assert_kernels_get((1, 16, 4, 8), (1, 16, 4, 8))


@on_both_kinds
@pytest.mark.parametrize(
    "spec",
    [
        P("x"),
        P(None, None, None, "x"),
        *(pytest.param(spec, marks=sweep) for spec in (P(None, "x"), P(None, None, "x"))),
    ],
    ids=str,
)
def test_only_the_bias_is_sharded(kind, spec):
    inputs = plain(queries=64, bias=np.random.default_rng(0).standard_normal((4, 4, 64, 64), np.float32))
    program = check_with_specs(inputs | {"is_causal": True}, make_mesh(kind, x=4), bias=spec)
    assert not program.collectives or largest_transfer(program) <= inputs["query"].size


@on_both_kinds
def test_a_cache_whose_batch_is_split_finer_than_the_querys(kind):
    inputs, fine = plain(8, 1, 64), P(("data", "model"))
    program = check_with_specs(
        inputs, make_mesh(kind, data=2, model=4), **rows(P("data")) | {"key": fine, "value": fine}
    )
    program.assert_kernels_get((1, 1, 4, 8), (1, 64, 4, 8))
    assert not program.collectives or largest_transfer(program) <= inputs["query"].size


@on_both_kinds
def test_only_the_values_are_sharded(kind):
    inputs = plain(2, 1, 64)
    program = check_with_specs(inputs, make_mesh(kind, x=4), value=P(None, "x"))
    program.assert_kernels_get((2, 1, 4, 8), (2, 16, 4, 8))


def test_the_result_is_sharded_as_the_query_whatever_moves():
    mesh, inputs = make_mesh(EXPLICIT, data=2, model=4), plain(8, 1, 64)
    with jax.set_mesh(mesh):
        query = jax.device_put(inputs["query"], P("data"))
        for spec in (P(("data", "model")), P("data", "model")):
            key = jax.device_put(inputs["key"], spec)
            assert jax.eval_shape(dot_product_attention, query, key, key).sharding.spec == P("data", None, None, None)


@in_each_layout
@pytest.mark.parametrize("make", [every_option, pytest.param(every_option_by_positions, marks=pytest.mark.slow)])
def test_split_keys_are_merged_by_their_statistics(kind, layout, make):
    inputs = make(queries=2, keys=64) | {"return_max_logit": True}
    program = check_sharded(inputs, make_mesh(kind, x=4), {"s": "x"}, layout=layout)
    assert "all-reduce" in program.collectives
    assert largest_transfer(program) <= inputs["d_output"].size


@on_both_kinds
@pytest.mark.parametrize("keys", [32, pytest.param(4, marks=sweep)])
def test_split_keys_count_each_rows_own_gradients_once(kind, keys):
    rng = np.random.default_rng(0)
    inputs = plain(queries=2, keys=keys, sinks=np.ones(4, np.float32), d_log_sum_exp=np.ones((4, 2, 4), np.float32))
    for shape in [(4, 4, 2, 1), (1, 1, 1, keys)]:
        check_sharded(inputs | {"bias": rng.standard_normal(shape, np.float32)}, make_mesh(kind, x=4), {"s": "x"})
