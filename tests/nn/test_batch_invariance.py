"""With `batch_invariant=True`, each module decodes the bits that it trains with, if its dense layers are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn
from support.invariance import assert_same_bits

LENGTH, FEATURES = 600, 32
X = np.random.default_rng(0).integers(-2, 3, (2, LENGTH, FEATURES)).astype(np.float32)


def one_term_each(key, shape, dtype):
    """A kernel whose products have one nonzero term along either axis, so that XLA's order of sums cannot matter."""
    rows, columns = (jax.random.permutation(k, size) for k, size in zip(jax.random.split(key), shape, strict=True))
    return (rows[:, None] == columns[None]).astype(dtype)


SETTINGS = {"is_causal": True, "batch_invariant": True, "kernel_init": one_term_each, "use_bias": False}
LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "value_head_dim": 8}
MODULES = {
    "multi-head": (jax_attn.nnx.MultiHeadAttention, {"num_kv_heads": 1, "rope_theta": 1e4, "qk_norm": "rms"}),
    "latent": (jax_attn.nnx.LatentAttention, LATENT),
}


@nnx.jit(static_argnames="decode")
def run(layer, x, decode, **options):
    return layer(x, decode=decode, **options)


@pytest.mark.parametrize("kind", ["dense", pytest.param("paged", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("module", "more"), MODULES.values(), ids=MODULES)
def test_decoding_gives_the_bits_of_training(module, more, kind):
    layer = module(2, FEATURES, **SETTINGS, **more, cache_spec=jax_attn.CacheSpec(kind), rngs=nnx.Rngs(0))
    trained = jax.jit(lambda x: jax.vjp(lambda x: layer(x, decode=False), x)[0])(X)[1:]

    layer.init_cache((1, LENGTH, FEATURES))
    place = {"page_table": jnp.arange(38)[None, ::-1]} if kind == "paged" else {}
    chunks = [run(layer, chunk, True, **place) for chunk in np.split(X[1:], range(LENGTH - 3, LENGTH), axis=1)]
    assert_same_bits([jnp.concatenate(chunks, axis=1)], [trained])


def test_the_weights_can_still_be_sown():
    layer = jax_attn.linen.DotProductAttention(batch_invariant=True)
    x = X[:, :5].reshape(2, 5, 2, 16)
    with pytest.warns(UserWarning, match="sow_weights"):
        _, state = layer.apply({}, x, x, x, sow_weights=True, mutable="intermediates")
    np.testing.assert_allclose(state["intermediates"]["attention_weights"][0].sum(axis=-1), 1, rtol=1e-6)
