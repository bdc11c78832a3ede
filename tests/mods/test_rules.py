"""Custom rules and singular points in a `score_mod`, against JAX's own derivatives of dense attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_attn
from support import harness, plain_jax
from support.harness import BLOCKWISE, SM80, XLA, Backend
from support.plain_jax import EVERYTHING, assert_as_in_jax
from support.random_programs import LINEAR_RULES, NONLINEAR_RULES, random_score_mod_with_rules, with_rule

CPU = Backend("cpu")
GRADIENT, TANGENT = ("vjp", EVERYTHING), ("jvp", EVERYTHING)
slow, sweep = pytest.mark.slow, pytest.mark.sweep


def on(backend, *values, marks=()):
    return pytest.param(backend, *values, marks=marks, id="-".join(map(str, (backend, *values))))


def check(backend, score_mod, *modes):
    with backend.active():
        assert assert_as_in_jax(backend, score_mod, *modes) == 1


def first_of(x, y):
    return x


SINGULAR = {
    "sqrt of relu": (lambda w, s, b, h, q, k: jnp.sqrt(jax.nn.relu(s + w[h, k])), [GRADIENT]),
    "power of relu": (lambda w, s, b, h, q, k: jax.nn.relu(s) ** 1.5 * w[h, 0], [GRADIENT, TANGENT]),
    "only the values move": (lambda w, s, b, h, q, k: jnp.sqrt(abs(s)), [("jvp", ("value",))]),
    "only the table moves": (
        lambda w, s, b, h, q, k: jnp.sqrt(abs(s)) * w[h, k],
        [("vjp", ("learned",)), ("jvp", ("learned",))],
    ),
    "clamp": (lambda w, s, b, h, q, k: lax.clamp(w[h, q] - 1, s, w[h, k]) + lax.round(s), [GRADIENT]),
    "integer power": (lambda w, s, b, h, q, k: lax.pow(jnp.minimum(jnp.tanh(s), 0), (q + k) % 3), [GRADIENT]),
    "arctan2 and sinc": (
        lambda w, s, b, h, q, k: jnp.arctan2(-jax.nn.relu(s), w[h, k] - 0.25) * jnp.sinc(s),
        [GRADIENT, TANGENT],
    ),
    "a power outside the kernel": (
        lambda w, s, b, h, q, k: s + (w[h, k] - 2) ** lax.stop_gradient(w[0, 0] * 0 + 2),
        [GRADIENT],
    ),
    "relu of a vector": (lambda w, s, b, h, q, k: s + jnp.sqrt(jax.nn.relu(w[:, q] - w[:, k])).sum(), [GRADIENT]),
}


FIRST_ORDER = [name for name, (_, modes) in SINGULAR.items() if len(modes) == 1]  # CUDA leaves the rest to `blockwise`.


@pytest.mark.parametrize(
    ("backend", "name"),
    [on(CPU, name, marks=() if name == "sqrt of relu" else slow) for name in SINGULAR]
    + [on(XLA, name, marks=slow if name == "power of relu" else sweep) for name in SINGULAR]
    + [on(BLOCKWISE, name, marks=sweep) for name in SINGULAR]
    + [
        on(SM80, name, marks=slow if name in ("sqrt of relu", "only the values move") else sweep)
        for name in FIRST_ORDER
    ],
)
def test_derivatives_at_singular_points_are_jaxs(backend, name):
    score_mod, modes = SINGULAR[name]
    check(backend, score_mod, *modes)


@slow
@pytest.mark.parametrize(
    ("is_reverse", "calls_itself", "modes"),
    [
        (False, False, [TANGENT, TANGENT]),
        (True, False, [GRADIENT, TANGENT]),
        (True, True, [GRADIENT, GRADIENT]),
        (False, False, [("vjp", ("value",)), ("jvp", ("query",))]),
    ],
)
def test_a_second_derivative_goes_through_the_rules_own_primal_output(is_reverse, calls_itself, modes):
    """Only if the rule calls the function does JAX use the rule again."""
    surrogate = with_rule(is_reverse, calls_itself, jnp.multiply, LINEAR_RULES[2])
    check(CPU, lambda w, s, b, h, q, k: surrogate(s, w[h, k]), *modes)


@sweep
@pytest.mark.parametrize("backend", [XLA, BLOCKWISE], ids=str)
def test_third_derivatives_through_rules(backend):
    check(backend, lambda w, s, b, h, q, k: jnp.sinc(s) + jax.nn.softplus(s * w[h, k]), GRADIENT, TANGENT, TANGENT)


@pytest.mark.interface
@pytest.mark.parametrize("rule", NONLINEAR_RULES)
@pytest.mark.parametrize("is_reverse", [False, True])
def test_a_rule_that_is_not_linear_is_refused_with_its_line(is_reverse, rule):
    custom = with_rule(is_reverse, True, first_of, rule)

    def score_mod(w, score, batch, head, query, key):
        return custom(score, score)

    line = score_mod.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=rf"first_of at .*test_rules.py:{line}\b.*not linear"):
        plain_jax.derivative(harness.attention, score_mod, [GRADIENT], plain_jax.point(0))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


@pytest.mark.interface
@pytest.mark.parametrize(
    ("score_mod", "refused", "served"),
    [
        (lambda w, s, b, h, q, k: clipped(s) + w[h, k], "key", ("value", "learned")),
        (lambda w, s, b, h, q, k: s + clipped(w[h, k - q]), "learned", ("query", "value")),
    ],
)
def test_it_is_refused_only_when_a_derivative_passes_through_it(score_mod, refused, served):
    check(CPU, score_mod, ("vjp", served))
    for implementation in ("cpu", "xla", "blockwise"):
        attention = functools.partial(harness.attention, implementation=implementation)
        with pytest.raises(NotImplementedError, match="not linear in its cotangent"):
            plain_jax.derivative(attention, score_mod, [("vjp", (refused,))], plain_jax.point(0))


@slow
def test_such_a_rule_on_a_whole_array_gets_the_whole_cotangent():
    check(CPU, lambda w, s, b, h, q, k: s + clipped(w)[h, k], GRADIENT)


def test_a_rule_has_no_derivative_along_its_closure():
    def score_mod(w, score, batch, head, query, key):
        scaled = jax.custom_jvp(lambda x: x * w[0, 0])
        scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0]))
        return scaled(score)

    with pytest.raises(NotImplementedError, match="make that an argument"):
        plain_jax.derivative(harness.attention, score_mod, [GRADIENT], plain_jax.point(0))


@slow
@pytest.mark.parametrize("implementation", ["cpu", pytest.param("xla", marks=sweep)])
@pytest.mark.parametrize("ring", [False, True])
def test_rules_inside_shard_map(implementation, ring):
    surrogate = with_rule(not ring, False, jnp.multiply, LINEAR_RULES[1])
    mesh, spec = (
        jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")),
        jax.P(None, "x"),
    )

    def score_mod(w, score, batch, head, query, key):
        return jnp.sinc(surrogate(score, w[head, key])) + jax.nn.relu(score)

    def attention(query, key, value, learned, **options):
        function = functools.partial(jax_attn.ring_attention, axis_name="x") if ring else jax_attn.dot_product_attention
        local = functools.partial(harness.taking_learned(function), implementation=implementation, **options)
        specs = (jax.P(), spec, *[spec if ring else jax.P()] * 2)
        return jax.shard_map(lambda w, *each: local(*each, learned=w), mesh=mesh, in_specs=specs, out_specs=spec)(
            learned, query, key, value
        )

    got, expected = (
        plain_jax.derivative(each, score_mod, [GRADIENT], plain_jax.point(0))
        for each in (attention, plain_jax.dense_attention)
    )
    np.testing.assert_allclose(got, expected, atol=2e-4 * abs(expected).max())


def random_modes(rng):
    names = [EVERYTHING, EVERYTHING, ("query",), ("learned",), ("value",), ("key", "learned")]
    return [(str(rng.choice(["jvp", "vjp"])), names[rng.integers(len(names))]) for _ in range(rng.choice([1, 2, 2]))]


@pytest.mark.parametrize(
    ("backend", "seed"),
    [on(CPU, seed, marks=() if seed < 2 else slow if seed < 8 else sweep) for seed in range(200)]
    + [on(each, seed, marks=slow if seed < 201 else sweep) for each in (XLA, BLOCKWISE) for seed in range(200, 240)]
    + [on(SM80, seed, marks=sweep) for seed in range(240, 250)],
)
def test_random_rules_and_singular_points(backend, seed):
    """A rule that is not linear may be refused instead."""
    modes, is_linear = random_modes(np.random.default_rng(seed)), seed % 4 != 3
    modes = modes[: 1 if backend.is_cuda or not is_linear else None]
    score_mod = random_score_mod_with_rules(seed, [mode for mode, _ in modes], is_linear)
    with backend.active():
        try:
            assert_as_in_jax(backend, score_mod, *modes, seed=seed)
        except NotImplementedError as error:
            assert not is_linear and "is not linear" in str(error)
