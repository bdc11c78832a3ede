"""`score_mod` and `mask_mod` on meshes and in the ring, where they still count in the whole arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import harness
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_trees_same,
    make_mesh,
    on_both_kinds,
    placed,
    plain,
    run_sharded,
    sweep,
)
from support.random_cases import by_both_tokens, by_distance
from support.rings import run_ring

LEARNED = np.random.default_rng(0).standard_normal((4, 16), np.float32)


def score_mod(table, *arguments):
    return by_both_tokens(table, by_distance(table, *arguments), *arguments[1:])


def mask_mod(batch, head, query, key):
    return ((key <= query + head) & (query // 8 - key // 8 <= 1)) | (key < batch)


def case(**options):
    functions = {"score_mod": score_mod, "mask_mod": mask_mod, "learned": LEARNED}
    return plain(4, 32, key_heads=2, query_offset=np.int32([0, 3, -2, 1]), **functions) | options


def assert_right(got, inputs):
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)


@on_both_kinds
@pytest.mark.parametrize(
    "split",
    [{"b": "x", "n": "y"}, pytest.param({"t": "x", "s": "y"}, marks=pytest.mark.slow)],
    ids=["examples", "tokens"],
)
def test_on_a_mesh(kind, split):
    got, program = run_sharded(case(), make_mesh(kind, x=2, y=4), split)
    assert_right(got, case())
    assert all(len(shape) < 4 for shape in program.collectives.get("all-gather", ()) if "b" in split)


@on_both_kinds
@pytest.mark.slow
def test_in_plain_jax(kind):
    assert_right(run_sharded(case(implementation="xla"), make_mesh(kind, x=2, y=4), {"b": "x", "n": "y"})[0], case())


@pytest.mark.parametrize(
    ("zigzag", "by_positions"),
    [(True, False), *(pytest.param(*each, marks=sweep) for each in [(False, False), (True, True)])],
)
@pytest.mark.slow
def test_in_a_ring(zigzag, by_positions):
    positions = np.random.default_rng(1).integers(32, size=(4, 32), dtype=np.int32)
    inputs = case(query_offset=None, query_positions=positions) if by_positions else case()
    assert_right(run_ring(inputs, zigzag=zigzag, chunk_size=4)[0], inputs)


X = plain()["query"]
IDS = np.sort(np.random.default_rng(2).integers(3, size=(4, 16), dtype=np.int32))


def documents(x, ids, table, gather=lambda x: x):
    def loss(table):
        own, table = gather(ids), gather(table)
        mask_mod = lambda batch, head, query, key: own[batch, query] == own[batch, key]  # noqa: E731
        return jnp.sin(harness.attention(x, x, x, mask_mod=mask_mod, score_mod=by_distance, learned=table)).sum()

    return jax.grad(loss)(table)


def test_sharded_arrays_stay_so_on_auto_axes():
    mesh = make_mesh(AUTO, x=2, y=4)
    arguments = [
        *placed(mesh, jax.P("x", None, "y"), X),
        *placed(mesh, jax.P("x"), IDS),
        *placed(mesh, jax.P("y"), LEARNED),
    ]
    compiled = jax.jit(documents).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    assert_trees_same(compiled(*arguments), jax.jit(documents)(X, IDS, LEARNED))


@pytest.mark.interface
def test_on_explicit_axes_an_old_jax_asks_for_them_whole():
    mesh = make_mesh(EXPLICIT, x=2, y=4)
    arguments = [*placed(mesh, jax.P("x"), X, IDS), *placed(mesh, jax.P("y"), LEARNED)]
    expected = jax.jit(documents)(X, IDS, LEARNED)
    with jax.set_mesh(mesh):
        if jax.__version_info__ >= (0, 11):
            assert_trees_same(jax.jit(documents)(*arguments), expected)
        else:
            with pytest.raises(Exception, match=r"jax.reshard\(x, jax.P\(\)\)"):
                jax.jit(documents)(*arguments)
        got = jax.jit(lambda *arguments: documents(*arguments, lambda x: jax.reshard(x, jax.P())))(*arguments)
    assert_trees_same(got, expected)


def test_in_a_shard_map_they_count_within_the_shard():
    mesh = make_mesh(EXPLICIT, x=4)
    specs = (jax.P("x"), jax.P("x"), jax.P())
    on_each_shard = jax.jit(jax.shard_map(documents, mesh=mesh, in_specs=specs, out_specs=jax.P()))
    got = on_each_shard(*placed(mesh, jax.P("x"), X, IDS), *placed(mesh, jax.P(), LEARNED))
    assert_trees_same(got, jax.jit(documents)(X, IDS, LEARNED))


def test_explain_shows_a_shards_operands():
    x = placed(make_mesh(AUTO, x=4), jax.P("x"), X)[0]
    assert "per_key(int32[1, 1, 16])" in str(
        jax_attn.explain(x, x, x, mask_mod=lambda batch, head, query, key: key < batch)
    )
