"""`LatentAttention` against the expanded form in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from jax_attn import CacheSpec
from jax_attn._nn import latent_decoding
from support import plain_layers
from support.compilations import nothing_is_compiled
from support.generation import generate
from support.kv_caches import LAYOUTS
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, normal
from support.plain_layers import LATENT

X = normal(2, 20, FEATURES)
SHORT = X[:, :5]
TABLE = np.array([[3, 0, 7, 5], [1, 2, 6, 4]])
# The chunks of 7 tokens are expanded. The last one reads three blocks, which reach past the cache's end.
SCHEDULE = [(7, 3), (1, 1), (7, 0), (1, 1), (4, 7)]
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture(autouse=True)
def short_chunks_are_expanded(monkeypatch):
    """With these sizes, from 7 tokens on."""
    monkeypatch.setattr(latent_decoding, "_PROJECTION_COST", 1)


def make(flavour, **settings):
    layer = flavour("LatentAttention", **LATENT | settings)
    return layer, layer.parameters(X)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, *arguments):
    output, pull_back = jax.vjp(function, *arguments)
    return output, pull_back(jnp.cos(output))


@pytest.mark.parametrize(("flavour", "layout", "q_lora_rank"), [(Linen, "time-major", 6), (Nnx, "heads-first", None)])
def test_training_with_every_option(flavour, layout, q_lora_rank):
    def turn(x):
        return x.swapaxes(0, 1) if layout == "time-major" else x

    yarn = {"rope_frequencies": (0.7, 0.05), "rope_scale": 1.3, "rope_interleaved": True, "scale": 0.6}
    settings = {"use_bias": True, "output_gate": True, "norm_epsilon": 0.2, "is_causal": True, "rope_axes": (1, 0)}
    layer, parameters = make(flavour, q_lora_rank=q_lora_rank, **yarn, **settings, **LAYOUTS[layout])
    coordinates = 4 * normal(2, 5, 2)
    theirs = {"epsilon": 0.2, "interleaved": True, "rope_scale": 1.3, "scale": 0.6}
    reference = functools.partial(plain_layers.latent, angles=coordinates[..., ::-1] * [0.7, 0.05], **theirs)
    got = with_gradients(lambda p, x: turn(layer(p, turn(x), input_positions=turn(coordinates))), parameters, SHORT)
    for pair in zip(got, with_gradients(reference, parameters, SHORT), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("flavour", "layout", "spec"),
    [
        (Nnx, "batch-major", CacheSpec()),
        (Linen, "time-major", CacheSpec("paged", np.int8, page_size=5)),
        sweep(Linen, "time-major", CacheSpec()),
        sweep(Nnx, "heads-first", CacheSpec("dense", jnp.float8_e4m3fn)),
        sweep(Nnx, "heads-first", CacheSpec("paged", page_size=5)),
    ],
    ids=str,
)
def test_padded_chunks_through_the_cache(flavour, layout, spec):
    """A quantised cache is compared with attention over the numbers that it holds, so no tolerance is needed for it."""
    layer, parameters = make(flavour, q_lora_rank=6, cache_spec=spec, **LAYOUTS[layout])
    where, is_time_major = {"page_table": TABLE} if spec.kind == "paged" else {}, layout == "time-major"
    got, cache = generate(layer, parameters, X, SCHEDULE, time_major=is_time_major, capacity=20, **where)
    is_fed = np.arange(20) < np.sum(SCHEDULE, axis=0)[:, None]
    stored = exact = np.asarray(jax.jit(plain_layers.latent_key)(parameters, X))
    if spec.dtype is not None:
        stored = (
            np.float32(cache.get("key_pages", cache.get("cached_key"))) * np.asarray(cache["key_scales"])[..., None]
        )
        stored = (stored[TABLE] if where else stored).reshape(exact.shape)
        assert_close(stored[is_fed], exact[is_fed], 1 / 254 if spec.dtype == np.int8 else 1 / 16)
    assert_close(got[is_fed], np.asarray(jax.jit(plain_layers.latent)(parameters, X, stored=stored))[is_fed])


EXPANDABLE = {"scale": 0.3, "logits_soft_cap": 2.0, "alibi_slopes": np.float32([1, 0.5, 0.25, 0]), "is_causal": False}


@pytest.mark.parametrize("layout", ["heads-first", sweep("batch-major")])
def test_an_expanded_prefill_applies_its_options_as_the_absorbed_form_does(layout, monkeypatch):
    """In one layer of a stacked cache, with NaN in the slots that are not in use."""
    layer, parameters = make(Nnx, **LAYOUTS[layout])
    cache = jax.tree.map(lambda x: normal(2, *x.shape), layer.empty_cache(X)) | {
        "cache_index": np.int32([[0, 0], [9, 2]])
    }
    cache["cached_key"].reshape(2, 2, 20, -1)[1, 1, 2:] = np.nan

    def run():
        decode = functools.partial(
            layer.decode, cache_layer=1, query_seq_lengths=[8, 6], return_residual=True, **EXPANDABLE
        )
        traced = jax.jit(decode).trace(parameters, cache, X[:, :8])
        return "while" in str(traced.jaxpr), traced.lower().compile()(parameters, cache, X[:, :8])[0]

    has_loop, expanded = run()
    monkeypatch.setattr(latent_decoding, "_BLOCKWISE_OPTIONS", set())
    still_has_loop, absorbed = run()
    assert has_loop and not still_has_loop
    assert_close(expanded[0], absorbed[0])
    np.testing.assert_allclose(expanded[1], absorbed[1], atol=1e-5)  # The padded queries have -inf.


def test_a_long_chunk_with_other_options_is_absorbed():
    layer, parameters = make(Linen, local_window_size=(4, 0))
    bias, reference = normal(HEADS, 9, 20), functools.partial(plain_layers.latent, left=4)
    got, _ = jax.jit(layer.decode)(parameters, layer.empty_cache(X), X[:, :9], bias=bias)
    assert_close(got, jax.jit(reference)(parameters, X[:, :9], bias=bias[..., :9]))


@pytest.mark.parametrize(
    ("tokens", "batch_invariant", "expands"), [(6, False, False), (7, False, True), (7, True, False)]
)
def test_only_a_long_chunk_is_expanded_and_never_a_batch_invariant_one(tokens, batch_invariant, expands):
    layer, parameters = make(Nnx, batch_invariant=batch_invariant)
    program = str(jax.jit(layer.decode).trace(parameters, layer.empty_cache(X), X[:, :tokens]).jaxpr)
    assert ("while" in program) == expands
    assert f"[2,20,{HEADS}," not in program and "[2,20,1,12]" not in program  # The whole cache is never copied.


@pytest.mark.slow
def test_eager_calls_match_and_compile_only_once():
    layer, parameters = make(Nnx, batch_invariant=True)
    cache, expected = layer.empty_cache(X), jax.jit(plain_layers.latent)(parameters, X)
    decode = functools.partial(layer.decode, parameters, batch_invariant=False)
    _, cache = decode(cache, X[:, :7])
    decode(cache, X[:, 7:14])
    with nothing_is_compiled():
        output, _ = decode(cache, X[:, 7:14])
    assert_close(output, expected[:, 7:14])


def test_no_rotary_features():
    layer, parameters = make(Linen, qk_rope_head_dim=0)
    got, _ = jax.jit(layer.decode)(parameters, layer.empty_cache(SHORT), SHORT)
    assert_close(got, jax.jit(plain_layers.latent)(parameters, SHORT))


def test_batch_invariant_training_has_the_absorbed_values_and_the_expanded_gradients():
    """This `attention_fn` tells the forms apart: it gives zeros in the absorbed one."""

    def marked(query, key, value, **options):
        is_absorbed = key.shape[-2] == 1
        return jnp.zeros((*query.shape[:-1], value.shape[-1])) + (0 if is_absorbed else value)

    def run(**options):
        layer, parameters = make(Linen, attention_fn=marked)
        return with_gradients(lambda x: layer(parameters, x, **options), SHORT)

    output, (gradient,) = run(batch_invariant=True)
    assert not np.any(output) and np.any(gradient) and np.any(run()[0])


@pytest.mark.slow
def test_batch_invariant_training_has_the_right_derivatives_under_scan_and_vmap():
    layer, parameters = make(Nnx, batch_invariant=True, is_causal=True)
    bias = normal(HEADS, 5, 5)

    def second_derivative(function):
        def loss(parameters, bias):
            def step(x, _):
                return jax.vmap(lambda x: function(parameters, x[None], bias=bias)[0])(x), None

            return jnp.sin(jax.lax.scan(step, SHORT, length=1)[0]).sum()

        return jax.jit(lambda *at: jax.jvp(jax.value_and_grad(loss, (0, 1)), at, at))(parameters, bias)

    for pair in zip(second_derivative(layer), second_derivative(plain_layers.latent), strict=True):
        assert_close(*pair)
    program = jax.jit(layer).lower(parameters, SHORT).compile().as_text()
    assert program.count("custom-call(") == 1  # Without a derivative, the expanded form is not computed.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax_attn falls back to `xla` for `sow_weights`")
def test_both_forms_sow_the_same_weights_once():
    layer, parameters = make(Linen)

    def run(batch_invariant):
        return layer(parameters, SHORT, sow_weights=True, mutable=["intermediates"], batch_invariant=batch_invariant)

    assert_close(*(jax.jit(run, static_argnums=0)(flag) for flag in (True, False)))


def test_initialisers_and_metadata_reach_their_kernels():
    def constant(value, *names):
        return nn.with_partitioning(nn.initializers.constant(value), names)

    inits = {"kernel_init": constant(1, None, "a", None), "down_kernel_init": constant(2, "b", None)}
    module = jax_attn.linen.LatentAttention(HEADS, **LATENT, **inits, out_kernel_init=constant(3, "a", None, None))
    found = jax.jit(module.init)(jax.random.key(0), SHORT)["params"]
    expected = dict.fromkeys(("query", "key_up", "value_up"), (1, (None, "a", None)))
    expected |= {"kv_down": (2, ("b", None)), "out": (3, ("a", None, None))}
    assert {
        name: (int(found[name]["kernel"].value.max()), found[name]["kernel"].names) for name in expected
    } == expected

    metadata = {f"{name}_metadata": {"tag": name} for name in ("kernel", "down_kernel", "out_kernel", "kv_ln_scale")}
    module = Nnx("LatentAttention", **LATENT, **metadata, use_bias=True).module
    tags = {path: x.get_metadata().get("tag") for path, x in nnx.to_flat_state(nnx.state(module))}
    assert {path[0]: tag for path, tag in tags.items() if tag} == {
        **dict.fromkeys(("query", "key_up", "value_up"), "kernel"),
        **{"kv_down": "down_kernel", "out": "out_kernel", "kv_ln": "kv_ln_scale"},
    }


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_latent_cache_has_no_derivative(tokens):
    layer, parameters = make(Linen)
    loss = jax.grad(lambda own: layer.decode(parameters | own, layer.empty_cache(X), X[:, :tokens])[0].sum())
    for name in ("query", "kv_down"):
        with pytest.raises(NotImplementedError, match="for inference"):
            jax.eval_shape(loss, {name: parameters[name]})


@both_flavours
@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"kv_lora_rank": 0}, {}, "`kv_lora_rank` must be at least 1"),
        ({"q_lora_rank": 0}, {}, "`q_lora_rank` must be at least 1"),
        ({"qk_rope_head_dim": 3}, {}, "`qk_rope_head_dim` must be even"),
        ({"qk_rope_head_dim": 0, "rope_theta": 100}, {}, "nothing is rotated"),
        ({"rope_frequencies": (1, 1, 1)}, {}, "`rope_frequencies` must be 1 to 2"),
        ({"num_kv_heads": 2}, {}, "num_kv_heads"),
        ({"use_bias": "no"}, {}, "`use_bias` must be True or False"),
        ({"cache_spec": CacheSpec("rolling", slots=4)}, {}, "needs a dense or paged `cache_spec`"),
        ({"cache_spec": CacheSpec(latent_dim=3)}, {}, "without a `latent_dim`"),
        ({}, {"return_kv": True}, "cannot share its keys"),
        (
            {},
            {"sow_weights": True},
            "A latent cache is read by jax_attn's own kernels, which cannot apply `sow_weights`",
        ),
        ({"attention_fn": lambda query, key, value: value}, {}, "so `attention_fn` cannot be"),
    ],
)
def test_errors(flavour, settings, options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        layer, parameters = make(flavour, **settings)
        cache = layer.empty_cache(X)
        jax.eval_shape(lambda: layer.decode(parameters, cache, X, **options))
