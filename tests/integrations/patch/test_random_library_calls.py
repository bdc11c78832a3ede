"""NNX, Keras and Equinox over their arguments, with and without the patch."""

import equinox as eqx
import jax
import keras
import numpy as np
import pytest
from flax import nnx

from support.random_library_calls import JAX_NN_DTYPES, NO_DROPS, Draw, assert_the_patch_changes_nothing, seeds

FEATURES = 6


@pytest.mark.parametrize("seed", seeds(in_ci=4))
def test_nnx(seed):
    draw = Draw(seed, batches=((2,), ()), groups=(1, 2), dtypes=JAX_NN_DTYPES)
    inputs, fixed, static = draw.flax_arguments(value_head_dim=4)
    static["is_causal"] = draw.maybe()
    if static["is_causal"] and "mask" in fixed:  # NNX then needs one with an entry for each query.
        fixed["mask"] = np.broadcast_to(fixed["mask"], (*fixed["mask"].shape[:-2], draw.queries, draw.keys))

    def attention(inputs, fixed):
        return nnx.dot_product_attention(**inputs, **fixed, **static)

    assert_the_patch_changes_nothing(attention, inputs, fixed, draw.dtype)


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_equinox(seed):
    draw = Draw(seed)
    settings = {"qk_size": 4, "vo_size": draw.one_of(4, 3), "dropout_p": draw.one_of(0, NO_DROPS), "dtype": draw.dtype}
    layer = eqx.nn.MultiheadAttention(draw.heads, FEATURES, **settings, key=jax.random.key(seed))
    parameters, rest = eqx.partition(layer, eqx.is_array)
    inputs = (parameters, draw.normal(2, draw.queries, FEATURES), draw.normal(2, draw.keys, FEATURES))
    shape = (2, *draw.one_of((), (draw.heads,)), draw.queries, draw.keys)
    mask, inference = draw.mask(shape, draw.one_of(bool, np.float32)), draw.maybe(0.3)

    def attention(inputs, mask):
        def of_one_example(x, memory, mask):
            return eqx.combine(inputs[0], rest)(x, memory, memory, mask, key=jax.random.key(0), inference=inference)

        return jax.vmap(of_one_example)(*inputs[1:], mask)

    assert_the_patch_changes_nothing(attention, inputs, mask if draw.maybe(0.8) else None, draw.dtype)


@pytest.mark.parametrize("seed", seeds(in_ci=4))
def test_keras(seed):
    draw = Draw(seed, groups=(1, 2), dtypes=JAX_NN_DTYPES)
    keras.utils.set_random_seed(seed)
    policy = "float32" if draw.dtype == np.float32 else f"mixed_{draw.dtype}"
    settings = {"dropout": draw.one_of(0, NO_DROPS), "seed": 0, "dtype": policy}
    if draw.maybe():
        layer = keras.layers.GroupQueryAttention(4, draw.heads, draw.key_heads, **settings)
    else:
        layer = keras.layers.MultiHeadAttention(draw.heads, 4, **settings)
    layer.build((None, None, FEATURES), (None, None, FEATURES))
    parameters, state = ([x.value for x in each] for each in (layer.trainable_variables, layer.non_trainable_variables))
    inputs = (parameters, draw.normal(2, draw.queries, FEATURES), draw.normal(2, draw.keys, FEATURES))
    masks, static = {}, {"use_causal_mask": draw.maybe(0.3), "training": draw.maybe()}
    if draw.maybe(0.8):
        shape = (*draw.one_of((), (2,)), draw.queries, draw.keys)
        masks["attention_mask"] = draw.mask(shape, draw.one_of(bool, np.int32, np.float32))
    for name, size in (("query_mask", draw.queries), ("value_mask", draw.keys)):
        if draw.maybe(0.2):
            masks[name] = draw.mask((2, size))

    def attention(inputs, masks):
        return layer.stateless_call(inputs[0], state, *inputs[1:], **masks, **static)[0]

    assert_the_patch_changes_nothing(attention, inputs, masks, draw.dtype)


@pytest.mark.slow
def test_keras_hides_what_is_not_above_a_half_in_a_layer_with_dropout():
    layer, x = keras.layers.GroupQueryAttention(4, 2, 1, dropout=0.1), Draw(0).normal(1, 4, FEATURES).astype(np.float32)
    layer.build(x.shape, x.shape)
    mask = np.where(np.tri(4, k=-1), 1, 0.5).astype(np.float32)[None]  # The first query sees no key.
    assert_the_patch_changes_nothing(lambda x, mask: layer(x, x, attention_mask=mask), x, mask, np.float32)
