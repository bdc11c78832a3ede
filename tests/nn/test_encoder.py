"""The encoders against NumPy. test_pytorch_port.py holds them to PyTorch's."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import jax_attn
from support import layers
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal

X = normal(3, 7, FEATURES)
LENGTHS = np.array([7, 2, 5])


def encoder(flavour, **settings):
    return flavour("TransformerEncoder", **{"mlp_features": 24, "num_layers": 2} | settings)


def in_numpy(parameters, x, norm_first, **options):
    def norm(p, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]

    def mlp(p, x):
        hidden = np.maximum(x @ p["mlp_in"]["kernel"] + p["mlp_in"]["bias"], 0)
        return hidden @ p["mlp_out"]["kernel"] + p["mlp_out"]["bias"]

    x = x.astype(np.float64)
    for n in range(2):
        p = parameters["layers"][n] if "layers" in parameters else parameters[f"layers_{n}"]
        if norm_first:
            x = x + layers.multi_head(p["attention"], norm(p["attention_norm"], x), **options)
            x = x + mlp(p, norm(p["mlp_norm"], x))
        else:
            x = norm(p["attention_norm"], x + layers.multi_head(p["attention"], x, **options))
            x = norm(p["mlp_norm"], x + mlp(p, x))
    return norm(parameters["norm"], x) if "norm" in parameters else x


@both_flavours
@pytest.mark.parametrize(("norm_first", "time_major"), [(False, True), (True, False)])
def test_padded_causal_batches(flavour, norm_first, time_major):
    model = encoder(flavour, norm_first=norm_first, final_norm=norm_first, time_major=time_major)
    parameters, options = model.parameters(X), {"key_value_seq_lengths": LENGTHS, "is_causal": norm_first}
    output = compiled(model)(parameters, X.swapaxes(0, int(time_major)), **options)
    assert_close(np.swapaxes(output, 0, int(time_major)), in_numpy(parameters, X, norm_first, **options))


@both_flavours
@pytest.mark.parametrize("training", [False, True])
def test_time_major_reaches_the_kernels_untransposed(flavour, training):
    model = encoder(flavour, num_layers=1, time_major=True, dropout_rate=0.1)

    def loss(parameters, key):
        options = {"key": key, "deterministic": not training, "key_value_seq_lengths": LENGTHS}
        return model(parameters, X.swapaxes(0, 1), **options).sum()

    traced = jax.jit(jax.grad(loss) if training else loss).trace(model.parameters(X), jax.random.key(0))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @jax_attn_cpu_(\w+).*: \(.*tensor<7x3x4x4xf32>", text)
    assert sorted(calls) == ["backward", "forward"] if training else calls == ["forward"]
    assert "3x7x4x4" not in text


@pytest.mark.parametrize("flavour", [Nnx, pytest.param(Linen, marks=pytest.mark.sweep)])
def test_as_a_decoder_with_a_cache(flavour):
    model = encoder(flavour, norm_first=True, attention_kwargs={"num_kv_heads": 2, "rope_theta": 100})
    parameters, step = model.parameters(X), jax.jit(model.decode)
    prompts, cache = step(parameters, model.empty_cache(X), X[:, :3], query_seq_lengths=np.array([3, 3, 3]))
    rest, _ = step(parameters, cache, X[:, 3:6], query_seq_lengths=np.array([3, 3, 3]))
    expected = in_numpy(parameters, X[:, :6], True, frequencies=[1, 0.1], is_causal=True)
    assert_close(np.concatenate([prompts, rest], axis=1), expected)


@pytest.mark.sweep
@both_flavours
@pytest.mark.parametrize("only", ["attention", "elsewhere"])
def test_dropout_acts_in_training_alone(flavour, only):
    rates = (0.0, 0.3) if only == "attention" else (0.3, 0.0)
    model = encoder(flavour, dropout_rate=rates[0], attention_kwargs={"dropout_rate": rates[1]})
    twins = np.stack([X[0], X[0]])
    parameters = model.parameters(twins)
    assert_close(compiled(model)(parameters, twins, deterministic=True), in_numpy(parameters, twins, False))
    first, second = compiled(model)(parameters, twins, deterministic=False, key=jax.random.key(0))
    assert np.abs(first - second).max() > 1e-3


@pytest.mark.sweep
def test_an_nnx_encoder_starts_with_distinct_layers_and_follows_train_and_eval():
    settings = {"num_layers": 2, "final_norm": True, "dropout_rate": 0.3}
    model = jax_attn.nnx.TransformerEncoder(HEADS, FEATURES, 24, rngs=nnx.Rngs(0), **settings)
    assert not np.allclose(*(layer.mlp_in.kernel[...] for layer in model.layers))
    assert model.norm.scale is not model.layers[0].mlp_norm.scale
    call = nnx.jit(lambda model: model(X))
    assert not np.allclose(call(model), call(model))
    model.eval()
    parameters = jax.device_get(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    assert_close(call(model), in_numpy(parameters, X, False))
