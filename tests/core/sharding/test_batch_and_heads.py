"""Batch and head sharding: one device's results, each device on its own shard, and only the sums that are owed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jax_attn import dot_product_attention, ring_attention
from support import harness
from support.layouts import HEADS_FIRST
from support.meshes import (
    AUTO,
    EXPLICIT,
    Program,
    assert_same,
    assert_trees_same,
    check_sharded,
    every_option,
    every_option_by_positions,
    gradients,
    in_each_layout,
    make_mesh,
    mapped,
    on_both_kinds,
    placed,
    plain,
    run_sharded,
    sweep,
)

pytestmark = pytest.mark.interface

SPLIT = {"b": "data", "n": "model", "k": "model"}
SHARED_KEY_HEADS = {"b": "data", "n": "model"}
DROPOUT = ("dropout_rate", "dropout_rng")


@in_each_layout
def test_every_option_needs_no_collective(kind, layout):
    inputs = every_option(heads=8, key_heads=4, without=("sinks", "scale"))
    inputs["alibi_slopes"] = inputs["alibi_slopes"].tolist()  # Shared slopes that were learned would be summed.
    program = check_sharded(inputs, make_mesh(kind, data=2, model=4), SPLIT, layout=layout)
    assert program.collectives == {}
    program.assert_kernels_get(layout.reorder("query", (2, 16, 2, 8)), layout.reorder("key", (2, 24, 1, 8)))


@in_each_layout
def test_positions_and_shared_keys_need_only_their_gradients_summed(kind, layout):
    inputs = every_option_by_positions(heads=8, key_heads=4, without=("sinks", "scale"))
    program = check_sharded(inputs, make_mesh(kind, data=2, model=4), SPLIT, layout=layout)
    assert program.collectives.keys() == {"all-reduce"}
    assert sorted(map(np.prod, program.collectives["all-reduce"])) == [2, 24 * 8, 24 * 12]  # Slopes, keys and values.


@on_both_kinds
def test_shared_bias_sinks_and_scale_are_summed(kind):
    rng = np.random.default_rng(0)
    bias, sinks = rng.standard_normal((1, 4, 16, 16), np.float32), rng.standard_normal(4, np.float32)
    inputs = plain(bias=bias, sinks=sinks, scale=np.array(0.4, np.float32))
    program = check_sharded(inputs, make_mesh(kind, data=2, model=4), SPLIT)
    assert program.collectives.keys() == {"all-reduce"}
    assert set(program.collectives["all-reduce"]) == {(1, 1, 16, 16), (1, 1), (1,)}


@on_both_kinds
@pytest.mark.parametrize(
    ("heads", "key_heads", "own"), [(12, 3, 3), pytest.param(8, 2, 1, marks=sweep), pytest.param(4, 1, 1, marks=sweep)]
)
def test_fewer_key_heads_than_head_shards(kind, heads, key_heads, own):
    inputs = plain(heads=heads, key_heads=key_heads, is_causal=True)
    program = check_sharded(inputs, make_mesh(kind, data=2, model=4), SHARED_KEY_HEADS)
    assert program.collectives == {"all-reduce": [(2, 16, key_heads, 8)] * 2}
    program.assert_kernels_get((2, 16, heads // 4, 8), (2, 16, own, 8))


@on_both_kinds
def test_key_heads_split_over_some_of_the_head_axes(kind):
    split = {"n": ("outer", "inner"), "k": "outer"}
    program = check_sharded(plain(heads=8, key_heads=2), make_mesh(kind, inner=4, outer=2), split)
    assert program.collectives == {"all-reduce": [(4, 16, 1, 8)] * 2}


@on_both_kinds
@pytest.mark.slow
def test_plain_jax_implementation(kind):
    inputs = every_option(heads=8, key_heads=4, without=("sinks", "scale")) | {"implementation": "xla"}
    inputs["alibi_slopes"] = inputs["alibi_slopes"].tolist()
    assert check_sharded(inputs, make_mesh(kind, data=2, model=4), SPLIT).collectives == {}


@pytest.mark.parametrize(
    "split",
    [
        SHARED_KEY_HEADS,
        {"s": "model"},
        pytest.param({"t": "model", "s": "model"}, marks=sweep),
        pytest.param({"n": ("data", "model"), "k": "data"}, marks=sweep),
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [every_option, pytest.param(every_option_by_positions, marks=sweep)])
@pytest.mark.slow
def test_plain_jax_takes_every_explicit_layout(split, make):
    inputs = make(heads=8, key_heads=2) | {"implementation": "xla"}
    check_sharded(inputs, make_mesh(EXPLICIT, data=2, model=4), split)


@on_both_kinds
@pytest.mark.parametrize("broadcast", [False, pytest.param(True, marks=sweep)])
def test_dropout_does_not_depend_on_the_mesh(kind, broadcast):
    inputs = plain(8, dropout_rate=0.5, dropout_rng=jax.random.key(0), broadcast_dropout=broadcast)
    got, program = run_sharded(inputs, make_mesh(kind, data=8), {"b": "data"})
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)
    assert program.collectives == {}
    assert "u32[8,4,16]" not in program.text, "each device draws only its own words"


@pytest.mark.parametrize("in_a_ring", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dropout_does_not_repeat_across_the_shards_of_a_shard_map(in_a_ring):
    """Along `idle` all devices have the same examples, so there they must agree, which `shard_map` checks."""
    mesh = make_mesh(AUTO, data=2, model=2, idle=2)
    spec = jax.P("data", "idle" if in_a_ring else None, "model")
    query, value = np.zeros((2, 16, 2, 16), np.float32), np.tile(np.eye(16, dtype=np.float32)[:, None], (2, 1, 2, 1))
    attend = functools.partial(ring_attention, axis_name="idle") if in_a_ring else dot_product_attention

    def patterns(broadcast):
        call = functools.partial(attend, dropout_rate=0.5, dropout_rng=jax.random.key(0), broadcast_dropout=broadcast)
        weights = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec))(query, query, value)
        return np.asarray(weights).swapaxes(1, 2).reshape(4, 16 * 16) > 0

    for one, other in itertools.combinations(patterns(broadcast=False), 2):
        assert 0.35 < np.mean(one == other) < 0.65
    assert len(np.unique(patterns(broadcast=True), axis=0)) == 1


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_heads_first_arrays_with_too_few_key_heads_to_split(implementation):
    inputs = every_option(heads=12, key_heads=3) | {"implementation": implementation}
    got, _ = run_sharded(inputs, make_mesh(EXPLICIT, model=4), {"n": "model"}, layout=HEADS_FIRST)
    assert_same(got, harness.run(inputs))


@in_each_layout
def test_inside_shard_map(kind, layout):
    mesh = make_mesh(kind, data=2, model=4)
    inputs = every_option(key_heads=1, without=DROPOUT)
    function = mapped(dot_product_attention, mesh, ("data", "model"), SHARED_KEY_HEADS)
    program = check_sharded(inputs, mesh, SHARED_KEY_HEADS, layout=layout, function=function)
    assert program.collectives.keys() == {"all-reduce"}


@on_both_kinds
@pytest.mark.parametrize("axes", ["xyz", *(pytest.param(axes, marks=sweep) for axes in ("xzy", "yxz", "zyx"))])
def test_inside_partly_manual_shard_map(kind, axes):
    """Two axes are left, and a sum over the wrong one would mix examples."""
    mesh = make_mesh(kind, x=2, y=2, z=2)
    split = {"n": axes[0], "t": axes[1], "b": axes[2]}
    inputs = plain(key_heads=1, bias=np.random.default_rng(0).standard_normal((4, 1, 1, 16), np.float32))
    program = check_sharded(inputs, mesh, split, function=mapped(dot_product_attention, mesh, [axes[1]], split))
    program.assert_kernels_get((2, 8, 2, 8), (2, 16, 1, 8))
    # Before 0.11, JAX itself gathers the Explicit axes at the boundary of such a `shard_map`, whatever is in it.
    if kind == AUTO or jax.__version_info__ >= (0, 11):
        assert program.collectives.keys() == {"all-reduce"}


@pytest.mark.parametrize("kinds", [(AUTO, EXPLICIT), pytest.param((EXPLICIT, AUTO), marks=sweep)])
def test_mesh_with_both_kinds_of_axes(kinds):
    program = check_sharded(plain(key_heads=2), make_mesh(kinds, data=2, model=4), SHARED_KEY_HEADS)
    assert program.collectives == {"all-reduce": [(2, 16, 2, 8)] * 2}


@pytest.mark.parametrize(
    ("sizes", "spec"),
    [
        ((2, 4), jax.P("data", None, "model")),
        pytest.param((2, 4), jax.P(None, "model", None, "data"), marks=sweep),
        pytest.param((3, 2), jax.P("model", "data"), marks=sweep),
    ],
)
def test_uneven_shardings(sizes, spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes), ("data", "model"))

    def uneven(query, key, value, **options):
        inputs = jax.lax.with_sharding_constraint((query, key, value), NamedSharding(mesh, spec))
        return dot_product_attention(*inputs, **options)

    check_sharded(plain(3, 15, heads=6, key_heads=3, is_causal=True), mesh, {}, function=uneven)


@pytest.mark.parametrize("sizes", [(2, 4), pytest.param((2, 3), marks=sweep), pytest.param((1, 6), marks=sweep)])
def test_heads_that_a_reshape_splits_over_part_of_an_axis(sizes):
    """A projection of width K * D is sharded more finely than its K heads are."""
    data, model = sizes
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: data * model]).reshape(sizes), ("data", "model"))

    def projected(query, key, value, **options):
        def split(x):
            flat = jax.lax.with_sharding_constraint(x.reshape(*x.shape[:2], -1), jax.P("data", None, "model"))
            return flat.reshape(x.shape)

        return dot_product_attention(split(query), split(key), split(value), **options)

    inputs = harness.make_inputs(2, heads=12, key_heads=2, dim=12, dtype=np.float32)
    program = check_sharded(inputs, mesh, SHARED_KEY_HEADS, function=projected)
    program.assert_kernels_get((2 // data, 16, 12 // model, 12), (2 // data, 16, 2 if model == 3 else 1, 12))


def causal(query, key, value):
    return dot_product_attention(query, key, value, is_causal=True)


def layers(query, key, value):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(causal)(x, key, value), None), query, length=2)[0]


@on_both_kinds
@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (jax.vmap(causal), jax.P("data", None, None, "model")),
        pytest.param(jax.vmap(causal, 1, 1), jax.P("data", None, None, "model"), marks=sweep),
        pytest.param(jax.vmap(jax.vmap(causal)), jax.P("data", "model"), marks=sweep),
        (layers, jax.P(None, "data", None, "model")),
    ],
    ids=["vmap over a sharded axis", "vmap over a whole axis", "nested vmap", "scan of checkpoint"],
)
def test_transformations(kind, function, spec):
    arrays = tuple(np.random.default_rng(0).standard_normal((3, 2, 4, 16, 4, 8), np.float32))
    mesh = make_mesh(kind, data=2, model=4)
    with jax.set_mesh(mesh):
        sharded = placed(mesh, spec, *arrays)
        compiled = jax.jit(gradients(function)).lower(*sharded).compile()
    assert_trees_same(compiled(*sharded), jax.jit(gradients(function))(*arrays))
    assert Program(compiled.as_text()).collectives == {}


@on_both_kinds
def test_per_example_gradients_of_a_shared_bias(kind):
    *arrays, bias = np.random.default_rng(0).standard_normal((4, 8, 4, 4, 4), np.float32)
    per_example = jax.vmap(jax.grad(lambda *x: jnp.sin(dot_product_attention(*x)).sum(), 3), (0, 0, 0, None))
    mesh = make_mesh(kind, data=8)
    with jax.set_mesh(mesh):
        got = jax.jit(per_example)(*placed(mesh, jax.P("data"), *arrays), bias[0])
    assert_trees_same(got, jax.jit(per_example)(*arrays, bias[0]))


def test_replicated_cotangent():
    inputs, mesh = plain(8), make_mesh(AUTO, data=8)
    arrays = placed(mesh, jax.P("data"), inputs["query"], inputs["key"], inputs["value"])
    pull_back = jax.jit(lambda arrays, cotangent: jax.vjp(dot_product_attention, *arrays)[1](cotangent))
    compiled = pull_back.lower(arrays, *placed(mesh, jax.P(), inputs["d_output"])).compile()
    got = compiled(arrays, *placed(mesh, jax.P(), inputs["d_output"]))
    assert_same(dict(zip(("d_query", "d_key", "d_value"), map(np.asarray, got), strict=True)), harness.run(inputs))
    assert Program(compiled.as_text()).collectives == {}


@on_both_kinds
def test_one_replicated_query_follows_a_sharded_batch(kind):
    query, key, value = np.random.default_rng(0).standard_normal((3, 8, 16, 2, 8), np.float32)
    mesh = make_mesh(kind, data=8)
    arrays = (*placed(mesh, jax.P(), query), *placed(mesh, jax.P("data"), key, value))
    compiled = jax.jit(causal).lower(*arrays).compile()
    assert_trees_same(compiled(*arrays), causal(query, key, value))
    assert Program(compiled.as_text()).collectives == {}


@on_both_kinds
def test_sharded_head_dim_and_empty_keys(kind):
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 16, 2, 8), np.float32)
    mesh, step = make_mesh(kind, data=2, model=4), jax.jit(gradients(causal))
    for arrays in ((query, key, value), (query, key[:, :0], value[:, :0])):
        with jax.set_mesh(mesh):
            got = step(*placed(mesh, jax.P("data", None, None, "model"), *arrays))
        assert_trees_same(got, step(*arrays))
