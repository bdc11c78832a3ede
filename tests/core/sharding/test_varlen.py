"""`varlen_attention` on meshes, where a shard's edge may cut a sequence."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from support.harness import make_inputs
from support.meshes import make_mesh, on_both_kinds

QUERY_BOUNDS, KEY_BOUNDS = np.array([0, 3, 3, 41, 50, 59]), np.array([0, 30, 35, 70, 70, 90])


@jax.jit(static_argnames="implementation")
def results(query, key, value, *bounds, implementation=None):
    options = {"is_causal": True, "alibi_slopes": np.array([0.1, 0.2, 0.3, 0.4]), "implementation": implementation}
    output, pull_back = jax.vjp(lambda *x: jax_attn.varlen_attention(*x, *bounds, **options), query, key, value)
    return output, *pull_back(jax.numpy.cos(output))


@on_both_kinds
@pytest.mark.parametrize(
    ("keys", "bounds", "query_spec"),
    [
        (96, (QUERY_BOUNDS, KEY_BOUNDS), jax.P("tokens", "model")),
        pytest.param(64, (QUERY_BOUNDS,), jax.P("tokens", "model"), marks=pytest.mark.slow),
        pytest.param(960, (QUERY_BOUNDS, 10 * KEY_BOUNDS), jax.P(), marks=pytest.mark.slow),
    ],
    ids=["queries split", "self-attention", "keys split"],
)
def test_sharded_tokens_and_heads(kind, keys, bounds, query_spec):
    inputs = make_inputs(1, 64, keys, heads=4, key_heads=2, dim=8, dtype=np.float32)
    arrays, mesh = [inputs[name][0] for name in ("query", "key", "value")], make_mesh(kind, tokens=4, model=2)
    shardings = [jax.NamedSharding(mesh, spec) for spec in (query_spec, *[jax.P("tokens", "model")] * 2)]
    with jax.set_mesh(mesh):
        found = results(*jax.device_put(arrays, shardings), *bounds)
    for got, expected in zip(found, results(*arrays, *bounds, implementation="xla"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@on_both_kinds
@pytest.mark.slow
@pytest.mark.parametrize("by", ["vmap", "shard_map"])
def test_each_device_has_sequences_of_its_own(kind, by):
    x, bounds = make_inputs(2, 64, heads=4, dim=8, dtype=np.float32)["query"], np.stack([QUERY_BOUNDS, KEY_BOUNDS // 2])
    mesh, rows = make_mesh(kind, data=2), jax.vmap(results)
    mapped = rows if by == "vmap" else jax.shard_map(rows, in_specs=jax.P("data"), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        found = jax.jit(mapped)(*jax.device_put((x, x, x, bounds), jax.P("data")))
    for got, expected in zip(
        found, jax.vmap(functools.partial(results, implementation="xla"))(x, x, x, bounds), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-5)
