"""From a function to its program: what is left to XLA, what is refused, and when nothing is compiled again."""

import functools
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_attn
from support import derivatives, harness
from support.harness import Backend, check, make_inputs

pytestmark = pytest.mark.interface
X = jnp.asarray(make_inputs(2, 20, dim=8, dtype=np.float32)["query"])
POINTS = jnp.asarray(np.random.default_rng(0).standard_normal((20, 16)), np.float32)
LONG = jnp.ones((20, 1025))
attend = functools.partial(jax_attn.dot_product_attention, X, X, X)


def steps_of(**options):
    """The operations that `explain` lists."""
    lines = jax_attn.explain(X, X, X, **options).details
    return [line.split(" = ")[1].partition("(")[0] for line in lines if line.startswith("  v")]


@pytest.mark.parametrize(
    ("mask_mod", "expected"),
    [
        (lambda b, h, q, k: k <= q, ["per_diagonal"]),
        (lambda b, h, q, k: (abs(2 * k + h - 2 * q) % 3 == 0) & (k > q), ["per_diagonal"]),
        (lambda b, h, q, k: jnp.sort(POINTS[k])[b] > 0, ["per_key"]),
        (lambda b, h, q, k: jnp.cumsum(POINTS[q]).argmax() == k // 3, ["per_query", "per_key", "eq"]),
        (lambda b, h, q, k: k <= q + 5, ["per_key", "per_query", "le"]),
        (lambda b, h, q, k: h < b, ["per_head"]),
        (lambda b, h, q, k: True, []),
    ],
)
def test_only_what_mixes_queries_and_keys_is_left_to_the_kernel(mask_mod, expected):
    assert steps_of(mask_mod=mask_mod) == expected
    check(Backend("cpu"), make_inputs(2, 20, dim=8, dtype=np.float32) | {"mask_mod": mask_mod})


def test_with_arrays_of_positions_there_are_no_diagonals():
    assert steps_of(mask_mod=lambda b, h, q, k: k <= q, query_positions=np.arange(20)) == ["per_key", "per_query", "le"]


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0] / 2))


@jax.custom_vjp
def doubling(x, y):
    return x + y


doubling.defvjp(lambda x, y: (x + y, None), lambda _, cotangent: (2 * cotangent, -cotangent))


def mlp(w, score, batch, head, query, key):
    offsets = jnp.stack([key - query, abs(key - query)]).astype(np.float32)
    return score + jnp.tanh(offsets @ w[:2] / 8) @ w[2 + head]


WAYS = {
    "a network on the distance": mlp,
    "short vectors": lambda w, s, b, h, q, k: s - ((w[q, :3] - w[k, :3]) ** 2).sum() + (w[q, 4:6] * w[k, 6:8]).max(),
    "a dot product": lambda w, s, b, h, q, k: s + w[q, :3] @ w[k, 3:6],
    "short tables": lambda w, s, b, h, q, k: s * jnp.stack([w[0, h], w[1, 0]])[q * k % 2] + jnp.ones((1, 1))[q, k],
    "a row of a table": lambda w, s, b, h, q, k: (
        s + jnp.take(w, (q * k) % 20, axis=0)[h] + w[:, :2][(q + k) % 20].sum()
    ),
    "cond": lambda w, s, b, h, q, k: lax.cond(q * k > 40, lambda: s * w[0, h], lambda: s + w[q, 1]),
    "NaN in a branch that is not taken": lambda w, s, b, h, q, k: lax.cond(
        q // 3 > k // 3, lambda: s * w[0, h] * jnp.sqrt((q // 3 - k // 3).astype(s.dtype)), lambda: s
    ),
    "-inf in a learned row": lambda w, s, b, h, q, k: (
        s + jax.nn.log_softmax(jnp.where(w[0] > 0, w[h], -jnp.inf))[k % 16]
    ),
    "jit and checkpoint": lambda w, s, b, h, q, k: jax.jit(jax.checkpoint(lambda s: jnp.sin(s) * w[k, h]))(s),
    "custom_jvp": lambda w, s, b, h, q, k: straight_through(s + w[q, h]) + jax.nn.softplus(0 * s + w[0, 0] - w[0, 0]),
    "custom_vjp": lambda w, s, b, h, q, k: doubling(s, w[k, h]),
    "stop_gradient": lambda w, s, b, h, q, k: s * lax.stop_gradient(w[k, h]) + jnp.floor(w[q, 0] * w[k, 0]),
    "no score": lambda w, s, b, h, q, k: w[q, h] * w[k, b],
    "an integer": lambda w, s, b, h, q, k: (q + k) % 3,
}


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("implementation", ["cpu", pytest.param("xla", marks=pytest.mark.sweep)])
def test_ways_to_write_one(name, implementation):
    inputs = make_inputs(2, 20, dim=8, dtype=np.float32) | {"score_mod": WAYS[name], "learned": np.asarray(POINTS) / 2}
    check(Backend(implementation), inputs | {"implementation": implementation})


@pytest.mark.parametrize(
    "name",
    [
        name if name == "custom_jvp" else pytest.param(name, marks=pytest.mark.sweep)
        for name in WAYS
        if name != "custom_vjp"
    ],
)
@pytest.mark.slow
def test_their_second_derivatives(name):
    inputs = make_inputs(2, 20, dim=8, dtype=np.float32) | {"score_mod": WAYS[name], "learned": np.asarray(POINTS) / 2}
    derivatives.check(Backend("cpu"), inputs | {"implementation": "cpu"}, ("jvp", "jvp-of-vjp", "jvp-of-jvp"))


def refused_by_name(batch, head, query, key):
    least = jnp.argmin(POINTS[query] * POINTS[key])
    return least > 0


def refused_within_jax(batch, head, query, key):
    return jnp.bitwise_count(query ^ key) < 2


@pytest.mark.parametrize(
    ("function", "operation"), [(refused_by_name, "argmin"), (refused_within_jax, "population_count")]
)
def test_what_kernels_cannot_compute_is_named_with_its_line(function, operation):
    jnp.bitwise_count(jnp.int32(1))  # JAX keeps the trace of this call.
    line = inspect.getsourcelines(function)[1] + 1
    with pytest.raises(NotImplementedError, match=rf"`mask_mod`.*`{operation}`.*test_tracing.py:{line}\b"):
        attend(mask_mod=function)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask_mod": lambda q, k: k <= q}, TypeError, r"function of \(batch, head, query, key\)"),
        ({"score_mod": X}, TypeError, r"function of \(score, batch, head, query, key\)"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "one boolean, got int32.*`score_mod`"),
        ({"score_mod": lambda s, b, h, q, k: k <= q}, TypeError, "one real number, got bool.*`mask_mod`"),
        ({"score_mod": lambda s, b, h, q, k: s + POINTS[q]}, TypeError, "single score"),
        ({"score_mod": lambda s, b, h, q, k: None}, TypeError, "got NoneType"),
        ({"score_mod": lambda s, *_: lax.fori_loop(0, 3, lambda _, x: x / 2, s)}, NotImplementedError, "`scan`"),
        ({"score_mod": lambda s, *_: jax.debug.print("{}", s) or s}, NotImplementedError, "side effect"),
        ({"score_mod": lambda s, b, h, q, k: s + LONG[q * k].sum()}, NotImplementedError, "index all its axes"),
        ({"score_mod": lambda s, b, h, q, k: s + LONG[q] @ LONG[k]}, NotImplementedError, "more than 1,024 elements"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        attend(**options)


MISTAKES = [
    (lambda b, h, q, k: k <= q and k > 2, "in place of `and`"),
    (lambda b, h, q, k: not k > q, "in place of `and`"),
    (lambda b, h, q, k: True if q < 3 else k <= q, "`jnp.where`"),
    (lambda b, h, q, k: k <= q & k > 2, "own parentheses"),
    (lambda b, h, q, k: max(q, k) > 2, "`jnp.maximum`"),
    (lambda b, h, q, k: k in (1, 2), "`jnp.isin`"),
    (lambda b, h, q, k: k in {1, 2}, "`jnp.isin`"),
    (lambda b, h, q, k: {0: True, 1: False}[h], "Index an array"),
    (lambda b, h, q, k: np.ones(20, bool)[q], "`jnp.asarray`"),
    (lambda b, h, q, k: np.ones((20, 20), bool)[q, k], "`jnp.asarray`"),
    (lambda b, h, q, k: np.abs(q - k) < 3, "in place of `np`"),
    (lambda b, h, q, k: np.where(q > 3, k, q) < 3, "in place of `np`"),
    (lambda b, h, q, k: k < [3, 4][h], "a list or a tuple in `jnp.asarray`"),
    (lambda b, h, q, k: k < len(range(q)), "`range`"),
    (lambda b, h, q, k: k < int(q), "`.astype`"),
    (lambda b, h, q, k: k < math.sqrt(q), "in place of `math`"),
    (lambda b, h, q, k: POINTS[:q].sum() > 0, "`jax.lax.dynamic_slice`"),
    (lambda b, h, q, k: POINTS[0][POINTS[q] > 0].sum() > 0, "traced boolean"),
    (jax.jit(lambda b, h, q, k: k <= q or k > 2), "in place of `and`"),
]


@pytest.mark.parametrize(("function", "remedy"), MISTAKES)
def test_a_mistake_is_reported_with_its_line_and_the_remedy(function, remedy):
    line = inspect.unwrap(function).__code__.co_firstlineno
    for name, given in {"mask_mod": function, "score_mod": lambda s, *rest: jnp.where(function(*rest), s, 0)}.items():
        with pytest.raises(TypeError, match=rf"(?s)^`{name}` .*test_tracing.py:{line}\b") as caught:
            attend(**{name: given})
        message = str(caught.value)
        assert remedy in message.partition("\n")[0] and "_api" not in message and "Traced" not in message
        assert caught.value.__suppress_context__


def test_any_other_error_keeps_its_type_and_gains_the_line():
    with pytest.raises(ZeroDivisionError, match=r"(?s)while `mask_mod` was traced.*test_tracing.py:\d+"):
        attend(mask_mod=lambda b, h, q, k: k < 1 // 0)


def test_64_bit_integers_may_index_and_be_compared():
    with jax.enable_x64():
        ids, table = jnp.arange(20, dtype=np.int64) // 7, jnp.eye(3, dtype=np.float64)
        got = attend(mask_mod=lambda b, h, q, k: table[ids[q], ids[k]] > 0)
        np.testing.assert_allclose(got, attend(query_segment_ids=ids), atol=1e-6)
        wide = jnp.array([-(2**63), -(2**32), -(2**31) - 1, -1, 0, 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1] * 2)
        for compare in (jnp.equal, jnp.not_equal, jnp.less, jnp.greater_equal):
            got = attend(mask_mod=lambda b, h, q, k, compare=compare: compare(wide[q], wide[k]))
            np.testing.assert_allclose(got, attend(mask=compare(wide[:, None], wide[None])), atol=1e-6)
        with pytest.raises(NotImplementedError, match="int64 values; cast them to int32"):
            attend(mask_mod=lambda b, h, q, k: ids[q] + ids[k] == 2)


def test_float64_timestamps_are_compared_and_subtracted_before_they_are_rounded():
    with jax.enable_x64():
        times = jnp.asarray(1.7e9 + np.random.default_rng(0).uniform(0, 9, 20))
        got = attend(
            score_mod=lambda s, b, h, q, k: s - (times[q] - times[k]).astype(s.dtype),
            mask_mod=lambda b, h, q, k: times[k] <= times[q],
        )
        elapsed = np.subtract.outer(*[np.asarray(times)] * 2)
        np.testing.assert_allclose(got, attend(np.float32(-elapsed), elapsed >= 0), atol=2e-6)


def test_padding_reaches_no_learned_gradient():
    """Zeros have a norm with no finite slope."""

    def loss(w, padding):
        x = POINTS.at[12:].set(padding)

        def score_mod(s, b, h, q, k):
            return s - jnp.linalg.norm(x[k] @ w) + (w[0, 0] * x[:, 0])[k]

        return attend(score_mod=score_mod, key_value_seq_lengths=12).sum()

    expected, *others = (jax.jit(jax.grad(loss))(POINTS[:16, :4] / 4, padding) for padding in (1.0, 0.0, np.nan))
    for got in others:
        np.testing.assert_allclose(got, expected, rtol=1e-6, equal_nan=False)


def test_the_gradient_of_a_16_bit_table_is_summed_in_float32():
    x = jnp.tile(X, (1, 60, 1, 1))

    def loss(table):
        score_mod = lambda s, b, h, q, k: s + table[k // 600].astype(s.dtype)  # noqa: E731
        return (jax_attn.dot_product_attention(x[:, :1], 0 * x, 1 + jnp.sort(x, axis=1), score_mod=score_mod)).sum()

    narrow, wide = (jax.grad(loss)(jnp.zeros(2, dtype)).astype(np.float32) for dtype in (jnp.bfloat16, np.float32))
    np.testing.assert_allclose(narrow, wide, rtol=2**-7)


def test_float64_stays_float64():
    with jax.enable_x64():
        inputs = make_inputs(2, 20, dim=8, dtype=np.float64) | {"score_mod": mlp, "learned": np.asarray(POINTS, float)}
        with jax.numpy_dtype_promotion("standard"):
            got = harness.run(inputs | {"implementation": "xla"})
    expected = harness.reference.attention(**inputs).values
    for name, x in got.items():
        np.testing.assert_allclose(x, expected[name], rtol=0, atol=1e-12)


def test_other_values_compile_nothing_again(caplog):
    def gradient(number, array):
        def loss(array):
            mask_mod = lambda b, h, q, k: array[q, 0] * array[k, 0] < number  # noqa: E731
            return attend(score_mod=lambda s, b, h, q, k: number * s + array[q - k, h], mask_mod=mask_mod).sum()

        return jax.grad(loss)(array)

    first, other = gradient(0.7, POINTS), POINTS + 1
    with jax.log_compiles():
        second = gradient(1.9, other)
    assert "Compiling" not in caplog.text and not np.allclose(first, second)
