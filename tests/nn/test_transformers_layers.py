"""The rows of docs/guides/models.md against Transformers' layers, in small random configurations.

Each model's attention layers get the inputs that they had in Transformers. Outputs are compared in training and in
cached decoding, and so are the gradients of the inputs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.layers import FEATURES, HEADS, assert_close, both_flavours, normal, zeros

pytestmark = pytest.mark.peers

LENGTH, CHUNKS = 16, (slice(0, 13), slice(13, 15), slice(15, 16))
SIZES = {"hidden_size": FEATURES, "num_attention_heads": HEADS, "vocab_size": 50, "intermediate_size": 8}
SIZES |= {"num_hidden_layers": 1, "rms_norm_eps": 0.01, "attn_implementation": "eager", "pad_token_id": 0}
COORDINATES = np.random.default_rng(0).integers(0, 20, (2, LENGTH, 3))
X, D_OUTPUT = normal(4, 2, LENGTH, FEATURES), normal(4, 2, LENGTH, FEATURES, seed=1)


def randomise(layer):
    """Returns the layer's new weights, with each matrix transposed as Flax has it."""
    import torch

    torch.manual_seed(getattr(layer, "layer_idx", 0))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return {name.replace(".linear", ""): x.numpy().T for name, x in layer.state_dict().items()}


def results_of(function, count=1):
    """The outputs of a PyTorch function of so many layers' inputs, and the inputs' gradients."""
    import torch

    inputs = torch.tensor(X[:count], requires_grad=True)
    outputs = function(inputs)
    outputs.backward(torch.tensor(D_OUTPUT[:count]))
    return outputs.detach().numpy(), inputs.grad.numpy()


def results_in(model, count=1, **arguments):
    """`results_of` for the first attention layers of a text model, with the masks and RoPE that the model makes."""
    import torch

    def run(inputs):
        outputs = []
        for n, block in enumerate(model.layers[:count]):
            block.self_attn.register_forward_pre_hook(
                lambda _, positional, named, x=inputs[n]: (positional, named | {"hidden_states": x}), with_kwargs=True
            )
            block.self_attn.register_forward_hook(lambda _, __, results: outputs.append(results[0]))
        model.eval()(torch.ones((2, LENGTH), dtype=torch.int64), use_cache=False, **arguments)
        return torch.stack(outputs)

    return results_of(run, count)


def multi_head_parameters(weights, dim, norm_offset=0):
    parameters = {}
    for name in ("query", "key", "value", "out"):
        if (kernel := weights.get(f"{name[0]}_proj.weight")) is not None:
            shape = (-1, dim, FEATURES) if name == "out" else (FEATURES, -1, dim)
            parameters[name] = {"kernel": kernel.reshape(shape)}
        if (bias := weights.get(f"{name[0]}_proj.bias")) is not None:
            parameters[name]["bias"] = bias if name == "out" else bias.reshape(-1, dim)
        if (scale := weights.get(f"{name[0]}_norm.weight")) is not None:
            parameters[f"{name}_ln"] = {"scale": scale + norm_offset}
    return parameters


def check(name, layers, parameters, expected, *, decodes=True, sources=None, **per_token):
    """`sources` says which layer's keys each layer reads. `per_token` are the calls' [batch, length, ...] options."""
    sources = sources or {}

    def run(inputs, caches, tokens):
        outputs, shared = [], {}
        for n, layer in enumerate(layers):
            options = {name: x[:, tokens] for name, x in per_token.items()}
            options |= {"return_kv": n in sources.values(), "shared_kv": shared.get(sources.get(n))}
            if caches is None:
                output = layer(parameters[n], inputs[n, :, tokens], **options)
            else:
                output, caches[n] = layer.decode(parameters[n], caches[n], inputs[n, :, tokens], **options)
            output, shared[n] = output if options["return_kv"] else (output, None)
            outputs.append(output)
        return jnp.stack(outputs)

    @jax.jit
    def train(inputs):
        outputs, pull_back = jax.vjp(lambda inputs: run(inputs, None, slice(None)), inputs)
        return outputs, pull_back(D_OUTPUT[: len(layers)])[0]

    @jax.jit
    def decode(inputs, caches):
        return jnp.concatenate([run(inputs, caches, tokens) for tokens in CHUNKS], axis=2)

    pairs = dict(zip(("output", "gradient"), zip(train(X[: len(layers)]), expected, strict=True), strict=True))
    if decodes:
        caches = [{} if n in sources else zeros(layer.empty_cache(X[0])) for n, layer in enumerate(layers)]
        pairs["decoded"] = decode(X, caches), expected[0]
    print(name, {what: f"{abs(a - b).max() / abs(b).max():.1e}" for what, (a, b) in pairs.items()})
    for got, wanted in pairs.values():
        assert_close(got, wanted)


@both_flavours
def test_qwen2(flavour):
    import transformers

    model = transformers.Qwen2Model(config := transformers.Qwen2Config(num_key_value_heads=2, **SIZES))
    parameters = multi_head_parameters(randomise(model.layers[0].self_attn), 4)
    layer = flavour(num_kv_heads=2, is_causal=True, rope_theta=config.rope_parameters["rope_theta"], use_out_bias=False)
    check("Qwen2", [layer], [parameters], results_in(model))


@both_flavours
def test_qwen2_5_vl_text(flavour):
    import torch
    import transformers

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    sizes = SIZES | {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.Qwen2_5_VLTextConfig(num_key_value_heads=1, rope_parameters=rope, **sizes)
    model = transformers.Qwen2_5_VLTextModel(config)
    parameters = multi_head_parameters(randomise(model.layers[0].self_attn), 8)
    rotary = {"rope_theta": 100.0, "rope_axes": np.repeat([0, 1, 2], rope["mrope_section"])}
    layer = flavour(num_heads=2, num_kv_heads=1, is_causal=True, use_out_bias=False, **rotary)
    expected = results_in(model, position_ids=torch.tensor(np.moveaxis(COORDINATES, -1, 0)))
    check("Qwen2.5-VL text", [layer], [parameters], expected, input_positions=COORDINATES)


@both_flavours
@pytest.mark.parametrize("has_image", [False, True])
def test_qwen3_5(flavour, has_image):
    import torch
    import transformers

    sections = [4, 3, 1]
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": sections}
    sizes = {"num_key_value_heads": 2, "head_dim": 32, "layer_types": ["full_attention"], "attention_bias": has_image}
    model = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(rope_parameters=rope, **sizes, **SIZES))
    parameters = multi_head_parameters(randomise(model.layers[0].self_attn), 32, norm_offset=1)
    both = parameters["query"]  # Each head's query is followed by its gate.
    parameters["query"] = {name: x[..., 0::2, :] for name, x in both.items()}
    parameters["gate"] = {name: x[..., 1::2, :] for name, x in both.items()}
    layer = flavour(
        qkv_features=HEADS * 32,
        num_kv_heads=2,
        use_bias=has_image,
        is_causal=True,
        qk_norm="rms",
        norm_epsilon=0.01,
        output_gate=True,
        rope_theta=100.0,
        rope_dim=16,
        rope_axes=[n % 3 if n < 3 * sections[n % 3] else 0 for n in range(sum(sections))],
    )
    theirs = {"position_ids": torch.tensor(np.moveaxis(COORDINATES, -1, 0))} if has_image else {}
    ours = {"input_positions": COORDINATES} if has_image else {}
    check("Qwen3.5", [layer], [parameters], results_in(model, **theirs), **ours)


@both_flavours
def test_qwen2_5_vl_vision(flavour):
    """Transformers packs the images into one sequence. Here each example has two."""
    import torch
    from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

    config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(
        hidden_size=FEATURES, num_heads=2, attn_implementation="eager"
    )
    theirs = modeling_qwen2_5_vl.Qwen2_5_VLVisionAttention(config)
    weights, patches = randomise(theirs), COORDINATES[..., :2]
    kernels, biases = weights["qkv.weight"].reshape(FEATURES, 3, 2, 8), weights["qkv.bias"].reshape(3, 2, 8)
    parameters = {
        name: {"kernel": kernels[:, n], "bias": biases[n]} for n, name in enumerate(("query", "key", "value"))
    }
    parameters["out"] = {"kernel": weights["proj.weight"].reshape(2, 8, FEATURES), "bias": weights["proj.bias"]}

    rotary = modeling_qwen2_5_vl.Qwen2_5_VLVisionRotaryEmbedding(config)
    waves, starts = rotary(torch.zeros(()), torch.tensor(patches.reshape(-1, 2))), torch.tensor([0, 6, 16, 22, 32])
    expected = results_of(lambda x: theirs(x.reshape(-1, FEATURES), starts, waves).reshape(x.shape))
    layer = flavour(num_heads=2, rope_frequencies=np.tile(rotary.inv_freq.numpy(), 2), rope_axes=[0, 0, 1, 1])
    images = np.broadcast_to(np.arange(LENGTH) >= 6, (2, LENGTH)).astype(np.int32)
    options = {"input_positions": patches, "query_segment_ids": images}
    check("Qwen2.5-VL vision", [layer], [parameters], expected, decodes=False, **options)


@both_flavours
def test_gemma4(flavour):
    """Two layers share their keys with the last two. The global ones have wider heads, whose keys are the values."""
    import transformers

    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "num_global_key_value_heads": 1, "global_head_dim": 16}
    sizes |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0, "sliding_window": 5}
    config = transformers.Gemma4TextConfig(layer_types=kinds, attention_k_eq_v=True, **SIZES | sizes)
    model, layers, parameters = transformers.Gemma4TextModel(config), [], []
    for n, kind in enumerate(kinds):
        is_global = kind == "full_attention"
        dim = 16 if is_global else 8
        parameters.append(multi_head_parameters(randomise(model.layers[n].self_attn), dim))
        keys = {"use_shared_kv": True} if n >= 2 else {"value_norm": True, "key_is_value": is_global}
        layer = flavour(
            qkv_features=HEADS * dim,
            num_kv_heads=1 if is_global else 2,
            use_bias=False,
            is_causal=True,
            scale=1.0,
            local_window_size=None if is_global else (4, 0),
            qk_norm="rms",
            norm_epsilon=0.01,
            rope_frequencies=getattr(model.rotary_emb, f"{kind}_inv_freq").numpy(),
            **keys,
        )
        layers.append(layer)
    check("Gemma 4", layers, parameters, results_in(model, 4), sources={2: 0, 3: 1})


@both_flavours
def test_gemma4_vision(flavour):
    """It pairs features within each half of a head. Swapping the two middle quarters gives the usual pairs."""
    import torch
    from transformers.models.gemma4 import configuration_gemma4, modeling_gemma4

    sizes = {"num_key_value_heads": 2, "head_dim": 8, "use_clipped_linears": False}
    config = configuration_gemma4.Gemma4VisionConfig(**sizes, **SIZES)
    theirs, rotary = (
        modeling_gemma4.Gemma4VisionAttention(config, 0),
        modeling_gemma4.Gemma4VisionRotaryEmbedding(config),
    )
    parameters, patches = multi_head_parameters(randomise(theirs), 8), torch.tensor(COORDINATES[..., :2])
    order = np.arange(8).reshape(4, -1)[[0, 2, 1, 3]].ravel()
    for name in ("query", "key", "query_ln", "key_ln"):
        parameters[name] = {own: x[..., order] for own, x in parameters[name].items()}
    expected = results_of(lambda x: theirs(x[0], rotary(x, patches), position_ids=patches)[0][None])
    rope = {"rope_frequencies": np.tile(rotary.inv_freq.numpy(), 2), "rope_axes": [0, 0, 1, 1]}
    norms = {"qk_norm": "rms", "value_norm": True, "norm_epsilon": 0.01}
    layer = flavour(qkv_features=HEADS * 8, num_kv_heads=2, use_bias=False, scale=1.0, **norms, **rope)
    check("Gemma 4 vision", [layer], [parameters], expected, decodes=False, input_positions=patches.numpy())


@both_flavours
@pytest.mark.parametrize(
    ("q_lora_rank", "interleaved", "has_bias"), [(6, True, False), (6, False, True), (None, True, True)]
)
def test_deepseek_v3(flavour, q_lora_rank, interleaved, has_bias):
    """The first chunk is long enough to be expanded, and the others are absorbed."""
    import transformers

    yarn = {"rope_type": "yarn", "rope_theta": 150.0, "factor": 8.0, "original_max_position_embeddings": 16}
    sizes = {"kv_lora_rank": 12, "qk_nope_head_dim": 3, "qk_rope_head_dim": 8, "q_lora_rank": q_lora_rank}
    config = transformers.DeepseekV3Config(
        num_key_value_heads=HEADS,
        v_head_dim=5,
        attention_bias=has_bias,
        rope_interleave=interleaved,
        rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 0.7},
        max_position_embeddings=128,
        **sizes,
        **SIZES,
    )
    model = transformers.DeepseekV3Model(config)
    weights = randomise(theirs := model.layers[0].self_attn)
    up = weights["kv_b_proj.weight"].reshape(12, HEADS, -1)
    parameters = {"key_up": {"kernel": up[..., :3]}, "value_up": {"kernel": up[..., 3:]}}
    names = {"query": "q_proj", "query_down": "q_a_proj", "query_ln": "q_a_layernorm", "query_up": "q_b_proj"}
    names |= {"kv_down": "kv_a_proj_with_mqa", "kv_ln": "kv_a_layernorm", "out": "o_proj"}
    shapes = {"query": (-1, HEADS, 11), "query_up": (-1, HEADS, 11), "out": (HEADS, 5, -1)}
    for ours, name in names.items():
        if (x := weights.get(f"{name}.weight")) is not None:
            parameters[ours] = {"scale" if x.ndim == 1 else "kernel": x.reshape(shapes.get(ours, x.shape))}
            parameters[ours] |= {"bias": weights[f"{name}.bias"]} if f"{name}.bias" in weights else {}
    layer = flavour(
        "LatentAttention",
        value_head_dim=5,
        use_bias=has_bias,
        is_causal=True,
        scale=theirs.scaling,
        rope_frequencies=model.rotary_emb.inv_freq.numpy(),
        rope_scale=model.rotary_emb.attention_scaling,
        rope_interleaved=interleaved,
        **sizes,
    )
    check("DeepSeek V3", [layer], [parameters], results_in(model))
