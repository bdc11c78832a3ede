"""`top_keys`: its arguments, its choice of implementation, its memory, and JAX's transformations of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jax_attn
from jax_attn import top_keys
from jax_attn._backends.cuda import nvrtc
from support import ranking
from support.meshes import assert_trees_same
from support.ranking import VARIED, ranking_inputs, with_cotangent

pytestmark = pytest.mark.interface
slow, sweep = pytest.mark.slow, pytest.mark.sweep
SMALL = ranking_inputs(2, 6, 9, 4, 2, dim=5, count=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"count": -1}, ValueError, "`count` is the number of entries"),
        ({"count": 2.0}, TypeError, "`count` must be an integer"),
        ({"block_size": 0}, ValueError, "`block_size` is the number of keys"),
        ({"relu": "yes"}, TypeError, "`relu` must be True or False"),
        ({"weights": np.ones((2, 4, 6))}, ValueError, r"`weights` has shape \(2, 4, 6\).*\[batch, q_len, heads\]"),
        ({"weights": np.ones(4, bool)}, TypeError, "`weights` must hold real numbers"),
        (
            {"key": SMALL["key"][..., :4]},
            ValueError,
            r"`key` must have the head dim of `query`.*`key` \(2, 9, 2, 4\)\.$",
        ),
        ({"key": SMALL["key"].astype(np.float16)}, TypeError, "`key` is float16 but `query` is float32"),
        ({"scale": 2.0}, TypeError, "`top_keys` takes no `scale`. Its options are is_causal"),
        ({"masks": {}}, TypeError, "`top_keys` takes no `masks`"),
        ({"implementation": "cudnn"}, NotImplementedError, "`implementation='cudnn'` cannot serve this call of `top_k"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        top_keys(**SMALL | change)


def test_arrays_may_lack_the_batch_axis_and_weights_broadcast():
    weights = np.float32([1, -2, 3, 0])
    wanted = ranking.expected(SMALL | {"weights": weights})
    indices, scores = top_keys(SMALL["query"][1], SMALL["key"][1], 3, weights=weights.tolist(), relu=True)
    got = jax.device_get({"indices": indices, "scores": scores})
    ranking.assert_equal(got, {name: x[1] for name, x in wanted.items()})


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0}, {"count": 0}, {"keys": 3, "block_size": 2**31 - 1}])
def test_empty_axes_and_huge_blocks(sizes):
    ranking.check(with_cotangent(ranking_inputs(**sizes)))


def test_a_query_that_sees_no_key_may_hold_nan():
    inputs = ranking.with_nan_where_unseen(ranking_inputs(1, 6, 3, is_causal=True, causal_alignment="bottom_right"))
    assert np.isnan(inputs["query"][:, :3]).all() and np.isnan(inputs["weights"][:, :3]).all()
    ranking.check(with_cotangent(inputs))


@slow
@pytest.mark.parametrize("implementation", ["cpu", "blockwise"])
def test_that_nan_reaches_no_second_derivative(implementation):
    clean = ranking_inputs(1, 6, 3, count=2, is_causal=True, causal_alignment="bottom_right")

    def loss(*x):
        indices, scores = top_keys(**clean | dict(zip(VARIED, x, strict=True)), implementation=implementation)
        return jnp.square(jnp.where(indices < 0, 0, scores)).sum()

    second = jax.jit(jax.grad(lambda *x: sum(y.sum() for y in jax.grad(loss, (0, 1, 2))(*x)), (0, 1, 2)))
    got, wanted = (second(*map(inputs.get, VARIED)) for inputs in (ranking.with_nan_where_unseen(clean), clean))
    assert all(np.array_equal(x, y) and y.any() for x, y in zip(got, wanted, strict=True))


def test_float64_falls_back_with_a_warning_and_keeps_its_precision():
    inputs = ranking.with_normal_values(ranking_inputs(1, 6, 9, dtype=np.float64, count=4))
    with jax.enable_x64():
        with pytest.warns(UserWarning, match="`top_keys` runs on `blockwise`.*not float64"):
            got = ranking.compiled(inputs)()
        with pytest.raises(NotImplementedError, match=r"`implementation='cpu'` cannot serve.*\n.*not float64"):
            top_keys(**inputs, implementation="cpu")
    assert (got["indices"].dtype, got["scores"].dtype) == (np.int32, np.float64)
    ranking.assert_best_up_to_rounding(got, inputs, 2.0**-53)


def test_explain():
    query, key = (jax.ShapeDtypeStruct((1, 4096, heads, 128), jnp.bfloat16) for heads in (64, 1))
    explain = functools.partial(jax_attn.explain, query, key, 512, is_causal=True)
    with jax_attn.use_implementation("cpu"):
        named = explain(arch="sm_90")
    assert (named.implementation, named.details) == (None, ()) and "needs a CPU" in named.passed_over["cpu"]
    assert explain(implementation="blockwise").implementation == "blockwise"
    assert "no kernel for `top_keys`" in explain().passed_over["cudnn"]
    assert jax_attn.explain(query, key, count=512, is_causal=True) == explain()
    assert jax_attn.explain(query, key, np.int64(512), is_causal=True) == explain()
    if not nvrtc.unavailable():
        assert "mma.sync" in explain(arch="sm_90", relu=True).details[0]
        assert "GEMM by XLA" in explain(arch="sm_90").details[0]


@pytest.mark.parametrize("layout", ["time_major", "heads_first"])
def test_its_lists_feed_sparse_attention(layout):
    """With room for every block, that is dense attention."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal((6, 4, 6, 8), np.float32))
    options = {layout: True, "is_causal": True}
    indices, _ = top_keys(x, x, 3, block_size=2, **options)
    output = jax_attn.sparse_attention(x, x, x, indices, block_size=2, implementation="xla", **options)
    assert_trees_same(output, jax_attn.dot_product_attention(x, x, x, **options))


@pytest.mark.parametrize("implementation", ["cpu", pytest.param("blockwise", marks=slow)])
def test_neither_pass_holds_the_scores_or_a_copy_of_each_chosen_key(implementation):
    length, dim, count = 2**15, 64, 256
    shapes = {"query": (1, length, 2, dim), "key": (1, length, 1, dim), "weights": (1, length, 2)}
    shapes["d_scores"] = (1, length, 1, count)
    static = {"count": count, "relu": True, "is_causal": True, "implementation": implementation}
    arrays = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    program = jax.jit(functools.partial(ranking.both_passes, static)).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * length * min(length, count * dim) / 8


@pytest.mark.parametrize("implementation", ["cpu", pytest.param("blockwise", marks=slow)])
def test_examples_that_share_keys_copy_neither_those_nor_their_gradient(implementation):
    examples, keys, dim = 512, 2**13, 64
    shapes = {"query": (examples, 1, 2, dim), "key": (1, keys, 1, dim), "d_scores": (examples, 1, 1, 8)}
    static = {"count": 8, "relu": True, "implementation": implementation}
    arrays = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    program = jax.jit(functools.partial(ranking.both_passes, static)).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * examples * keys * dim / 8


def dense_scores(keys, relu, query, key, weights):
    """The scores of given keys, for JAX to differentiate."""
    products = jnp.einsum("bthd,bshd->bths", query, key.repeat(2, axis=2))
    terms = weights[..., None] * (jax.nn.relu(products) if relu else products)
    return jnp.take_along_axis(terms.reshape(*keys.shape[:3], 2, -1).sum(axis=3), keys, -1)


def forward_mode(function):
    return lambda *x: jax.jvp(function, x, tuple(map(jnp.cos, x)))[1]


def reverse_mode(function):
    return lambda *x: sum((jnp.sin(y) * z).sum() for y, z in zip(x, jax.grad(function, (0, 1, 2))(*x), strict=True))


@pytest.mark.parametrize(
    ("modes", "options"),
    [
        ("f", {"block_size": 2}),
        ("f", {"relu": False}),
        pytest.param("rf", {}, marks=slow),
        pytest.param("rr", {"implementation": "blockwise"}, marks=slow),
        *(pytest.param(modes, {}, marks=sweep) for modes in ("ff", "fr", "rr", "rfr")),
        pytest.param("fr", {"implementation": "xla", "relu": False}, marks=sweep),
    ],
    ids=str,
)
def test_derivatives_in_both_modes_and_of_any_order(modes, options):
    inputs = ranking.with_normal_values(SMALL | options)
    arrays = [inputs[name] for name in VARIED]

    def ours(query, key, weights):
        return top_keys(**inputs | {"query": query, "key": key, "weights": weights})[1]

    def derivative(scores):
        def loss(*x):
            return jnp.tanh(scores(*x) / 8).mean()

        for mode in modes:
            loss = {"f": forward_mode, "r": reverse_mode}[mode](loss)
        return jax.jit(loss)(*arrays)

    dense = functools.partial(dense_scores, ranking.best_keys(inputs)[0], inputs["relu"])
    np.testing.assert_allclose(derivative(ours), derivative(dense), rtol=1e-4)


@slow
def test_taylor_mode():
    """Along the inputs themselves, the scores grow as (1 + time) ** 2."""
    point = (SMALL["query"], SMALL["key"])

    def scores(query, key):
        return top_keys(**SMALL | {"query": query, "key": key})[1]

    value, derivatives = jax.jit(lambda *x: jet.jet(scores, x, [(y, y * 0) for y in x]))(*point)
    assert_trees_same(derivatives, [2 * value, 2 * value])


def mapped_over_examples(query, key, weights, **options):
    def one(query, key, weights):
        return top_keys(query, key, weights=weights, **options)

    return jax.vmap(one, (1, None, 0))(query.swapaxes(0, 1), key[0], weights)


def scanned_over_examples(query, key, weights, **options):
    return jax.lax.map(jax.checkpoint(lambda x: top_keys(x[0], key[0], weights=x[1], **options)), (query, weights))


@pytest.mark.parametrize("function", [mapped_over_examples, scanned_over_examples])
def test_under_vmap_scan_and_checkpoint(function):
    ranking.check(with_cotangent(SMALL | {"key": SMALL["key"][:1], "is_causal": True}), function=function)


@slow
def test_vmap_of_the_gradient_gives_each_example_its_own():
    inputs = with_cotangent(SMALL | {"key": SMALL["key"][[0, 0]]})
    static, arrays = ranking.split(inputs)
    key = arrays.pop("key")[0]
    got = jax.jit(jax.vmap(lambda arrays: ranking.both_passes(static, arrays | {"key": key})))(arrays)
    ranking.assert_equal(jax.device_get(got), ranking.expected(inputs))


@pytest.mark.parametrize("implementation", ["cpu", pytest.param("blockwise", marks=slow)])
def test_keys_that_one_batch_axis_shares_and_tangents_that_it_does_not(implementation):
    inputs = with_cotangent(ranking_inputs(6, 3, 9, 4, 2, dim=5, count=3, implementation=implementation))
    key = inputs["key"][:2]
    inputs["key"] = key[[0, 1] * 3]
    query, weights, d_scores = (inputs[x].reshape(3, 2, *inputs[x].shape[1:]) for x in ("query", "weights", "d_scores"))
    wanted = ranking.expected(inputs)["d_key"].reshape(3, *key.shape)

    def scores(key, query=query, weights=weights):
        return top_keys(query, key, 3, weights=weights, relu=True, implementation=implementation)[1]

    def tangent(t_key, *others):
        return jax.jvp(lambda key: scores(key, *others), (key,), (t_key,))[1]

    @jax.jit
    def gradients():
        own = jax.linear_transpose(lambda x: jax.vmap(tangent)(x, query, weights), wanted.astype(np.float32))
        return jax.vjp(scores, key[None])[1](d_scores)[0][0], own(d_scores)[0]

    shared, own = gradients()
    np.testing.assert_array_equal(shared, wanted.sum(axis=0))
    np.testing.assert_array_equal(own, wanted)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_remat_policy_spares_a_second_ranking(is_trained):
    def loss(query, key):
        ranked = query if is_trained else jax.lax.stop_gradient(query)
        indices, scores = top_keys(ranked, SMALL["key"], 3)
        return jnp.sin(scores * key.ravel()[indices]).sum()

    def rankings(policy):
        gradient = jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1))
        return jax.jit(gradient).lower(SMALL["query"], SMALL["key"]).as_text().count("@jax_attn_cpu_ranking(")

    assert (rankings(None), rankings(jax_attn.remat_policy)) == (2, 1)


@slow
@pytest.mark.parametrize("implementation", ["cpu", "blockwise"])
def test_export_with_symbolic_lengths(implementation):
    inputs = with_cotangent(SMALL | {"block_size": 2, "is_causal": True})
    static, arrays = ranking.split(inputs | {"implementation": implementation})
    axes = {name: "b, s, ..." if name == "key" else "b, t, ..." for name in arrays}
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(f"jax_attn_cpu_ranking{x}") for x in ("", "_derivative")]
    export = jax.export.export(jax.jit(functools.partial(ranking.both_passes, static)), disabled_checks=unchecked)
    got = export(jax.export.symbolic_args_specs(arrays, axes)).call(arrays)
    ranking.assert_equal(jax.device_get(got), ranking.expected(inputs))
