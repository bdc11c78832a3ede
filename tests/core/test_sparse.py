"""`sparse_attention` under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_attn
from support.harness import Backend, assert_matches_reference
from support.meshes import assert_trees_same
from support.sparse import sparse_inputs

pytestmark = pytest.mark.interface
attend = functools.partial(jax_attn.sparse_attention, block_size=2, is_causal=True, causal_alignment="bottom_right")
INPUTS = sparse_inputs(3, 6, 40, heads=4, key_heads=2, count=9, block_size=2, dim=8, dtype=np.float32)
ARRAYS = tuple(INPUTS[name] for name in ("query", "key", "value", "indices"))


def with_gradients(function):
    def both(query, key, value, indices):
        output, pull_back = jax.vjp(lambda *floats: function(*floats, indices), query, key, value)
        return output, *pull_back(jnp.cos(output))

    return both


def test_an_eager_call_and_its_gradient():
    output, pull_back = jax.vjp(lambda *floats: attend(*floats, ARRAYS[3]), *ARRAYS[:3])
    got = dict(zip(("d_query", "d_key", "d_value"), pull_back(INPUTS["d_output"]), strict=True))
    np.testing.assert_array_equal(attend(*ARRAYS), output)
    assert_matches_reference(Backend("cpu"), got | {"output": output}, INPUTS | attend.keywords)


@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0, 0), (0, None, None, 0), (None, None, None, 0), (0, 0, None, None)], ids=str
)
def test_vmap_inside_and_outside_the_gradient(in_axes):
    arrays = [x[0] if axis is None else x for x, axis in zip(ARRAYS, in_axes, strict=True)]
    whole = [np.broadcast_to(x, full.shape) for x, full in zip(arrays, ARRAYS, strict=True)]
    output, *gradients = expected = with_gradients(attend)(*whole)
    assert_trees_same(jax.vmap(with_gradients(attend), in_axes)(*arrays), expected)
    summed = [x.sum(axis=0) if axis is None else x for x, axis in zip(gradients, in_axes, strict=False)]
    assert_trees_same(with_gradients(jax.vmap(attend, in_axes))(*arrays), (output, *summed))


def test_vmap_keeps_each_examples_weights_apart():
    weigh = functools.partial(attend, return_weights=True)
    query, key, value, indices = ARRAYS
    shared = key[0], value[0], indices[0]
    expected = jnp.stack([weigh(each, *shared)[1] for each in query])
    assert_trees_same(jax.vmap(weigh, (0, None, None, None))(query, *shared)[1], expected)


@pytest.mark.parametrize("policy", [None, jax_attn.remat_policy], ids=["recomputed", "saved"])
def test_scan_and_checkpoint(policy):
    def scanned(*arrays):
        return jax.lax.map(jax.checkpoint(lambda one: attend(*one), policy=policy), arrays)

    assert_trees_same(jax.jit(with_gradients(scanned))(*ARRAYS), with_gradients(attend)(*ARRAYS))


@pytest.mark.parametrize("implementation", ["cpu", "blockwise"])
def test_debuggers_see_no_bad_index_and_no_infinity(implementation):
    both = with_gradients(functools.partial(attend, implementation=implementation))
    with jax.debug_nans(), jax.debug_infs():
        error, got = checkify.checkify(both, checkify.all_checks)(*ARRAYS)
    assert error.get() is None
    assert_trees_same(got, both(*ARRAYS))


def test_the_weights_have_no_gradient():
    query, *rest = ARRAYS
    assert not jax.grad(lambda query: attend(query, *rest, return_weights=True)[1].std())(query).any()


def test_export_with_symbolic_sizes():
    shapes = jax.export.symbolic_args_specs(ARRAYS, ["b, t, _, _", "b, s, _, _", "b, s, _, _", "b, t, _, c"])
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"jax_attn_cpu_{name}") for name in ("forward", "backward")]
    exported = jax.export.export(jax.jit(with_gradients(attend)), disabled_checks=checks)(*shapes)
    assert_trees_same(exported.call(*ARRAYS), with_gradients(attend)(*ARRAYS))


def test_higher_derivatives_warn_and_take_linear_memory():
    def temporaries(length):
        query, key = jax.ShapeDtypeStruct((1, length, 4, 32), np.float32), jnp.zeros((1, length, 1, 32))
        indices = jnp.zeros((1, length, 1, 128), np.int32)
        gradient = jax.grad(lambda query, key: jnp.sin(attend(query, key, key, indices)).sum(), (0, 1))
        product = jax.jit(lambda *x: jax.jvp(gradient, x, x)[1])
        return product.lower(query, key).compile().memory_analysis().temp_size_in_bytes

    with pytest.warns(UserWarning, match="higher derivatives of sparse attention on `blockwise`"):
        growth = temporaries(2**14) - temporaries(2**13)
    gathered_keys = 2**13 * 256 * 32 * 4
    assert growth < gathered_keys / 4
