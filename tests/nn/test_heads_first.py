"""`heads_first=True` in the modules gives the batch-major results, and transposes nothing around attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from jax.sharding import AxisType

import jax_attn
from jax_attn import CacheSpec
from support import layers, reference
from support.generation import PLACED, SETTINGS, UNEVEN, X, full_pass, generate
from support.layers import Linen, Nnx, assert_close, both_flavours, compiled, normal

slow = pytest.mark.slow
HEADS = normal(2, 6, 4, 8), normal(2, 6, 2, 8, seed=1), normal(2, 6, 2, 8, seed=2)
TURNED = [x.swapaxes(1, 2) for x in HEADS]
TABLE = {"page_table": np.random.default_rng(0).permutation(12).reshape(3, 4)}


@both_flavours
def test_dot_product_attention_takes_and_returns_heads_first(flavour):
    options = {"is_causal": True, "query_segment_ids": np.array([[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1]])}
    layer = flavour("DotProductAttention", heads_first=True, rope_frequencies=[1, 0.1])
    got = compiled(layer)({}, *TURNED, return_residual=True, return_max_logit=True, **options)
    query, key = (layers.rotate(x, np.arange(6), [1, 0.1]) for x in HEADS[:2])
    truth = reference.attention(query, key, HEADS[2], np.zeros(query.shape), return_max_logit=True, **options).values
    assert_close(got, (truth["output"].swapaxes(1, 2), truth["log_sum_exp"].swapaxes(1, 2), truth["max_logit"]))


@pytest.mark.parametrize(
    ("flavour", "spec", "tolerance"),
    [
        (Nnx, CacheSpec(), 1e-5),
        pytest.param(Linen, CacheSpec("rolling", np.int8, slots=7), 1e-2, marks=slow),
        pytest.param(Linen, CacheSpec("paged", jnp.bfloat16, page_size=3), 2e-2, marks=slow),
    ],
)
def test_generation(flavour, spec, tolerance):
    layer = flavour(heads_first=True, cache_spec=spec, **SETTINGS)
    parameters = layer.parameters(X)
    outputs, _ = generate(layer, parameters, X, UNEVEN, **PLACED, **TABLE if spec.kind == "paged" else {})
    assert_close(outputs, full_pass(parameters, UNEVEN, **PLACED), tolerance)


@slow
def test_a_cross_cache_keeps_the_padding_of_a_mask():
    layer, encoded = Nnx(heads_first=True, cache_spec=CacheSpec("cross")), normal(3, 7, 16, seed=1)
    parameters, mask = layer.parameters(), (np.arange(7) < np.array([[7], [2], [5]]))[:, None, None]
    _, cache = jax.jit(layer.decode)(parameters, layer.empty_cache(encoded), X, encoded, mask=mask)
    assert_close(jax.jit(layer.decode)(parameters, cache, X)[0], jax.jit(Nnx())(parameters, X, encoded, mask=mask))


@both_flavours
def test_an_encoder_and_a_function_of_ones_own(flavour):
    def by_heads(query, key, value, heads_first):
        assert query.shape == (3, 4, 10, 4)
        return jax.nn.softmax(query @ key.mT / 2) @ value

    settings = {"mlp_features": 8, "num_layers": 1}
    plain = flavour("TransformerEncoder", **settings)
    turned = flavour("TransformerEncoder", attention_kwargs={"heads_first": True, "attention_fn": by_heads}, **settings)
    parameters = plain.parameters(X)
    assert_close(jax.jit(turned)(parameters, X), jax.jit(plain)(parameters, X))


@slow
def test_flax_attention_fn_places_a_single_query_and_sows_the_weights():
    options = {"mask": np.arange(6) < 4, "local_window_size": (1, 0)}
    expected = jax_attn.flax_attention_fn(HEADS[0][:, :1], *HEADS[1:], **options)
    got = jax_attn.flax_attention_fn(TURNED[0][:, :, :1], *TURNED[1:], heads_first=True, **options)
    assert_close(got.swapaxes(1, 2), expected)
    parameters = Linen().parameters(X)
    assert_close(*(Linen(heads_first=flag).sown(parameters, X, implementation="xla") for flag in (True, False)))


@slow
@pytest.mark.parametrize(
    ("method", "axis_type"), [("zigzag", AxisType.Explicit), ("ulysses", AxisType.Auto), (None, AxisType.Explicit)]
)
def test_on_a_mesh(method, axis_type):
    """The sequence is split, or else the heads."""
    split = {"context_parallel": method, "context_axis": "x"} if method else {}
    layer, x = Linen(heads_first=True, **SETTINGS, **split), X[:, :8]
    parameters = layer.parameters(x)
    expected = layers.multi_head(parameters, x, [1, 0.1], is_causal=True)

    def place(path, leaf):
        heads_axis = 1 if path[-1].key == "kernel" and path[0].key != "out" else 0
        is_split = not method and leaf.ndim > 1
        return jax.device_put(leaf, jax.P(*[None] * heads_axis, "x") if is_split else jax.P())

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,))):
        assert_close(compiled(layer)(jax.tree.map_with_path(place, parameters), x, is_causal=True), expected)


def transposed_floats(function, *arguments):
    def within(jaxpr):
        own = [each.invars[0].aval for each in jaxpr.eqns if each.primitive.name == "transpose"]
        return own + [aval for inner in subjaxprs(jaxpr) for aval in within(inner)]

    found = within(jax.make_jaxpr(function)(*arguments).jaxpr)
    return [aval.shape for aval in found if jnp.issubdtype(aval.dtype, jnp.floating)]


@both_flavours
@pytest.mark.parametrize("spec", [CacheSpec(), CacheSpec("rolling", np.int8, 8), CacheSpec("paged")], ids=str)
def test_nothing_is_transposed_but_the_results_of_projections(flavour, spec):
    settings = {"heads_first": True, "rope_theta": 100, "cache_spec": spec}
    options = {"local_window_size": (2, 0), "page_table": [[0], [1]] if spec.kind == "paged" else None}
    layer = flavour("DotProductAttention", **settings)
    decode = functools.partial(layer.decode, {}, layer.empty_cache(*TURNED), return_residual=True, **options)
    assert transposed_floats(decode, *TURNED) == []
    assert transposed_floats(jax.grad(lambda *x: layer({}, *x).sum(), (0, 1, 2)), *TURNED) == []

    layer, x = flavour(**settings), X[:2, :6]
    decode = functools.partial(layer.decode, layer.parameters(x), layer.empty_cache(x), **options)
    assert transposed_floats(decode, x) == [(2, 6, 4, 4)] * 3


@both_flavours
@pytest.mark.parametrize("kind", ["MultiHeadAttention", "DotProductAttention"])
def test_two_layouts_at_once_are_refused(flavour, kind):
    with pytest.raises(ValueError, match="`heads_first`"):
        flavour(kind, time_major=True, heads_first=True).parameters(*(HEADS if kind[0] == "D" else [X]))
