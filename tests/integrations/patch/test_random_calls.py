"""`jax.nn` and linen over their arguments, with and without the patch."""

import jax
import numpy as np
import pytest
from flax import linen as nn

from support.random_library_calls import JAX_NN_DTYPES, Draw, assert_the_patch_changes_nothing, seeds


@pytest.mark.parametrize("seed", seeds(in_ci=6))
def test_jax_nn(seed):
    draw = Draw(seed, batches=((2,), (2,), ()), groups=(1, 2), dtypes=JAX_NN_DTYPES)
    inputs, fixed = draw.inputs(), {}
    static = {"is_causal": draw.maybe(0.3), "return_residual": draw.maybe(0.3)}
    static |= {"local_window_size": draw.one_of(None, None, 1, (2, 0)), "implementation": draw.one_of(None, "xla")}
    if draw.maybe():
        inputs["bias"] = draw.bias()
    if draw.maybe(0.3):
        inputs["scale"] = np.float32(draw.one_of(0.3, -1, 0))
    if draw.maybe():
        fixed["mask"] = draw.mask(draw.broadcastable())
    for name, size in (("query_seq_lengths", draw.queries), ("key_value_seq_lengths", draw.keys)):
        if draw.maybe(0.4):
            fixed[name] = draw.rng.choice(np.int32([0, 1, size - 1, size + 1]), draw.batch or 1)

    def attention(inputs, fixed):
        return jax.nn.dot_product_attention(**inputs, **fixed, **static)

    assert_the_patch_changes_nothing(attention, inputs, fixed, draw.dtype)


@pytest.mark.parametrize("seed", seeds(in_ci=4))
def test_linen(seed):
    draw = Draw(seed, batches=((2,), (), (2, 3)))
    inputs, fixed, static = draw.flax_arguments(value_head_dim=draw.one_of(4, 3))
    static["force_fp32_for_softmax"] = draw.maybe(0.3)

    def attention(inputs, fixed):
        return nn.dot_product_attention(**inputs, **fixed, **static)

    assert_the_patch_changes_nothing(attention, inputs, fixed, draw.dtype)
