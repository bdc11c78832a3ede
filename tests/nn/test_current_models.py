"""What current language models ask of the layer: RMS norms, scaled rotations, and settings that differ by layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jax_attn
from support import layers
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, normal

X = normal(2, 12, FEATURES)


def expected_of(parameters, x, frequencies, scale, **options):
    p = jax.tree.map(lambda x: np.asarray(x, np.float64), parameters)
    query, key, value = (np.tensordot(x, p[name]["kernel"], 1) + p[name]["bias"] for name in ("query", "key", "value"))

    def placed(heads, norm):
        heads = heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + 1e-6) * norm["scale"]
        heads = layers.rotate(heads, np.arange(x.shape[1]), frequencies)
        heads[..., : 2 * len(frequencies)] *= scale
        return heads

    output = layers.attend(placed(query, p["query_ln"]), placed(key, p["key_ln"]), value, **options)
    return np.tensordot(output, p["out"]["kernel"], 2) + p["out"]["bias"]


@both_flavours
def test_rms_norms_and_a_scale_of_the_features_that_turn(flavour):
    layer = flavour(qk_norm="rms", rope_frequencies=(0.5,), rope_scale=1.7)
    parameters = layer.parameters(X)
    assert layers.described(parameters) == layers.described(flavour(normalize_qk=True).parameters(X))
    assert_close(jax.jit(layer)(parameters, X), expected_of(parameters, X, np.array([0.5]), 1.7))


@both_flavours
def test_normalize_qk_is_the_layer_norm(flavour):
    old, new = flavour(normalize_qk=True), flavour(qk_norm="layer")
    np.testing.assert_array_equal(*(jax.jit(layer)(old.parameters(X), X) for layer in (old, new)))


@pytest.mark.parametrize(("flavour", "name"), [(Linen, "rope_theta"), (Nnx, "rope_frequencies")])
def test_window_and_global_layers_run_under_one_scan(flavour, name):
    layer, thetas, scales, lefts = (
        flavour(qk_norm="rms"),
        np.float32([1e2, 1e4]),
        np.float32([1, 1.3]),
        np.array([3, -1]),
    )
    frequencies = thetas[:, None] ** np.float32([0, -0.5])
    parameters = layers.randomised(jax.tree.map(lambda x: np.stack([x, x]), layer.parameters(X)))

    def one(x, own):
        parameters, rotation, scale, left = own
        return x + layer(parameters, x, local_window_size=(left, 0), rope_scale=scale, **{name: rotation}), None

    stack = jax.jit(lambda *own: jax.lax.scan(one, X, own)[0])
    own = (parameters, thetas if name == "rope_theta" else frequencies, scales, lefts)
    expected = X
    for at, left in enumerate((3, None)):
        of_layer = jax.tree.map(lambda x, at=at: x[at], parameters)
        expected = expected + expected_of(of_layer, expected, frequencies[at], scales[at], local_window_size=(left, 0))
    assert_close(stack(*own), expected)
    assert "cond" not in str(stack.trace(*own).jaxpr)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"qk_norm": "batch"}, {}, "`qk_norm` must be one of"),
        ({"qk_norm": "rms", "normalize_qk": True}, {}, "Leave it out"),
        ({"rope_scale": 2.0}, {}, "need a rotary embedding"),
        ({}, {"rope_theta": np.ones(2, np.float32)}, "`rope_theta` must be a scalar"),
        ({}, {"rope_frequencies": np.ones(3, np.float32)}, "must be 1 to 2"),
        ({}, {"rope_theta": 10.0, "rope_frequencies": np.ones(2, np.float32)}, "takes the place"),
    ],
)
@both_flavours
def test_errors(flavour, settings, options, message):
    with pytest.raises(ValueError, match=message):
        layer = flavour(**settings)
        jax.eval_shape(functools.partial(layer, layer.parameters(X), X), **options)


def test_a_mask_in_the_place_of_inputs_v_warns_as_in_flax():
    for library in (nn, jax_attn.linen):
        with pytest.warns(DeprecationWarning, match="`inputs_v`"):
            jax.eval_shape(library.MultiHeadAttention(HEADS).init, jax.random.key(0), X, X, normal(2, 12, 12))


YARN = {"rope_type": "yarn", "rope_theta": 150.0, "factor": 8.0, "original_max_position_embeddings": 16}
MODELS = {
    "Gemma3Text": {"query_pre_attn_scalar": 11},
    "Qwen3": {"use_sliding_window": True},
    "GptOss": {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "rope_parameters": YARN,
        "max_position_embeddings": 128,
    },
}


@pytest.mark.peers
@pytest.mark.parametrize("name", MODELS)
def test_a_layer_is_that_of_transformers(name):
    """Each attention layer of a small random model gets the input that it had there. One scan runs them all."""
    import torch
    import transformers

    sizes = {"hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
    sizes |= {"vocab_size": 50, "intermediate_size": 8, "num_hidden_layers": 2, "attn_implementation": "eager"}
    config = getattr(transformers, f"{name}Config")(
        layer_types=["sliding_attention", "full_attention"], **sizes | MODELS[name]
    )
    torch.manual_seed(0)
    model, seen = getattr(transformers, f"{name}Model")(config).eval(), []
    for block in model.layers:
        for parameter in block.self_attn.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        block.self_attn.register_forward_hook(
            lambda _, __, given, results: seen.append((given["hidden_states"].numpy(), results[0].numpy())),
            with_kwargs=True,
        )
    with torch.no_grad():
        model(torch.randint(50, (2, 40)))

    def settings_of(block, kind):
        state = {key: x.numpy() for key, x in block.self_attn.state_dict().items()}
        shapes = {"query": (24, 4, 16), "key": (24, 2, 16), "value": (24, 2, 16), "out": (4, 16, 24)}
        parameters = {
            ours: {"kernel": state[f"{ours[0]}_proj.weight"].T.reshape(shape)} for ours, shape in shapes.items()
        }
        rotary, prefix = model.rotary_emb, f"{kind}_" * (name == "Gemma3Text")
        options = {"local_window_size": (np.int32(4 if kind == "sliding_attention" else -1), np.int32(0))}
        if name == "GptOss":
            for ours, own in parameters.items():
                own["bias"] = state[f"{ours[0]}_proj.bias"].reshape(shapes[ours][2 if ours == "out" else 1 :])
            options |= {"sinks": state["sinks"], "rope_frequencies": rotary.inv_freq.numpy()}
            return parameters, options | {"rope_scale": np.float32(rotary.attention_scaling)}
        for ours in ("query", "key"):  # Gemma stores its scales less one.
            parameters[f"{ours}_ln"] = {"scale": state[f"{ours[0]}_norm.weight"] + (name == "Gemma3Text")}
        rope = config.rope_parameters[kind] if prefix else config.rope_parameters
        return parameters, options | {"rope_theta": np.float32(rope["rope_theta"])}

    is_oss = name == "GptOss"
    layer = Linen(qkv_features=64, num_kv_heads=2, use_bias=is_oss, qk_norm=None if is_oss else "rms")
    scale = 11**-0.5 if name == "Gemma3Text" else None
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *map(settings_of, model.layers, config.layer_types))
    inputs, expected = map(np.stack, zip(*seen, strict=True))
    got = jax.lax.map(lambda own: layer(own[0], own[2], scale=scale, **own[1]), (*stacked, inputs))
    assert_close(got, expected)
