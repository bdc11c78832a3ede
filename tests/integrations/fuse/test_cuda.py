"""Fused functions on the CUDA kernels, which are simulated unless there is a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import fusing
from support.fusing import causal, normal, output_of
from support.harness import on_backends

LENGTH = 72


def decoder(query, key, value):
    """Like Gemma 2's layer. The first rows are masked whole."""
    key, value = (jnp.repeat(x[:, :, :1], 2, axis=2) for x in (key, value))
    scores = 5 * jnp.tanh(jnp.einsum("btnd,bsnd->bnts", query, key, preferred_element_type=np.float32) / 40)
    mask = causal(LENGTH) & (jnp.arange(LENGTH) > 5)
    return output_of(jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(value.dtype), value)


def encoder(query, key, value):
    """With a relative bias and an additive mask, so that a second call computes the rows of padding."""
    positions = jnp.arange(LENGTH)
    scores = jnp.einsum("btnd,bsnd->bnts", query, key, preferred_element_type=np.float32) / 8
    scores += jnp.asarray(normal(9))[jnp.clip(positions - positions[:, None], -4, 4) + 4]
    scores += jnp.where((positions < 60) & (positions[:, None] < 60), 0, -1e9)
    return output_of(jax.nn.softmax(scores).astype(value.dtype), value)


@on_backends("cuda_sm80", "cuda_sm90")
@pytest.mark.parametrize("model", [decoder, encoder])
def test_it_is_as_accurate_as_the_original(backend, model):
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in normal(3, 1, LENGTH, 2, 64)]
    fused = jax_attn.fuse(model)
    assert [site.implementation for site in fused.explain(*inputs).sites] == [backend.implementation]
    with jax.default_matmul_precision("highest"):
        exact = fusing.results_and_gradients(model, *(x.astype(np.float32) for x in inputs))
    got, original = (jax.tree.map(np.float32, fusing.results_and_gradients(each, *inputs)) for each in (fused, model))
    assert fusing.largest_error(got, exact) <= 2 * fusing.largest_error(original, exact)


@pytest.mark.slow
def test_it_is_lowered_for_a_gpu_that_is_not_there():
    x = jax.ShapeDtypeStruct((1, LENGTH, 2, 64), jnp.bfloat16)
    with jax_attn.use_implementation(None, arch="sm_90"):
        text = jax.jit(jax_attn.fuse(decoder)).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @jax_attn" in text and "dot_general" not in text
