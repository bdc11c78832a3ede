"""The manual's DeepSeek V3.2 layer, with its indexer, against Transformers' in a small random configuration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import CacheSpec, KVCache
from support.kv_caches import normal
from support.manual import run_samples

pytestmark = pytest.mark.peers

BATCH, LENGTH, FEATURES, CHUNKS = 2, 48, 32, (slice(0, 30), slice(30, 47), slice(47, 48))
SIZES = {"hidden_size": FEATURES, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 20}
SIZES |= {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
# With few heads, many keys would tie at a score of 0, and PyTorch breaks ties in no fixed order.
SIZES |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 8}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 50, "intermediate_size": 8, "attn_implementation": "eager"}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 16}
X, D_OUTPUT = normal(BATCH, LENGTH, FEATURES), normal(BATCH, LENGTH, FEATURES, seed=1)


def assert_close(name, got, expected):
    print(name, f"{abs(got - expected).max() / abs(expected).max():.1e}")
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max(), err_msg=name)


def test_outputs_gradients_and_decoding_steps():
    import torch
    import transformers

    config = transformers.DeepseekV32Config(rope_parameters=YARN, max_position_embeddings=64, **SIZES)
    model, x, outputs = transformers.DeepseekV32Model(config).eval(), torch.tensor(X, requires_grad=True), []
    theirs = model.layers[0].self_attn
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    theirs.register_forward_pre_hook(lambda _, args, named: (args, named | {"hidden_states": x}), with_kwargs=True)
    theirs.register_forward_hook(lambda _, __, results: outputs.append(results[0]))
    model(torch.full((BATCH, LENGTH), 2), use_cache=False)
    outputs[0].backward(torch.tensor(D_OUTPUT))
    expected = outputs[0].detach().numpy()

    weights = {name: weight.numpy() for name, weight in theirs.state_dict().items()}
    ours = run_samples("guides/sparse-attention.md")["deepseek_v32_attention"]
    ours = functools.partial(ours, frequencies=model.rotary_emb.inv_freq.numpy(), scale=theirs.scaling)

    @jax.jit
    def train(weights, x):
        output, pull_back = jax.vjp(lambda weights, x: ours(weights, config, x)[0], weights, x)
        return output, *pull_back(D_OUTPUT)

    @jax.jit
    def decode(weights, x):
        widths = [(config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank), (config.index_head_dim,) * 2]
        caches = [KVCache.create((BATCH, 64, 1, dim), spec=CacheSpec(latent_dim=latent)) for dim, latent in widths]
        outputs = []
        for tokens in CHUNKS:
            output, caches = ours(weights, config, x[:, tokens], caches=caches)
            outputs.append(output)
        return jnp.concatenate(outputs, axis=1)

    output, d_weights, d_x = train(weights, X)
    assert_close("output", output, expected)
    assert_close("decoded", decode(weights, X), expected)
    assert_close("input's gradient", d_x, x.grad.numpy())
    for name, parameter in theirs.named_parameters():
        if name.startswith("indexer."):
            assert parameter.grad is None and not d_weights[name].any()
        else:
            assert_close(name, d_weights[name], parameter.grad.numpy())
