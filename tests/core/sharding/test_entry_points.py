"""Sharded arrays outside `jit`, without a mesh in context, in the other public functions, and lowered for CUDA."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jax_attn
from jax_attn._core import choice
from jax_attn._problem.operands import KEY, QUERY
from support import harness
from support.meshes import EXPLICIT, both_passes, check_sharded, make_mesh, on_both_kinds, plain

pytestmark = pytest.mark.interface

SPEC = jax.P("data", None, "model")


def sharded_inputs(mesh, spec=SPEC, **sizes):
    inputs = plain(**sizes)
    return inputs, jax.device_put(inputs, NamedSharding(mesh, spec))


@on_both_kinds
@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("in_context", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_eager_call(kind, implementation, in_context):
    mesh = make_mesh(kind, data=2, model=4)
    inputs, arrays = sharded_inputs(mesh)
    options = {"key_value_seq_lengths": [16, 3, 9, 1], "alibi_slopes": np.arange(4) / 8, "dropout_rate": 0.2}
    options |= {"dropout_rng": jax.random.key(1), "implementation": implementation}
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        got = both_passes(jax_attn.dot_product_attention, options, arrays)
    for name in ("output", "d_query", "d_key", "d_value"):
        assert got[name].sharding.is_equivalent_to(arrays["query"].sharding, 4)
    harness.assert_matches_reference(harness.Backend("cpu"), jax.tree.map(np.asarray, got), inputs | options)


def test_eager_shard_map():
    mesh = make_mesh(EXPLICIT, data=2, model=4)
    inputs, arrays = sharded_inputs(mesh)
    attend = jax.shard_map(jax_attn.dot_product_attention, mesh=mesh, in_specs=SPEC, out_specs=SPEC)
    output = attend(arrays["query"], arrays["key"], arrays["value"])
    harness.assert_matches_reference(harness.Backend("cpu"), {"output": np.asarray(output)}, inputs)


@on_both_kinds
def test_merge_attention(kind):
    def in_two_parts(query, key, value, **options):
        parts = [jax_attn.dot_product_attention(query, key[:, s], value[:, s], **options) for s in np.s_[:5, 5:]]
        return jax_attn.merge_attention(*zip(*parts, strict=True))

    split = {"b": "data", "n": "model", "k": "model"}
    assert check_sharded(plain(), make_mesh(kind, data=2, model=4), split, function=in_two_parts).collectives == {}


@on_both_kinds
@pytest.mark.parametrize("split", [{"b": "x"}, {"t": "x", "s": "x"}], ids=["batch", "sequence"])
@pytest.mark.slow
def test_segment_ids_that_need_relabelling(kind, split):
    ids = np.random.default_rng(0).integers(3, size=(4, 16))
    inputs = plain(query_segment_ids=ids.astype(np.uint32), key_value_segment_ids=ids.astype(np.int32))
    check_sharded(inputs, make_mesh(kind, x=4), split)


@on_both_kinds
def test_explain_answers_for_one_shard(kind, monkeypatch):
    def describe(problem, pass_):
        return [f"{problem.shapes[QUERY].shape} {problem.shapes[KEY].shape}"]

    monkeypatch.setattr(choice.BACKENDS["cpu"], "describe", describe)
    mesh = make_mesh(kind, data=2, model=4)
    query = jax.device_put(np.zeros((4, 16, 8, 8), np.float32), NamedSharding(mesh, SPEC))
    key = jax.ShapeDtypeStruct((4, 32, 2, 8), jnp.float32, sharding=NamedSharding(mesh, jax.P("data")))
    assert jax_attn.explain(query, key, key, sinks=np.zeros(8)).details[0] == "(2, 16, 2, 8) (2, 32, 1, 8)"

    unbatched = jax.ShapeDtypeStruct((16, 8, 8), jnp.float32, sharding=NamedSharding(mesh, jax.P("data", "model")))
    assert jax_attn.explain(unbatched, unbatched, unbatched).details[0] == "(1, 8, 2, 8) (1, 16, 2, 8)"


@on_both_kinds
def test_a_named_implementation_that_cannot_serve_says_why(kind):
    _, arrays = sharded_inputs(make_mesh(kind, data=2, model=4))
    # On an Auto mesh the choice is made while XLA compiles, and XLA wraps the error.
    with pytest.raises(
        NotImplementedError if kind == EXPLICIT else jax.errors.JaxRuntimeError, match="needs a CUDA device"
    ):
        jax_attn.dot_product_attention(arrays["query"], arrays["key"], arrays["value"], implementation="cuda")


def test_lowering_for_cuda_without_a_gpu(monkeypatch):
    seen, choose = set(), choice.choose

    def record(problem, *more):
        seen.add((str(problem.target), problem.shapes[QUERY].shape))
        return choose(problem, *more)

    monkeypatch.setattr(choice, "choose", record)
    mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"), (EXPLICIT,) * 2)
    x = jax.ShapeDtypeStruct((4, 256, 8, 64), jnp.bfloat16, sharding=NamedSharding(mesh, SPEC))
    step = jax.grad(lambda *x: jax_attn.dot_product_attention(*x, is_causal=True).astype(jnp.float32).sum(), (0, 1, 2))
    with jax_attn.use_implementation("cuda", arch="sm_80"), jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(step).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert seen == {("cuda (sm_80)", (2, 256, 2, 64))}
    assert "manual_computation" in text
    assert "all_gather" not in text
