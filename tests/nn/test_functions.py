"""`score_mod` and `mask_mod` in the modules, and T5's encoder."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support import layers
from support.generation import SETTINGS, UNEVEN, X, full_pass, generate
from support.harness import recipes
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, normal
from support.manual import ROOT

TABLE = jnp.asarray(normal(8, HEADS))
FUNCTIONS = {
    "score_mod": recipes.t5_bias(TABLE, farthest=7),
    "mask_mod": lambda batch, head, query, key: (query // 4 == key // 4) | (key == batch),
}


@both_flavours
def test_one_function_serves_the_full_pass_and_the_cache(flavour):
    layer = flavour(**SETTINGS)
    parameters = layer.parameters(X)
    whole = jax.jit(functools.partial(layer, is_causal=True, **FUNCTIONS))(parameters, X)
    assert_close(whole, full_pass(parameters, [(10, 10, 10)], **FUNCTIONS))
    assert_close(generate(layer, parameters, X, UNEVEN, **FUNCTIONS)[0], full_pass(parameters, UNEVEN, **FUNCTIONS))


@pytest.mark.slow
def test_a_tree_of_drafts_gives_what_each_branch_gives_alone():
    layer, context = Nnx(), 6
    parameters, x = layer.parameters(X), X[:1]
    branches = [[0, 1], [0, 2, 3]]
    ancestors = jnp.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
    _, cache = generate(layer, parameters, x, [(context,)])
    got, _ = layer.decode(parameters, cache, x[:, context:], mask_mod=recipes.tree(ancestors, context))
    for branch in branches:
        alone = layers.multi_head(parameters, x[:, [*range(context), *np.add(branch, context)]], is_causal=True)
        assert_close(got[:, branch, :], alone[:, context:])


class LinenModel(nn.Module):
    attention = Linen.ours.MultiHeadAttention

    @nn.compact
    def __call__(self, x, as_bias):
        embed = nn.Embed(10, HEADS)
        embed(jnp.zeros((), int))  # Creates its parameter.
        return type(self).attention(num_heads=HEADS)(x, **relative(embed, as_bias))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(10, HEADS, rngs=rngs)
        self.attention = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, decode=False, rngs=rngs)

    def __call__(self, x, as_bias):
        return self.attention(x, **relative(self.embed, as_bias))


def relative(embed, as_bias):
    if as_bias:
        return {"bias": jnp.moveaxis(embed(np.multiply.outer(*[np.arange(10)] * 2) % 10), -1, 0)}
    return {"score_mod": lambda score, batch, head, query, key: score + embed(query * key % 10)[head]}


@pytest.mark.slow
def test_parameters_within_a_function_are_trained(others_may_promote):
    linen, model = LinenModel(), NnxModel(nnx.Rngs(0))
    variables = linen.init(jax.random.key(0), X, as_bias=False)

    def gradients(as_bias):
        of_linen = jax.jit(jax.grad(lambda variables: jnp.sin(linen.apply(variables, X, as_bias)).sum()))(variables)
        of_nnx = nnx.jit(nnx.grad(lambda model: jnp.sin(model(X, as_bias)).sum()))(model)
        return of_linen["params"]["Embed_0"]["embedding"], of_nnx.embed.embedding[...]

    for got, expected in zip(gradients(False), gradients(True), strict=True):
        assert abs(expected).max() > 0.01
        assert_close(got, expected)


def t5_encoder(weights, tokens, lengths):
    """The weights have the names that Transformers gives them."""

    def normed(x, name):
        return (
            x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}layer_norm.weight"][None, None]
        )

    x = weights["embed_tokens.weight"][tokens]
    score_mod = recipes.t5_bias(weights["block.0.layer.0.SelfAttention.relative_attention_bias.weight"])
    for n in range(6):
        attention, dense = f"block.{n}.layer.0.", f"block.{n}.layer.1."
        *into, out = (weights[f"{attention}SelfAttention.{name}.weight"].T for name in "qkvo")
        heads = ((normed(x, attention) @ each).reshape(*tokens.shape, 8, 64) for each in into)
        mixed = jax_attn.dot_product_attention(*heads, scale=1, score_mod=score_mod, key_value_seq_lengths=lengths)
        x += mixed.reshape(x.shape) @ out
        wide, narrow = (weights[f"{dense}DenseReluDense.{name}.weight"].T for name in ("wi", "wo"))
        x += jax.nn.relu(normed(x, dense) @ wide) @ narrow
    return normed(x, "final_")


@pytest.mark.peers
def test_t5_small_and_the_gradient_of_its_bias_are_those_of_transformers():
    import torch
    import transformers

    theirs = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").encoder.eval().double()
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    licence = (ROOT / "LICENSE").read_text()  # A text that never changes.
    texts = [licence, licence[-600:]]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=400, return_tensors="pt")
    tokens, is_token = batch.input_ids.numpy(), batch.attention_mask.numpy() > 0
    assert is_token[0].all() and not is_token[1].all()
    cotangent = normal(*tokens.shape, 512) * is_token[..., None]

    expected = theirs(**batch).last_hidden_state
    expected.backward(torch.from_numpy(cotangent).double())
    name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    weights = {name: jnp.asarray(x.float().numpy()) for name, x in theirs.state_dict().items()}

    @jax.jit
    def ours(weights):
        got, pull_back = jax.vjp(
            lambda table: t5_encoder(weights | {name: table}, tokens, is_token.sum(1)), weights[name]
        )
        return got, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        got, d_table = map(np.asarray, ours(weights))
    wanted = theirs.get_parameter(name).grad.numpy()
    np.testing.assert_allclose(got[is_token], expected.detach().numpy()[is_token], rtol=0, atol=2e-5)
    np.testing.assert_allclose(d_table, wanted, rtol=0, atol=1e-4 * abs(wanted).max())
