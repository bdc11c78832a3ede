"""Derivatives beside JAX's other transformations, against the same of the definition, which JAX differentiates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._core import autodiff
from support.harness import make_inputs

pytestmark = [pytest.mark.interface, pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")]
slow, sweep = pytest.mark.slow, pytest.mark.sweep

QUERY, KEY, VALUE, _ = make_inputs(2, 6, 7, 2, 1, 4, dtype=np.float32).values()
BIAS = np.random.default_rng(0).standard_normal((2, 6, 7), np.float32)
X = jnp.array([0.3, -0.7, 1.1], np.float32)


def model(implementation, x):
    """Three numbers reach every operand, and both results reach the loss. The first row sees no key."""
    options = {"is_causal": True, "query_offset": -1, "query_seq_lengths": np.array([6, 4]), "return_residual": True}
    output, log_sum_exp = jax_attn.dot_product_attention(
        QUERY * x[0], jnp.sin(KEY + x[1]), VALUE * x[2] + x[0], BIAS * x[1], **options, implementation=implementation
    )
    return jnp.stack([jnp.sin(output).sum(), jnp.cos(log_sum_exp[:, 1:4]).sum(), (output**2).mean()])


def scanned(f):
    return lambda x: jax.lax.scan(lambda x, _: (jnp.tanh(f(x) / 8), None), x, length=2)[0]


def kept(f):
    return jax.checkpoint(f, policy=jax_attn.remat_policy)


def summed(f):
    return lambda x: f(x).sum()


def linearized(f):
    return lambda x: linearized_at(f, x)(jnp.stack([x, x**2]))


def transposed_twice(f):
    def both(x):
        pull_back = jax.linear_transpose(linearized_at(f, x), jnp.stack([x, x]))
        return pull_back(jnp.stack([x, x**2])), jax.linear_transpose(pull_back, jnp.stack([x, x]))(
            (jnp.stack([-x, x]),)
        )

    return both


def linearized_at(f, x):
    return jax.vmap(jax.linearize(f, x)[1])


WAYS = {
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "linearize": linearized,
    "transposes of a mapped tangent": transposed_twice,
    "jacrev of jacfwd": lambda f: jax.jacrev(jax.jacfwd(f)),
    "jacrev of jacrev": lambda f: jax.jacrev(jax.jacrev(f)),
    "jacfwd of jacfwd": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "grad of linearize": lambda f: jax.grad(summed(linearized(f))),
    "hessian of vmap": lambda f: jax.hessian(lambda x: jax.vmap(f)(jnp.stack([x, x / 2]))),
    "vmap of hessian": lambda f: lambda x: jax.vmap(jax.hessian(summed(f)))(jnp.stack([x, x / 2])),
    "jacfwd of scan": lambda f: jax.jacfwd(scanned(jax.checkpoint(f))),
    "hessian of scan": lambda f: jax.hessian(summed(scanned(kept(f)))),
    "grad of grad of checkpoint": lambda f: jax.grad(summed(jax.grad(summed(scanned(jax.checkpoint(f)))))),
    "jacfwd of while_loop": lambda f: jax.jacfwd(lambda x: jax.lax.while_loop(lambda y: y[0] == x[0], f, x)),
    "third order in reverse": lambda f: jax.grad(summed(jax.grad(summed(jax.grad(summed(f)))))),
    "jacrev of hessian": lambda f: jax.jacrev(jax.hessian(summed(f))),
    "fourth order": lambda f: jax.hessian(summed(jax.grad(summed(jax.grad(summed(f)))))),
}
QUICK, SLOW = ("jacfwd", "hessian"), ("transposes of a mapped tangent", "grad of linearize", "hessian of scan")

# In jaxlib 0.10.2 it crashes on the arrays of eight axes that the definition has under three maps.
WITHOUT_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 11) else {}


def assert_close(got, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * abs(theirs).max(), equal_nan=False)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else slow if name in SLOW else sweep) for name in WAYS]
)
@pytest.mark.parametrize("implementation", [None, pytest.param("blockwise", marks=sweep)])
def test_a_composition(name, implementation):
    ours, definition = (WAYS[name](functools.partial(model, each)) for each in (implementation, "xla"))
    assert_close(jax.jit(ours)(X), jax.jit(definition, compiler_options=WITHOUT_YNNPACK)(X))


@slow
@pytest.mark.parametrize(
    "name", ["jacfwd", pytest.param("hessian", marks=sweep), pytest.param("jacrev of jacfwd", marks=sweep)]
)
def test_eagerly_and_under_the_debuggers(name):
    def function(x, implementation=None):
        options = {"is_causal": True, "query_offset": -1, "implementation": implementation}
        return (jax_attn.dot_product_attention(QUERY * x[0], KEY * x[1], VALUE + x[2], **options) ** 2).sum()

    expected = jax.jit(WAYS[name](functools.partial(function, implementation="xla")))(X)
    with jax.debug_nans(), jax.debug_infs():
        assert_close(WAYS[name](function)(X), expected)


@pytest.mark.parametrize("name", ["query", "key", "value", "bias", "sinks", "scale"])
@sweep
def test_one_argument_alone(name):
    """The other tangents are known to be 0, and the kernels leave their products out."""
    given = {"query": QUERY, "key": KEY, "value": VALUE, "bias": BIAS, "sinks": X[:2], "scale": X[0]}

    def loss(implementation, x):
        return (jax_attn.dot_product_attention(**given | {name: x}, implementation=implementation) ** 2).sum()

    for way in (jax.jacfwd, jax.hessian, WAYS["jacrev of jacfwd"], WAYS["jacfwd of jacfwd"]):
        assert_close(*(jax.jit(way(functools.partial(loss, each)))(given[name]) for each in (None, "xla")))


@slow
def test_a_bias_that_all_keys_share():
    def loss(implementation, bias):
        found = jax_attn.dot_product_attention(
            QUERY, KEY, VALUE, bias, sinks=X[:2], return_residual=True, implementation=implementation
        )
        return sum((x**2).sum() for x in found)

    assert_close(*(jax.jit(jax.hessian(functools.partial(loss, each)))(BIAS[..., :1]) for each in (None, "xla")))


@jax.custom_jvp
def quantised(score, step):
    return jnp.round(score / step) * step


@quantised.defjvp
def surrogate(primals, tangents):
    """No function has these slopes, so mixed derivatives depend on their order."""
    score, step = primals
    return quantised(score, step), tangents[0] * jnp.cos(score * step) + tangents[1] * score**2


@pytest.mark.parametrize(
    ("modes", "implementation"),
    [pytest.param("rr", None, marks=slow)]
    + [pytest.param(modes, each, marks=sweep) for modes in ("fr", "rf", "ff") for each in (None, "blockwise")]
    + [pytest.param(modes, None, marks=sweep) for modes in ("rrr", "rfr", "rrf", "frf", "rff")],
)
def test_a_rule_of_the_users_keeps_the_order_of_derivatives(modes, implementation):
    def loss(implementation, x):
        options = {"score_mod": lambda score, *_: quantised(score, x[1]), "implementation": implementation}
        return jnp.sin(jax_attn.dot_product_attention(QUERY * x[0], KEY, VALUE, **options)).sum()

    def derivative(implementation):
        function = functools.partial(loss, implementation)
        for mode in reversed(modes):
            function = (jax.jacfwd if mode == "f" else jax.jacrev)(function)
        return jax.jit(function)(X[::2])

    expected = derivative("xla")
    assert abs(expected - expected.T).max() > 0.1
    assert_close(derivative(implementation), expected)


@slow
def test_attention_itself_transposes_in_the_value():
    def transposed(implementation, name="value"):
        given = {"query": QUERY, "key": KEY, "value": VALUE, "implementation": implementation}
        return jax.linear_transpose(lambda x: jax_attn.dot_product_attention(**given | {name: x}), given[name])(QUERY)

    assert_close(transposed(None), transposed("xla"))
    with pytest.raises(NotImplementedError, match="only in `value`"):
        transposed(None, "key")


def kernels_of(function):
    """The CPU kernels that are left once XLA has compiled it, and whether any product is left to plain JAX."""
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(function).lower(QUERY).compile().as_text()
    counts = [text.count(f'custom_call_target="jax_attn_cpu_{name}"') for name in ("forward", "tangent", "backward")]
    return counts, " dot(" in text


def loss(query):
    return (jax_attn.dot_product_attention(query, query, query) ** 2).sum()


def tangent(function):
    return lambda x: jax.jvp(function, (x,), (jnp.cos(x),))[1]


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (jax.grad(loss), [1, 0, 1]),
        (tangent(loss), [1, 1, 0]),
        (tangent(jax.grad(loss)), [1, 1, 1]),
        (jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum()), [1, 1, 3]),
    ],
    ids=["gradient", "tangent", "Hessian-vector product", "gradient penalty"],
)
def test_each_takes_the_fewest_kernels(function, counts):
    assert kernels_of(function) == (counts, False)


def test_reverse_mode_runs_the_custom_vjp_rule(monkeypatch):
    calls, rule = [], autodiff._attention.bwd
    monkeypatch.setattr(autodiff._attention, "bwd", lambda *arguments: calls.append(1) or rule(*arguments))
    jax.eval_shape(jax.grad(loss), np.zeros((3, 5, 1, 2), np.float32))
    assert calls == [1]


@pytest.mark.parametrize(("arch", "platform", "order"), [(None, "cpu", 2), ("sm_90", "cuda", 1)])
@slow
def test_an_order_beyond_the_kernels_warns_and_explain_says_so(arch, platform, order):
    x, function = jax.ShapeDtypeStruct((1, 16, 1, 16), jnp.bfloat16), loss
    for _ in range(order):
        function = tangent(function)
    with jax_attn.use_implementation(None, arch=arch):
        assert f"derivatives above order {order}, if wanted: `blockwise`" in jax_attn.explain(x, x, x).details
        with pytest.warns(UserWarning, match=f"above order {order} on `blockwise`"):
            jax.jit(tangent(function)).trace(x).lower(lowering_platforms=(platform,))
