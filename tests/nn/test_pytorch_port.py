"""The port that docs/migration/pytorch.md shows, against PyTorch."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jax_attn
from support.layers import Linen, assert_close, compiled, normal
from support.manual import fragments, run_samples

pytestmark = pytest.mark.peers

SOURCE = normal(20, 3, 32)
LENGTHS = np.array([20, 1, 13])
PADDING = np.arange(20) >= LENGTHS[:, None]
GAPS = (normal(3, 20) > 0.5) & (np.arange(20) > 0)
FUTURE = ~np.tri(20, dtype=bool)
ADDITIVE = normal(3 * 4, 20, 20, seed=1)

# The rows of the page's table: PyTorch's arguments, and ours.
MASKS = {
    "lengths": ({"src_key_padding_mask": PADDING}, {"key_value_seq_lengths": LENGTHS}),
    "gaps": ({"src_key_padding_mask": GAPS}, {"mask": ~GAPS[:, None, None, :]}),
    "boolean": ({"mask": FUTURE.T}, {"mask": ~FUTURE.T}),
    "additive": ({"mask": ADDITIVE}, {"bias": ADDITIVE.reshape(3, 4, 20, 20)}),
    "causal": (
        {"mask": FUTURE, "is_causal": True, "src_key_padding_mask": PADDING},
        {"is_causal": True, "key_value_seq_lengths": LENGTHS},
    ),
}


@pytest.fixture(scope="module")
def page():
    """The names that the page's port defines. Its own comparison with PyTorch runs on the way."""
    names = run_samples("migration/pytorch.md")
    exec(fragments("migration/pytorch.md")[-1], names)
    return names


def pytorch_encoder(torch, norm_first, bias, activation):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation, norm_first=norm_first, bias=bias)
    norm = torch.nn.LayerNorm(32, bias=bias) if norm_first else None
    encoder = torch.nn.TransformerEncoder(layer, 3, norm, enable_nested_tensor=False)
    for parameter in encoder.parameters():  # Fresh layers are copies of each other, with constant biases and scales.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return encoder


@pytest.mark.parametrize(
    ("masks", "norm_first", "bias", "activation"),
    [
        *((name, False, True, "relu") for name in MASKS),
        ("lengths", True, True, "gelu"),
        ("causal", True, False, "relu"),
    ],
)
def test_outputs_and_gradients_match_pytorchs(page, masks, norm_first, bias, activation):
    torch, (theirs, ours) = page["torch"], MASKS[masks]
    original, source = pytorch_encoder(torch, norm_first, bias, activation), torch.tensor(SOURCE, requires_grad=True)
    expected = original(source, **{name: x if x is True else torch.tensor(x) for name, x in theirs.items()})
    cotangent = normal(*SOURCE.shape, seed=2)
    expected.backward(torch.tensor(cotangent))

    settings = {"mlp_features": 64, "num_layers": 3, "time_major": True, "use_bias": bias, "precision": "highest"}
    settings |= {"norm_first": norm_first, "final_norm": norm_first}
    settings["activation"] = jax.nn.relu if activation == "relu" else functools.partial(jax.nn.gelu, approximate=False)

    def ported(state):
        encoder = nnx.eval_shape(lambda: jax_attn.nnx.TransformerEncoder(4, 32, rngs=nnx.Rngs(0), **settings))
        page["load_pytorch"](encoder, {name: x.numpy() for name, x in state})
        return encoder

    @jax.jit
    def both_passes(encoder, source):
        output, pull_back = jax.vjp(lambda encoder, source: encoder(source, **ours), encoder, source)
        return output, *pull_back(cotangent)

    encoder = ported(original.state_dict().items())
    output, d_encoder, d_source = both_passes(encoder, SOURCE)
    np.testing.assert_allclose(output, expected.detach(), rtol=0, atol=1e-5)
    assert_close(d_source, source.grad.numpy())
    expected_gradients = ported((name, x.grad) for name, x in original.named_parameters())
    assert_close(jax.tree.leaves(d_encoder), jax.tree.leaves(expected_gradients))

    parameters = nnx.to_pure_dict(nnx.state(encoder, nnx.Param))
    parameters |= {f"layers_{n}": layer for n, layer in parameters.pop("layers").items()}
    in_linen = compiled(Linen("TransformerEncoder", **settings))(parameters, SOURCE, **ours)
    np.testing.assert_allclose(in_linen, expected.detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("add_zero_attn", [False, True])
def test_multihead_attention_matches_pytorchs(page, add_zero_attn):
    import torch

    theirs = torch.nn.MultiheadAttention(32, 4, add_zero_attn=add_zero_attn).requires_grad_(False)
    theirs.in_proj_bias += torch.from_numpy(normal(96))  # It starts as zeros.
    ours = jax_attn.nnx.MultiHeadAttention(4, 32, time_major=True, rngs=nnx.Rngs(0))
    page["load_attention"](ours, {name: x.numpy() for name, x in theirs.state_dict().items()})

    inputs, padding = [normal(5, 2, 32), *normal(2, 7, 2, 32)], np.arange(7) >= np.array([[7], [3]])
    expected, _ = theirs(*map(torch.from_numpy, inputs), key_padding_mask=torch.from_numpy(padding))
    sinks = np.zeros(4, np.float32) if add_zero_attn else None
    output = ours(*inputs, key_value_seq_lengths=(~padding).sum(-1), sinks=sinks)
    np.testing.assert_allclose(output, expected.numpy(), atol=1e-5)
