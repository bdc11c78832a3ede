"""`top_keys` and its gradients on meshes: each device ranks only its own queries."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from support import ranking
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR
from support.meshes import AUTO, EXPLICIT, Program, make_mesh, spec_of, sweep
from support.ranking import every_mask, ranking_inputs, with_cotangent, with_nan_where_unseen

pytestmark = pytest.mark.interface
slow = pytest.mark.slow


def check_on_mesh(inputs, mesh, split, layout=BATCH_MAJOR, function=jax_attn.top_keys):
    inputs = with_cotangent(with_nan_where_unseen(inputs))
    static, arrays = ranking.split(inputs, layout)

    def placed(name, x):
        like = {"weights": "log_sum_exp", "d_scores": "indices"}.get(name, name)
        own = split | {"k": None} if like == "indices" and split.get("k") != split.get("n") else split
        return jax.device_put(x, jax.NamedSharding(mesh, spec_of(like, x.shape, own, layout)))

    arrays = {name: placed(name, x) for name, x in arrays.items()}
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(ranking.both_passes, static, function=function)).lower(arrays).compile()
        program = Program(compiled.as_text())
        program.assert_devices_keep_in_step()
        got = {name: ranking.convert(layout, name, np.asarray(x)) for name, x in compiled(arrays).items()}
    ranking.assert_equal(got, ranking.expected(inputs))
    return program


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((AUTO, BATCH_MAJOR), pytest.param(EXPLICIT, HEADS_FIRST, marks=slow)),
        *(pytest.param(*each, marks=sweep) for each in ((AUTO, TIME_MAJOR), (EXPLICIT, BATCH_MAJOR))),
    ],
    ids=str,
)
def test_batch_heads_and_queries(kind, layout):
    inputs = ranking_inputs(2, 12, 20, 4, 2, dim=8, count=5, block_size=2)
    split = {"b": "data", "t": "sequence", "n": "model", "k": "model"}
    program = check_on_mesh(inputs | every_mask(inputs), make_mesh(kind, data=2, sequence=2, model=2), split, layout)
    program.assert_kernels_get(layout.reorder("query", (1, 6, 2, 8)), layout.reorder("key", (1, 20, 1, 8)))
    assert program.collectives.keys() == {"all-reduce"}  # That of the keys' gradient.


@pytest.mark.parametrize("kind", [pytest.param(AUTO, marks=slow), EXPLICIT], ids=str)
def test_heads_of_one_key_head_are_exchanged_for_queries(kind):
    inputs = ranking_inputs(1, 12, 20, 8, dim=8, count=5, is_causal=True)
    program = check_on_mesh(inputs, make_mesh(kind, model=4), {"n": "model"})
    (call,) = (line for line in program.text.splitlines() if 'custom_call_target="jax_attn_cpu_ranking"' in line)
    Program(call).assert_kernels_get((1, 3, 8, 8), (1, 20, 1, 8))
    assert all(shape[-1] != 8 for shape in program.collectives.get("all-gather", []))


@pytest.mark.parametrize("kind", [pytest.param(AUTO, marks=sweep), pytest.param(EXPLICIT, marks=slow)], ids=str)
@pytest.mark.parametrize(
    ("sizes", "split", "options"),
    [
        ((1, 1, 20, 8, 2), {"n": ("x", "y")}, {}),
        ((2, 12, 12, 2, 1), {"t": ("x", "y"), "s": ("x", "y")}, {"implementation": "blockwise"}),
        pytest.param((2, 12, 20, 8, 2), {"n": ("x", "y"), "k": "x"}, {"relu": False}, marks=sweep),
        pytest.param((2, 12, 20, 4, 1), {"b": "x", "n": "y"}, {"implementation": "xla"}, marks=sweep),
    ],
    ids=["one query", "split keys", "fewer key heads than devices", "xla"],
)
def test_other_splits(kind, sizes, split, options):
    inputs = ranking_inputs(*sizes, dim=8, count=5, is_causal=True, causal_alignment="bottom_right", **options)
    check_on_mesh(inputs, make_mesh(kind, x=2, y=2), split)


@slow
def test_inside_shard_map_with_keys_that_all_devices_share():
    def mapped(query, key, weights, **options):
        def on_one_shard(query, key, weights):
            return jax_attn.top_keys(query, key, weights=weights, query_offset=jax.lax.axis_index("x") * 3, **options)

        rows = jax.P(None, "x")
        return jax.shard_map(on_one_shard, in_specs=(rows, jax.P(), rows), out_specs=rows)(query, key, weights)

    inputs = ranking_inputs(2, 12, 12, dim=8, count=5, is_causal=True)
    check_on_mesh(inputs, make_mesh(AUTO, x=4), {"t": "x"}, function=mapped)


@slow
def test_inside_shard_map_over_some_of_the_explicit_axes():
    def mapped(query, key, weights, query_seq_lengths, **options):
        def on_one_shard(query, key, weights, lengths):
            return jax_attn.top_keys(query, key, weights=weights, query_seq_lengths=lengths, **options)

        run = jax.shard_map(on_one_shard, in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"})
        return run(query, key, weights, query_seq_lengths)

    inputs = ranking_inputs(2, 12, 12, 4, 2, dim=8, count=5, query_seq_lengths=np.array([12, 7]))
    check_on_mesh(inputs, make_mesh(EXPLICIT, x=2, y=2), {"b": "x", "n": "y", "k": "y"}, function=mapped)


@slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_keys_that_a_sharded_batch_shares(kind):
    inputs = ranking_inputs(4, 6, 20, dim=8, count=5)
    check_on_mesh(inputs | {"key": inputs["key"][:1]}, make_mesh(kind, x=2, y=2), {"b": "x", "t": "y"})
