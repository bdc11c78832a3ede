"""Fused functions on a mesh of 4 by 2 devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jax_attn
from support import fusing
from support.fusing import causal, largest_error, normal, output_of, scores_of

pytestmark = pytest.mark.interface

SPEC = P("data", None, "model")
INPUTS = (*normal(3, 4, 24, 4, 8), normal(4, 24))


def mesh_of(axis_type):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def model(query, key, value, per_key):
    """With grouped heads, a `mask_mod`, a bias, and rows that are masked whole."""
    batch, length, heads, _ = query.shape
    scores = jnp.einsum("btkgd,bskd->bkgts", query.reshape(batch, length, heads // 2, 2, -1), key[:, :, ::2])
    is_token = per_key > -0.5
    mask = causal(length) & (is_token[:, None] | ~is_token[:, :, None]) & is_token[:, None]
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores + per_key[:, None, None, None], -1e9))
    return jnp.einsum("bkgts,bskd->btkgd", weights, value[:, :, ::2]).reshape(query.shape)


def placed(mesh):
    return jax.device_put(INPUTS, tuple(NamedSharding(mesh, spec) for spec in (SPEC, SPEC, SPEC, P("data"))))


def assert_right(function, *inputs):
    assert (
        largest_error(fusing.results_and_gradients(function, *inputs), fusing.results_and_gradients(model, *INPUTS))
        < 1e-5
    )


def kernel_shapes(function, *inputs):
    """The shapes of the outputs of one device's kernel calls."""
    text = jax.jit(function).lower(*inputs).compile().as_text()
    assert "all-gather" not in text
    return set(re.findall(r"= \(f32\[([\d,]+)\].* custom-call", text))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_each_device_attends_to_its_own_sequences_and_heads(axis_type):
    def whole_heads(query, key, value, per_key):
        return fusing.masked_attention(query, key, value, (per_key > 0)[:, None, None] | causal(24))

    with jax.set_mesh(mesh := mesh_of(axis_type)):
        inputs, fused = placed(mesh), jax_attn.fuse(whole_heads)
        assert kernel_shapes(fused, *inputs) == {"1,24,2,8"}
        assert fused(*inputs).sharding.is_equivalent_to(NamedSharding(mesh, SPEC), 4)
        fusing.assert_fused(whole_heads, *inputs)


@pytest.mark.slow
def test_auto_axes_with_everything():
    assert_right(jax_attn.fuse(model), *placed(mesh_of(AxisType.Auto)))


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_inside", [True, False])
def test_shard_map(is_inside, check_vma):
    mesh = mesh_of(AxisType.Auto)
    sharded = jax.shard_map(mesh=mesh, in_specs=(SPEC, SPEC, SPEC, P("data")), out_specs=SPEC, check_vma=check_vma)
    assert_right(jax_attn.fuse(sharded(model)) if is_inside else sharded(jax_attn.fuse(model)), *placed(mesh))


@pytest.mark.parametrize("constrained", ["query", "scores", "weights", "jit"])
def test_a_sharding_that_the_model_asks_for_reaches_the_kernels(constrained):
    mesh = mesh_of(AxisType.Auto)

    def constrain(name, x, spec):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec)) if name == constrained else x

    def function(query, key, value):
        scores = constrain("scores", scores_of(constrain("query", query, SPEC), key), P("data", "model"))
        return output_of(constrain("weights", jax.nn.softmax(scores), P("data", "model")), value)

    if constrained == "jit":
        function = jax.jit(function, in_shardings=NamedSharding(mesh, SPEC), out_shardings=NamedSharding(mesh, SPEC))
    assert kernel_shapes(jax_attn.fuse(lambda *x: 2 * function(*x)), *INPUTS[:3]) == {"1,24,2,8"}
    assert np.allclose(jax_attn.fuse(function)(*INPUTS[:3]), function(*INPUTS[:3]), atol=1e-5)


def test_a_constraint_on_a_bias_stays():
    def function(query, key, value, bias):
        bias = jax.lax.with_sharding_constraint(2 * bias, NamedSharding(mesh_of(AxisType.Auto), P("model")))
        return fusing.attention(lambda scores: scores + bias)(query, key, value)

    assert "sharding_constraint" in str(jax.make_jaxpr(jax_attn.fuse(function))(*INPUTS[:3], normal(4, 24, 24)))


@pytest.mark.parametrize("has_mod", [False, True])
def test_explicit_axes_that_a_shard_map_leaves(has_mod):
    def local(query, key, value):
        bias = (key[0, :, :, 0].T[:, None] * query[0, :, :, 0].T[..., None]) if has_mod else 0
        return fusing.attention(lambda s: jnp.where(causal(24), s + bias, -1e9))(query, key, value)

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        function = jax.shard_map(local, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        fusing.assert_fused(function, *placed(mesh)[:3])


def test_a_result_that_is_left_unreduced_stays():
    def function(query, key, value):
        weights = jax.nn.softmax(scores_of(query, key))
        return jax.reshard(jnp.einsum("bnts,bsnd->btnd", weights, value, out_sharding=P(unreduced={"model"})), P())

    with jax.set_mesh(mesh_of(AxisType.Explicit)), pytest.warns(UserWarning, match="unreduced"):
        inputs = jax.device_put(INPUTS[:3], (P(), P(None, "model"), P(None, "model")))
        assert largest_error(jax.jit(jax_attn.fuse(function))(*inputs), jax.jit(function)(*inputs)) < 1e-6
