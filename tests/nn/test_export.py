"""The modules under `jax.export`, with symbolic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.layers import FEATURES, assert_close, both_flavours, normal

pytestmark = pytest.mark.slow

X = normal(3, 10, FEATURES)
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call("jax_attn_cpu_forward")]


def assert_exports(function, arguments, specs):
    types = jax.export.symbolic_args_specs(arguments, specs)
    exported = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=ALLOWED)(*types)
    assert_close(exported.call(*arguments), jax.jit(function)(*arguments), tolerance=1e-6)


@both_flavours
def test_an_encoder(flavour):
    model = flavour("TransformerEncoder", num_layers=1, mlp_features=8, attention_kwargs={"rope_theta": 100})
    parameters = model.parameters(X)

    def function(x, lengths):
        return model(parameters, x, key_value_seq_lengths=lengths, is_causal=True, causal_alignment="bottom_right")

    assert_exports(function, (X, np.array([10, 3, 7], np.int32)), ("b, t, _", "b"))


@both_flavours
@pytest.mark.parametrize(
    ("dtype", "tokens", "padded"),
    [(jnp.float32, "t", False), (jnp.bfloat16, "t", True), (jnp.bfloat16, "_", False)],
    ids=["float32", "padded", "fixed chunk"],
)
def test_a_cached_call(flavour, dtype, tokens, padded, others_may_promote):
    layer = flavour(rope_theta=100, dtype=dtype)
    parameters = layer.parameters(X)
    _, cache = layer.decode(parameters, layer.empty_cache(X), X[:, :4])

    def step(cache, x, lengths):
        return layer.decode(parameters, cache, x, **{"query_seq_lengths": lengths} if padded else {})

    of_cache = {"cached_key": "b, s, _, _", "cached_value": "b, s, _, _", "cache_index": "b"}
    assert_exports(step, (cache, X[:, 4:7], np.array([3, 1, 2], np.int32)), (of_cache, f"b, {tokens}, _", "b"))
