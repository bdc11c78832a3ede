"""Gradients in bfloat16 at the activations of a trained language model, whose heads often have one dominant key."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import reference
from support.hard_gradients import relative_error
from support.harness import on_the_kernels, run

pytestmark = [pytest.mark.slow, on_the_kernels]
MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
TEXT = (
    "The ferry left the harbour at six, before the market opened. Marta counted the crates twice, wrote the number on "
    "her hand, and went below to find some coffee. When she came back the fog had closed in, and the captain was "
    "steering by the sound of the bell on the northern rock. Nobody spoke until the second bell answered the first."
)


def next_token_loss(weights, tokens, nudges):
    """GPT-2 in float32, and each layer's query, key and value. `nudges` are added to the outputs of its attention."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, algorithm="stable") * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, operands = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)], []
    for layer in range(LAYERS):
        projected = dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        operands.append(projected.reshape(len(tokens), 3, HEADS, -1).swapaxes(0, 1))
        attended = jax.nn.dot_product_attention(*operands[-1], is_causal=True) + nudges[layer]
        x += dense(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        x += dense(f"h.{layer}.mlp.c_proj", jax.nn.gelu(dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))))
    log_probabilities = jax.nn.log_softmax(norm("ln_f", x[:-1]) @ weights["wte.weight"].T)
    return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=1).mean(), jnp.stack(operands, axis=1)


@functools.cache
def activations():
    """The inputs of attention and the cotangent of its output, with the layers as the batch."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    try:
        weights, tokenizer = (hf_hub_download(MODEL, name) for name in ("model.safetensors", "tokenizer.json"))
    except LocalEntryNotFoundError:
        pytest.skip(f"needs to download {MODEL}")
    weights = {name.removeprefix("transformer."): x for name, x in load_file(weights).items()}
    tokens = np.array(Tokenizer.from_file(tokenizer).encode(TEXT).ids, np.int32)
    nudges = np.zeros((LAYERS, len(tokens), HEADS, 64), np.float32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        (loss, operands), d_output = jax.jit(jax.value_and_grad(next_token_loss, 2, has_aux=True))(
            weights, tokens, nudges
        )
    assert loss < 5, "an untrained model's is 10.8"
    arrays = zip(("query", "key", "value", "d_output"), (*operands, d_output), strict=True)
    return {name: np.asarray(x).astype(jnp.bfloat16) for name, x in arrays} | {"is_causal": True}


def errors_by_head(got, expected):
    return np.array([[relative_error(got[i, :, h], expected[i, :, h]) for h in range(HEADS)] for i in range(LAYERS)])


def test_every_head_is_as_accurate_as_in_naive_attention(backend):
    inputs = activations()
    truth, naive = reference.attention(**inputs).values, reference.attention(**inputs, dtype=jnp.bfloat16).values
    precise, rounded = run(inputs), run(inputs | {"precise_gradients": False})
    for name in ("d_query", "d_key"):
        ours, allowed, without = (errors_by_head(each[name], truth[name]) for each in (precise, naive, rounded))
        print(f"{name}, worst head: {ours.max():.2%}; naive {allowed.max():.2%}; rounded {without.max():.2%}")
        assert (ours <= 2 * allowed).all(), name
        assert (without > 4 * allowed).any(), "the case is too easy"
