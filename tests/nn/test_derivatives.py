"""Forward mode and second derivatives through the layers."""

import jax
import jax.numpy as jnp
import pytest

from support.generation import SETTINGS, X
from support.layers import assert_close, both_flavours


@both_flavours
@pytest.mark.slow
def test_a_hessian_vector_product_of_the_parameters(flavour):
    layer = flavour(**SETTINGS)
    parameters = layer.parameters(X)

    def product(implementation):
        def loss(parameters):
            return jnp.sin(layer(parameters, X, is_causal=True, implementation=implementation)).mean()

        return jax.jit(lambda at: jax.jvp(jax.value_and_grad(loss), (at,), (jax.tree.map(jnp.cos, at),))[1])(parameters)

    jax.tree.map(assert_close, product(None), product("xla"))
