"""Unedited models from Google's `gemma` and from keras-hub, in tiny random configurations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.fusing import assert_fused, assert_same, largest_error
from support.kv_caches import randomised

# These packages bring TensorFlow, and warn of much that does not concern the tests.
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore", "error:jax_attn")]

LENGTH = 40
TOKENS = np.random.default_rng(0).integers(3, 50, (2, LENGTH), np.int32)
# The second sequence is padded on the left, so its first rows are masked whole.
IS_TOKEN = np.arange(LENGTH) >= np.array([[0], [7]])
SIZES = dict(vocabulary_size=50, num_layers=2, num_query_heads=4, num_key_value_heads=2, hidden_dim=32)
SIZES |= dict(intermediate_dim=48, sliding_window_size=9)


def gemma_model(kv_heads):
    from gemma import gm

    config = gm.nn.config.TransformerConfig(
        num_embed=50,
        embed_dim=32,
        hidden_dim=48,
        num_heads=4,
        head_dim=16,
        num_kv_heads=kv_heads,
        final_logit_softcap=None,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attention_types=(gm.nn.AttentionType.LOCAL_SLIDING, gm.nn.AttentionType.GLOBAL),
        attn_logits_soft_cap=5.0,
        sliding_window_size=9,
    )
    model = gm.nn.Transformer(config=config, dtype=jnp.float32)
    return model, jax.device_put(randomised(jax.eval_shape(model.init, jax.random.key(0), TOKENS)))


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_gemma(kv_heads):
    model, parameters = gemma_model(kv_heads)
    options = assert_fused(lambda *x: model.apply(*x).logits, parameters, TOKENS * IS_TOKEN, count=2)
    assert options == {"logits_soft_cap", "is_causal", "mask", "mask_mod"}


def test_gemma_decodes_with_its_cache():
    model, parameters = gemma_model(2)
    cache = model.init_cache(batch_size=2, dtype=jnp.float32, cache_length=8)
    fused, caches = jax_attn.fuse(model.apply), [cache, cache]
    for at in range(3):
        step = dict(positions=jnp.full((2, 1), at), attention_mask=jnp.tile(jnp.arange(8) <= at, (2, 1, 1)))
        outputs = [
            apply(parameters, TOKENS[:, at : at + 1], cache=cache, **step)
            for apply, cache in zip((fused, model.apply), caches, strict=True)
        ]
        assert largest_error(*outputs) < 1e-5
        caches = [each.cache for each in outputs]


def keras_hub_model(name):
    from keras_hub import models

    text = {"token_ids": TOKENS, "padding_mask": IS_TOKEN}
    gemma = SIZES | dict(head_dim=16, attention_logit_soft_cap=5.0, use_sliding_window_attention=True)
    experts = SIZES | dict(num_experts=3)
    experts["sliding_window"] = experts.pop("sliding_window_size")
    if name == "Flux":
        shapes = dict(image_shape=(24, 16), text_shape=(8, 16), image_ids_shape=(24, 3), text_ids_shape=(8, 3))
        model = models.FluxBackbone(16, 32, 2.0, 2, 1, 1, [4, 6, 6], 10_000, True, y_shape=(16,), **shapes)
        shapes = {key: jax.ShapeDtypeStruct((2, *x.shape[1:]), np.float32) for key, x in model.input.items()}
        return model, randomised(shapes)
    arguments = {"Gemma": gemma, "Mixtral": experts, "GptOss": experts}.get(name, gemma | {"image_size": None})
    model = getattr(models, f"{name}Backbone")(**arguments)
    inputs = text | {"position_ids": np.tile(np.arange(LENGTH, dtype=np.int32), (2, 1))}
    return model, {key: inputs[key] for key in model.input}


@pytest.mark.parametrize("name", ["Gemma", "Gemma3", "Gemma4", "Mixtral", "GptOss", "Flux"])
def test_keras_hub(name):
    model, inputs = keras_hub_model(name)
    others = [each.value for each in model.non_trainable_variables]
    parameters = randomised([each.value for each in model.trainable_variables])
    sites = assert_same(lambda weights, x: model.stateless_call(weights, others, x)[0], parameters, inputs)
    print(*sites, sep="\n")
    # A router's softmax is not attention.
    attention = [site for site in sites if "attention" in site.source or "flux_maths" in site.source]
    assert [site.implementation for site in attention] == ["cpu"] * 2
    assert all(("sinks" in site.options) == (name == "GptOss") for site in attention)
