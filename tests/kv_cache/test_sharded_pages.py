"""Pools and the modules' caches on a mesh: nothing large moves."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_attn
from support.harness import Backend
from support.layers import assert_close, normal
from support.meshes import Program, make_mesh, on_both_kinds, sweep
from support.pools import INT8, Pool, run
from support.random_cases import MASK_MODS, by_both_tokens

pytestmark = pytest.mark.slow


@on_both_kinds
@pytest.mark.parametrize(
    ("ragged", "more"),
    [
        (True, {"key_heads": 4, "stored": INT8, "scales": "tokens", "layers": 2}),
        pytest.param(False, {"key_heads": 4, "stored": jax.numpy.bfloat16}, marks=sweep),
        pytest.param(True, {"key_heads": 1, "latent": True, "value_dim": 16}, marks=sweep),
    ],
    ids=["int8", "bfloat16", "latent"],
)
def test_heads_are_sharded_with_no_collective(kind, ragged, more):
    pool, mesh = Pool([70, 20], [1, 20], dtype=np.float32, heads=8, **more), make_mesh(kind, data=2, model=4)
    arguments = pool.ragged() if ragged else pool.padded()

    def placed(name, x):
        axis = {"query": -2, "pages": -2, "scales": -1}.get(name.rpartition("_")[2])
        spec = jax.P(*[None] * (x.ndim + axis), "model") if axis and x.shape[axis] > 1 else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    def step(arrays):
        given = arguments | arrays
        places = {name: x for name, x in given.items() if name.endswith(("table", "lengths", "starts", "layer"))}
        appended = None
        if more["key_heads"] > 1:
            new = given["query"].reshape(*given["query"].shape[:-2], 4, 2, -1).max(axis=-2)
            appended = jax_attn.append_to_pages(given["key_pages"], new, scales=given.get("key_scales"), **places)
        return jax_attn.paged_attention(**given), appended

    arrays = {name: placed(name, x) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(arrays).compile()
        output, appended = jax.device_get(compiled(arrays))
    assert not Program(compiled.as_text()).collectives
    pool.assert_right(Backend("cpu"), {"output": pool.as_padded(output, 0) if ragged else output})
    alone = jax.jit(step)(jax.device_get(arrays))[1]
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*(np.asarray(x, float) for x in pair)), appended, alone)


@on_both_kinds
def test_a_ragged_call_with_functions_and_freed_pages(kind):
    pool, mesh = Pool([70, 20], [1, 20], dtype=np.float32, key_heads=4), make_mesh(kind, data=2, model=4)
    pool.free_before(9)
    options = {"score_mod": by_both_tokens, "mask_mod": MASK_MODS[0], "local_window_size": (9, 0)}
    options["learned"] = np.random.default_rng(0).standard_normal((4, 16), np.float32)
    by_head = jax.NamedSharding(mesh, jax.P(None, None, "model"))
    pages = {name: jax.device_put(pool.arguments[name], by_head) for name in ("key_pages", "value_pages")}
    with jax.set_mesh(mesh):
        output, _ = run(pool.ragged() | pages | options)
    pool.assert_right(Backend("cpu"), {"output": pool.as_padded(output, 0)}, **options)


@on_both_kinds
@pytest.mark.parametrize(
    "spec",
    [
        jax_attn.CacheSpec("rolling", np.int8, slots=64),
        *(
            pytest.param(jax_attn.CacheSpec(*each), marks=sweep)
            for each in [("dense", np.int8), ("paged",), ("cross",)]
        ),
    ],
    ids=lambda spec: spec.kind,
)
def test_a_modules_cache_stays_where_it_is(kind, spec):
    x, mesh = normal(4, 3, 32), make_mesh(kind, data=2, model=4)
    options = {"page_table": np.arange(16).reshape(4, 4)} if spec.kind == "paged" else {}

    def decoded(sharding=None, tokens=x):
        layer = jax_attn.nnx.MultiHeadAttention(4, 32, cache_spec=spec, rngs=nnx.Rngs(0))
        if sharding:
            for dense in (layer.query, layer.key, layer.value):
                dense.kernel.set_value(jax.device_put(dense.kernel[...], jax.P(None, "model")))
        layer.init_cache((4, 64, 32), sharding=sharding)
        graph, state = nnx.split(layer)

        def step(state, x):
            layer = nnx.merge(graph, state)
            return layer(x, x, decode=True, local_window_size=(2, 0), **options), nnx.state(layer)

        compiled = jax.jit(step).lower(state, tokens).compile()
        return compiled(state, tokens)[0], Program(compiled.as_text())

    expected, _ = decoded()
    with jax.set_mesh(mesh):
        sharding = jax.NamedSharding(mesh, jax.P(None if options else "data", None, "model"))
        output, program = decoded(sharding, jax.device_put(x, jax.P("data")))
    assert_close(output, expected)
    assert all(np.prod(shape) <= x.size for shapes in program.collectives.values() for shape in shapes)
