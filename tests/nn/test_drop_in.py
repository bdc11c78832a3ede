"""Our `MultiHeadAttention`, and Flax's own with `flax_attention_fn`, against Flax's own."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal

FLAX = {Linen: nn, Nnx: nnx}
X = normal(2, 6, FEATURES)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), np.float32))
MEMORY = (normal(2, 9, FEATURES, seed=1), normal(2, 9, FEATURES, seed=2))
PADDING = np.float32(np.arange(9) < np.array([9, 4])[:, None, None, None])

# Settings, inputs and mask.
CASES = {
    "cross": ({"qkv_features": 24, "out_features": 5, "normalize_qk": True}, (X, *MEMORY), -2.5 * PADDING),
    "self": ({}, (X,), None),
    "no-bias": ({"use_bias": False, "precision": "highest"}, (X, MEMORY[0]), PADDING.astype(np.int32)),
    "unbatched": ({}, (X[0],), CAUSAL[0]),
    "two-batch-axes": ({}, (normal(2, 3, 6, FEATURES),), np.broadcast_to(CAUSAL, (2, 3, 1, 6, 6))),
    "one-query": ({}, (X[:, :1], *MEMORY), PADDING),
}


def both_passes(layer, parameters, inputs, **options):
    def run(parameters, inputs):
        output, pull_back = jax.vjp(
            lambda parameters, inputs: layer(parameters, *inputs, **options), parameters, inputs
        )
        return output, pull_back(normal(*output.shape, seed=3).astype(output.dtype))

    return jax.jit(run)(parameters, inputs)


def check_against_flax(flavour, settings, inputs, **options):
    theirs = flavour(library=FLAX[flavour], **settings)
    parameters = theirs.parameters(*inputs)
    expected = both_passes(theirs, parameters, inputs, **options)
    for layer in (
        flavour(**settings),
        flavour(library=FLAX[flavour], attention_fn=jax_attn.flax_attention_fn, **settings),
    ):
        output, gradients = both_passes(layer, parameters, inputs, **options)
        assert_close(output, expected[0])
        assert_close(gradients, expected[1])


@both_flavours
@pytest.mark.parametrize("case", ["cross", *(pytest.param(name, marks=pytest.mark.slow) for name in list(CASES)[1:])])
def test_a_flax_checkpoint_gives_the_same_outputs_and_gradients(flavour, case):
    settings, inputs, mask = CASES[case]
    check_against_flax(flavour, settings, inputs, mask=mask)


def test_grouped_heads_and_the_causal_flag_are_those_of_nnx():
    check_against_flax(Nnx, {"num_kv_heads": 2, "in_kv_features": 7}, (X, normal(2, 6, 7)), is_causal=True)


@both_flavours
@pytest.mark.parametrize(
    ("dtype", "param_dtype", "input_dtype"),
    [
        (None, "float32", "bfloat16"),
        (None, "bfloat16", "bfloat16"),
        (None, "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float16", "float32", "int32"),
    ],
)
def test_dtypes_are_flaxs(flavour, dtype, param_dtype, input_dtype, others_may_promote):
    def dtypes(library):
        layer, x = (
            flavour(library=library, dtype=dtype, param_dtype=param_dtype),
            jax.ShapeDtypeStruct(X.shape, input_dtype),
        )
        parameters = layer.parameters(x)
        return jax.tree.map(lambda x: x.dtype, (parameters, jax.eval_shape(layer, parameters, x)))

    assert dtypes(flavour.ours) == dtypes(FLAX[flavour])


@pytest.mark.sweep
@both_flavours
def test_bfloat16_is_as_accurate_as_flaxs(flavour, others_may_promote):
    exact = flavour(library=FLAX[flavour])
    parameters = exact.parameters(X)

    def errors(library):
        got = both_passes(flavour(library=library, dtype=jnp.bfloat16), parameters, (X,), mask=CAUSAL)
        pairs = zip(jax.tree.leaves(got), jax.tree.leaves(truth), strict=True)
        return np.linalg.norm([np.linalg.norm(np.float32(a) - b) for a, b in pairs])

    truth = both_passes(exact, parameters, (X,), mask=CAUSAL)
    assert 0 < errors(flavour.ours) < 1.5 * errors(FLAX[flavour])


def cheap_random(offset):
    """An initialiser that depends on its key, and compiles faster than a real one."""
    return lambda key, shape, dtype: jnp.full(shape, offset + jax.random.key_data(key)[0] % 1000, dtype)


INITIALISERS = {
    name: cheap_random(1000 * n)
    for n, name in enumerate(["kernel_init", "bias_init", "out_kernel_init", "out_bias_init"])
}


@pytest.mark.parametrize("name", ["MultiHeadAttention", "MultiHeadDotProductAttention"])
def test_linen_initialises_the_same_tree_under_the_same_automatic_name(name):
    def initial(library):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return getattr(library, name)(HEADS, normalize_qk=True, **INITIALISERS)(x)

        return jax.jit(Model().init)(np.uint32([0, 1]), X)

    jax.tree.map(np.testing.assert_array_equal, initial(jax_attn.linen), initial(nn))


def test_nnx_initialises_the_same_state_with_the_same_metadata():
    def initial(library):
        metadata = {"kernel_metadata": {"note": "in"}, "out_kernel_metadata": {"note": "out"}}
        settings = {"normalize_qk": True, "dropout_rate": 0.1, **metadata, **INITIALISERS}
        return nnx.state(library.MultiHeadAttention(HEADS, FEATURES, 24, 5, 2, 7, rngs=nnx.Rngs(0), **settings))

    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), initial(jax_attn.nnx), initial(nnx)))


def test_every_argument_of_flaxs_is_taken_in_its_place():
    def names(function):
        return list(inspect.signature(function).parameters)

    def fields(cls):
        return [
            (x.name, x.default) for x in dataclasses.fields(cls) if x.name not in ("parent", "name", "attention_fn")
        ]

    for ours, theirs in ((jax_attn.linen, nn), (jax_attn.nnx, nnx)):
        expected = names(theirs.MultiHeadAttention.__call__)
        assert names(ours.MultiHeadAttention.__call__)[: len(expected)] == expected
    expected = fields(nn.MultiHeadAttention)
    assert fields(jax_attn.linen.MultiHeadAttention)[: len(expected)] == expected
    # NNX's other arguments are keywords, which are handed on.
    assert names(jax_attn.nnx.MultiHeadAttention.__init__)[:7] == names(nnx.MultiHeadAttention.__init__)[:7]


def recorded_keywords(flavour, library, settings, options):
    seen = {}

    def record(query, key, value, dropout_rng=None, dropout_rate=0.0, broadcast_dropout=None, deterministic=None):
        seen.update(key=dropout_rng, rate=dropout_rate, broadcast=broadcast_dropout, deterministic=deterministic)
        return query

    def record_any(query, key, value, **keywords):
        seen.update(keywords)
        return query

    def run(parameters):
        layer(parameters, X, key=jax.random.key(5), **options)
        return {name: seen.pop(name) for name in list(seen) if isinstance(seen[name], jax.Array)}

    layer = flavour(library=library, attention_fn=record if flavour is Linen else record_any, **settings)
    return jax.jit(run)(layer.parameters(X)), seen


@both_flavours
def test_dropout_draws_the_key_that_flax_draws(flavour):
    arguments = ({"dropout_rate": 0.25, "dtype": X.dtype}, {"deterministic": False})
    assert recorded_keywords(flavour, flavour.ours, *arguments) == recorded_keywords(flavour, FLAX[flavour], *arguments)


@both_flavours
@pytest.mark.parametrize("fused_by", ["module", "attention_fn"])
def test_dropout_shares_its_pattern_by_default_as_in_flax(flavour, fused_by):
    twins = np.stack([X[0], X[0]])
    how = {} if fused_by == "module" else {"library": FLAX[flavour], "attention_fn": jax_attn.flax_attention_fn}
    shared, separate = (flavour(dropout_rate=0.5, **how, **extra) for extra in ({}, {"broadcast_dropout": False}))
    parameters = shared.parameters(twins)

    @jax.jit
    def run(key):
        outputs = [layer(parameters, twins, key=key, deterministic=False) for layer in (shared, separate)]
        return *outputs, shared(parameters, twins, deterministic=True)

    same, different, undropped = map(np.asarray, run(jax.random.key(0)))
    assert_close(same[0], same[1])
    assert np.abs(different[0] - different[1]).max() > 0.1
    assert np.abs(same - undropped).max() > 0.1
    assert np.abs(same - np.asarray(run(jax.random.key(1))[0])).max() > 0.1


def test_an_nnx_layer_advances_its_own_stream_and_follows_eval():
    layer = jax_attn.nnx.DotProductAttention(dropout_rate=0.5, deterministic=False, rngs=nnx.Rngs(0))
    heads = normal(1, 6, 2, 4)
    call = nnx.jit(lambda layer: layer(heads, heads, heads))
    assert not np.allclose(call(layer), call(layer))
    layer.eval()
    assert_close(call(layer), jax.jit(nn.dot_product_attention)(heads, heads, heads))


@both_flavours
def test_sown_weights_are_flaxs_and_come_with_a_warning(flavour):
    theirs = flavour(library=FLAX[flavour])
    parameters = theirs.parameters(X)
    with pytest.warns(UserWarning, match="falls back to `xla` for `sow_weights`"):
        got = compiled(flavour().sown)(parameters, X, mask=CAUSAL)
    assert_close(got, compiled(theirs.sown)(parameters, X, mask=CAUSAL))
    jax.eval_shape(functools.partial(flavour().sown, implementation="xla"), parameters, X)  # No warning.


@both_flavours
def test_the_layers_run_the_fused_kernels(flavour):
    for layer in (flavour(), flavour(library=FLAX[flavour], attention_fn=jax_attn.flax_attention_fn)):
        loss = jax.value_and_grad(lambda parameters, layer=layer: layer(parameters, X, mask=CAUSAL).sum())
        text = jax.jit(loss).trace(layer.parameters(X)).lower(lowering_platforms=("cpu",)).as_text()
        assert "jax_attn_cpu_forward" in text and "jax_attn_cpu_backward" in text


def test_linen_still_takes_inputs_kv():
    layer = Linen()
    parameters = layer.parameters(X)
    with pytest.warns(DeprecationWarning, match="inputs_kv"):
        got = compiled(layer)(parameters, X, inputs_kv=MEMORY[0])
    assert_close(got, compiled(layer)(parameters, X, MEMORY[0]))
