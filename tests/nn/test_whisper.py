"""Whisper-tiny's decoder, with its real weights, on the modules' dense and cross caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jax_attn

pytestmark = pytest.mark.peers
HEADS, LAYERS, STEPS = 6, 4, 50
PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}


class Decoder(nn.Module):
    """Its modules have the names that Transformers gives them, and `encoded` is given once."""

    @nn.compact
    def __call__(self, x, encoded=None):
        for n in range(LAYERS):

            def named(kind, name, *arguments, n=n, **settings):
                return kind(*arguments, name=f"layers.{n}.{name}", **settings)

            def normed(name, x):
                return named(nn.LayerNorm, f"{name}_layer_norm", epsilon=1e-5)(x)

            attention, cross = jax_attn.linen.MultiHeadAttention, jax_attn.CacheSpec("cross")
            x += named(attention, "self_attn", HEADS, decode=True)(normed("self_attn", x))
            x += named(attention, "encoder_attn", HEADS, decode=True, cache_spec=cross)(
                normed("encoder_attn", x), encoded
            )
            hidden = nn.gelu(named(nn.Dense, "fc1", 4 * x.shape[-1])(normed("final", x)), approximate=False)
            x += named(nn.Dense, "fc2", x.shape[-1])(hidden)
        return nn.LayerNorm(epsilon=1e-5, name="layer_norm")(x)


def test_50_cached_steps_are_those_of_transformers():
    import torch
    import transformers

    theirs = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype="float32").eval()
    seconds = np.arange(5 * 16000) / 16000
    sounds = [
        np.sin(2 * np.pi * (200 + 80 * seconds) * seconds),
        np.sign(np.sin(2 * np.pi * 110 * seconds)) * np.sin(9 * seconds),
    ]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    with torch.no_grad():
        encoded = theirs.model.encoder(extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features)[0]
    weights = {name: jnp.asarray(x.numpy()) for name, x in theirs.model.decoder.state_dict().items()}

    def parameter(path, like):
        *modules, kind = (PROJECTIONS.get(each.key, each.key) for each in path)
        found = weights.get(".".join([*modules, "bias" if kind == "bias" else "weight"]), jnp.zeros(like.shape))
        return (found.T if kind == "kernel" else found).reshape(like.shape)

    shapes = jax.eval_shape(Decoder().init, jax.random.key(0), np.zeros((2, STEPS, 384), np.float32), encoded.numpy())
    parameters, cache = (
        jax.tree.map_with_path(parameter, shapes["params"]),
        jax.tree.map(jnp.zeros_like, shapes["cache"]),
    )

    @jax.jit
    def step(parameters, weights, cache, tokens, position, encoded):
        x = weights["embed_tokens.weight"][tokens] + weights["embed_positions.weight"][position][None, None]
        x, changed = Decoder().apply({"params": parameters, "cache": cache}, x, encoded, mutable=["cache"])
        return x @ weights["embed_tokens.weight"].T, changed["cache"]

    tokens = text = np.full((2, 1), theirs.config.decoder_start_token_id)
    for position in range(STEPS):
        with torch.no_grad():
            expected = theirs(encoder_outputs=(encoded,), decoder_input_ids=torch.tensor(text)).logits[:, -1:].numpy()
        with jax.default_matmul_precision("highest"):
            logits, cache = step(parameters, weights, cache, tokens, position, None if position else encoded.numpy())
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        tokens = np.asarray(logits.argmax(axis=-1))
        text = np.concatenate([text, tokens], axis=1)
        assert tokens.tolist() == expected.argmax(axis=-1).tolist()
