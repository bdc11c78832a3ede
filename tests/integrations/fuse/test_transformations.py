"""JAX's transformations, inside the fused function and around it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import checkify

import jax_attn
from support import fusing
from support.fusing import INPUTS, LENGTH, assert_fused, causal, largest_error, masked_attention, output_of, scores_of

pytestmark = pytest.mark.interface


def with_mask(layers):
    """A model that builds its mask once, outside its `layers(layer, query)`."""

    def model(query, key, value):
        mask = causal(query.shape[1]) & (jnp.arange(query.shape[1]) > 2)
        return layers(lambda x: masked_attention(x, key, value, mask), query)

    return model


INSIDE = {
    "jit": lambda layer, x: jax.jit(layer)(x),
    "checkpoint": lambda layer, x: jax.checkpoint(layer)(x),
    "scan": lambda layer, x: lax.scan(lambda x, by: (layer(by * x), x.sum()), x, jnp.arange(1.0, 3), reverse=True),
    "nested": lambda layer, x: jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(layer)(x), x))(x),
    "cond": lambda layer, x: lax.cond(x.max() > 0, layer, jnp.sin, x),
    "switch": lambda layer, x: lax.switch((x.max() > 0) * 2, [jnp.sin, jnp.cos, layer], x),
    "vmap": lambda layer, x: jax.vmap(layer)(jnp.stack([x, 2 * x])),
}


@pytest.mark.parametrize("name", INSIDE)
def test_it_looks_inside_and_takes_the_mask_along(name):
    model = with_mask(INSIDE[name])
    assert assert_fused(model, *INPUTS) == {"is_causal", "mask"}
    long = jax.ShapeDtypeStruct((1, 2048, 1, 4), np.float32)
    assert fusing.temporary_bytes(jax_attn.fuse(model), long, long, long) < 2048**2 / 4


def test_while_loop():
    def layers(layer, x):
        return lax.while_loop(lambda c: c[0] < layer(x).max(), lambda c: (c[0] + 1, layer(c[1])), (0.0, x))

    fused = jax_attn.fuse(model := with_mask(layers))
    assert [site.options for site in fused.explain(*INPUTS).sites] == [("is_causal", "mask")] * 2
    results, tangents = jax.jvp(fused, INPUTS, INPUTS)
    assert results[0] > 1 and largest_error((results, tangents), jax.jvp(model, INPUTS, INPUTS)) < 1e-4


def test_a_batched_while_loop_stops_for_each_example():
    def function(query, key, value):
        def loop(steps):
            return lax.while_loop(
                lambda c: c[0] < steps, lambda c: (c[0] + 1, masked_attention(c[1], key, value)), (0, query)
            )

        return jax.vmap(loop)(jnp.array([1, 3]))

    assert largest_error(jax.jit(jax_attn.fuse(function))(*INPUTS), jax.jit(function)(*INPUTS)) < 1e-5


def test_a_jitted_layer_may_get_python_numbers():
    layer = jax.jit(lambda query, key, value, by: masked_attention(query * by, key, value))
    assert_fused(
        lambda query, key, value: layer(query, key, value, 0.5) - layer(query, key, value, 2.0), *INPUTS, count=2
    )


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_function_with_a_rule_may_close_over_a_constant(kind):
    mask = causal()
    function = kind(lambda *x: masked_attention(*x, mask))
    if kind is jax.custom_jvp:
        function.defjvp(lambda x, t: (function(*x), t[0] + t[2]))
    else:
        function.defvjp(lambda *x: (function(*x), None), lambda _, ct: (ct, None, -ct))
    assert_fused(lambda *x: function(*x), *INPUTS)


def test_a_checkpoint_that_only_makes_a_bias_stays(capsys):
    def function(query, key, value, pairs):
        bias = jax.checkpoint(lambda: jnp.tanh(jnp.sin(pairs[..., None] * jnp.arange(7)) @ jnp.ones(7)))()
        return fusing.attention(lambda scores: scores + bias)(query, key, value)

    pairs = fusing.normal(LENGTH, LENGTH)
    assert_fused(function, *INPUTS, pairs)
    print_saved_residuals(loss_of(jax_attn.fuse(function)), *INPUTS, pairs)
    assert "[40,40,7]" not in capsys.readouterr().out


def test_the_parts_may_be_in_different_calls():
    def function(query, key, value):
        scores, doubled = jax.jit(lambda: (scores_of(query, jnp.sin(key)), 2 * value))()
        return jax.jit(output_of)(jax.checkpoint(jax.nn.softmax)(scores), doubled)

    assert_fused(function, *INPUTS)


@pytest.mark.parametrize(
    "call", [jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x[None])], ids=["jit", "checkpoint", "scan"]
)
@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.filterwarnings("ignore:jax_attn.fuse changes nothing")
def test_weights_that_a_layer_returns_count_only_if_they_are_used(call, is_used):
    def function(query, key, value):
        def layer(query):
            weights = jax.nn.softmax(scores_of(query, key))
            return output_of(weights, value), weights

        return call(layer)(query)[: 1 + is_used]

    (site,) = fusing.assert_same(function, *INPUTS)
    assert ("used elsewhere" in site.reason) == is_used


def test_one_jitted_layer_with_different_masks():
    layer = jax.jit(masked_attention)

    def function(query, key, value):
        for mask in (causal(), causal().T, fusing.normal(LENGTH, LENGTH) > 0, causal()):
            query = layer(query, key, value, mask)
        return query

    assert assert_fused(function, *INPUTS, count=4) == {"is_causal", "local_window_size", "mask"}


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_rule_is_kept_and_its_own_attention_is_fused(kind):
    def function(query, key, value):
        if kind == "jvp":
            with_rule = jax.custom_jvp(masked_attention)
            with_rule.defjvp(lambda x, t: (masked_attention(*x), 3 * t[0] + t[2]))
        else:
            with_rule = jax.custom_vjp(masked_attention)
            with_rule.defvjp(lambda *x: (masked_attention(*x), x[1]), lambda key, ct: (ct * key, ct, -ct, None))
        return with_rule(query, key, value, causal(query.shape[1]))

    assert_fused(function, *INPUTS)
    long = jax.ShapeDtypeStruct((1, 1024, 4, 4), np.float32)
    gradient = jax.grad(lambda *x: jnp.square(jax_attn.fuse(function)(*x)).sum())
    assert fusing.temporary_bytes(gradient, long, long, long) < 4 * 1024**2


def test_a_softmax_with_a_rule_of_its_own_stays():
    softmax = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    softmax.defjvp(lambda x, t: (jax.nn.softmax(x[0]), t[0]))

    with pytest.warns(UserWarning, match="after the softmax that cannot be followed"):
        fusing.assert_same(lambda q, k, v: output_of(softmax(scores_of(q, k)), v), *INPUTS, tolerance=0)


def loss_of(function):
    return lambda *inputs: jnp.sin(function(*inputs)).sum()


OUTSIDE = {
    "eager": lambda f: f,
    "eager gradient": lambda f: jax.grad(loss_of(f), (0, 1, 2)),
    "jvp": lambda f: jax.jit(lambda *x: jax.jvp(f, x, x)),
    "hessian product": lambda f: jax.jit(lambda *x: jax.jvp(jax.grad(loss_of(f)), x, x)),
    "vmap of gradient": lambda f: jax.jit(
        lambda q, k, v: jax.vmap(jax.grad(loss_of(f), 1), (0, None, None))(jnp.stack([q, v]), k, v)
    ),
    "checkpoint": lambda f: jax.jit(jax.grad(loss_of(jax.checkpoint(f, policy=jax_attn.remat_policy)))),
    "scan": lambda f: jax.jit(lambda q, k, v: lax.scan(lambda x, _: (f(x, k, v), None), q, length=2)[0]),
    "checkify": lambda f: jax.jit(lambda *x: checkify.checkify(f, checkify.index_checks)(*x)[1]),
    "disable_jit": jax.disable_jit(),
    "debug_nans": jax.debug_nans(True),
    "leak check": lambda f: jax.checking_leaks()(jax.jit(jax.grad(loss_of(f)))),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_it_composes_with(name):
    model = with_mask(INSIDE["jit"])
    assert largest_error(OUTSIDE[name](jax_attn.fuse(model))(*INPUTS), OUTSIDE[name](model)(*INPUTS)) < 1e-4


def test_strict_promotion():
    def function(query, key, value):
        mask = (causal() & (jnp.arange(LENGTH) > 2)[None])[None, None]
        scores = (
            scores_of(query, key) + jnp.where(mask, 0, -1e4).astype(query.dtype) + jnp.sin(key[:, None, None, :, 0, 0])
        )
        return output_of(jax.nn.softmax(scores) * 2, value)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_fused(function, *(jnp.asarray(x, jnp.bfloat16) for x in INPUTS), tolerance=0.05)


def test_names_and_scopes_stay():
    def function(query, key, value):
        with jax.named_scope("my_layer"):
            return jnp.sin(checkpoint_name(masked_attention(checkpoint_name(query, "query"), key, value), "output"))

    fused = jax_attn.fuse(function)
    assert all(f"name={name}" in str(jax.make_jaxpr(fused)(*INPUTS)) for name in ("query", "output"))
    assert re.search("custom-call.*my_layer/.*jax_attn", jax.jit(fused).lower(*INPUTS).compile().as_text())


def test_a_checkpoints_policy_stays(capsys):
    def saved(policy):
        print_saved_residuals(jax_attn.fuse(jax.checkpoint(loss_of(masked_attention), policy=policy)), *INPUTS)
        return capsys.readouterr().out.count("f32[2,40,4,16]")

    assert (saved(None), saved(jax_attn.remat_policy)) == (3, 4)  # The inputs, and then the output too.


def test_effects_happen_once_and_in_order():
    seen = []

    def function(query, key, value):
        def layer(x, step):
            jax.debug.callback(seen.append, step, ordered=True)
            total[...] += 1
            return masked_attention(x, key, value), None

        total = jax.new_ref(0)
        lax.scan(layer, query, jnp.arange(3))  # Only its effects are used.
        return total[...]

    assert jax.jit(jax_attn.fuse(function))(*INPUTS) == 3
    jax.effects_barrier()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: lambda *x: jax.jit(f)(*x) + 1], ids=["plain", "jitted", "partly jitted"]
)
def test_a_second_eager_call_compiles_nothing(wrap, caplog):
    fused = jax_attn.fuse(wrap(masked_attention))
    fused(*INPUTS)
    with jax.log_compiles():
        result = fused(*INPUTS[::-1])
    assert "Compiling" not in caplog.text
    assert largest_error(result, wrap(masked_attention)(*INPUTS[::-1])) < 1e-5


def test_a_jitted_function_still_donates():
    query = jnp.array(INPUTS[0])
    jax_attn.fuse(jax.jit(masked_attention, donate_argnums=0))(query, *INPUTS[1:])
    assert query.is_deleted()


def test_an_eager_call_frees_what_it_has_used():
    alive = []

    def count():
        alive.append(sum(x.shape == (1, 7, 3, 5) for x in jax.live_arrays()))

    def function(x):
        for _ in range(12):
            x = masked_attention(x, x, jnp.sin(x))
        jax.debug.callback(count)
        return x

    jax_attn.fuse(function)(jnp.ones((1, 7, 3, 5)))
    assert alive[0] < 8


def test_symbolic_shapes_stay():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), np.float32)
    with pytest.warns(UserWarning, match="its shapes are symbolic"):
        exported = jax.export.export(jax.jit(jax_attn.fuse(masked_attention)))(shape, shape, shape)
    inputs = [x[:, :, :2, :8] for x in INPUTS]
    cache = jax.ShapeDtypeStruct(jax.export.symbolic_shape("s, s", constraints=["s >= 40"]), bool)
    sliced = jax_attn.fuse(lambda mask: masked_attention(*inputs, lax.dynamic_slice(mask, (1, 0), (LENGTH, LENGTH))))
    assert sliced.explain(cache).sites[0].implementation == "cpu"
    assert largest_error(exported.call(*inputs), masked_attention(*inputs)) < 1e-6
