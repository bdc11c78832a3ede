"""What `precise_gradients` costs, and its higher derivatives beside other options. conformance/ has its accuracy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives
from support.derivative_inputs import with_all_that_is_learned
from support.harness import Backend, make_inputs
from support.layouts import TIME_MAJOR

BF16 = jnp.bfloat16


@pytest.mark.parametrize(("dtype", "more_bytes"), [(BF16, 2), (np.float16, 2), (np.float32, 0)])
def test_the_backward_pass_keeps_two_more_bytes_for_each_element(dtype, more_bytes):
    query, key, value, _ = make_inputs(2, 40, dim=16, value_dim=24, dtype=dtype).values()

    def kept_bytes(**options):
        attend = functools.partial(jax_attn.dot_product_attention, **options)
        pull_back = jax.eval_shape(lambda *inputs: jax.vjp(attend, *inputs)[1], query, key, value)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull_back))

    assert kept_bytes() - kept_bytes(precise_gradients=False) == more_bytes * 2 * 40 * 2 * 24


def test_inference_is_the_same_program_either_way():
    query, key, value, _ = make_inputs(dtype=BF16).values()
    attend = jax.jit(jax_attn.dot_product_attention, static_argnames="precise_gradients")
    precise, rounded = (attend.lower(query, key, value, precise_gradients=each).as_text() for each in (True, False))
    assert precise == rounded


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")
@pytest.mark.parametrize(
    "orders",
    [derivatives.SECOND[1:3], pytest.param(derivatives.SECOND[::3] + derivatives.THIRD, marks=pytest.mark.sweep)],
)
def test_higher_derivatives_with_all_that_is_learned(orders):
    derivatives.check(Backend("cpu"), with_all_that_is_learned(BF16, 20, 30), orders, layout=TIME_MAJOR)


def test_a_hessian_under_vmap_and_checkpoint_is_that_of_float32():
    query, key, value, _ = make_inputs(1, 3, 5, heads=1, dim=4, dtype=BF16).values()

    def hessian(dtype):
        def loss(query):
            return jax_attn.dot_product_attention(query, key.astype(dtype), value.astype(dtype)).sum(dtype=np.float32)

        return jax.jit(jax.hessian(jax.checkpoint(loss, policy=jax_attn.remat_policy)))(query.astype(dtype))

    np.testing.assert_allclose(hessian(BF16).astype(np.float32), hessian(np.float32), rtol=2**-8, atol=1e-6)
