"""`score_mod` and `mask_mod` on every backend, against JAX running the same functions at every score."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_attn
from support.harness import BACKENDS, check, make_inputs, recipes, run
from support.random_cases import by_both_tokens, by_distance

MASKS = recipes.masks(18)
rng = np.random.default_rng(0)
KINDS = jnp.asarray(rng.integers(5, size=(2, 400), dtype=np.int32))


def inputs_for(backend, *sizes, learned=None, **options):
    shapes = {name: options.pop(name) for name in ("heads", "key_heads") if name in options}
    inputs = make_inputs(*sizes, **shapes, dtype=backend.dtypes[0 if backend.is_cuda else -1]) | options
    if learned is not None:
        inputs["learned"] = np.random.default_rng(1).standard_normal(learned, np.float32)
    return inputs


@pytest.mark.parametrize("name", MASKS)
def test_the_recipes_for_masks(backend, name):
    check(backend, inputs_for(backend, 1, 18 * 18, heads=1, mask_mod=MASKS[name]))


@pytest.mark.quick_on("xla")
def test_t5(backend):
    def score_mod(table, *arguments):
        # Here no distance lies on a bucket's edge, where float32's logarithm could put it on either side.
        return recipes.t5_bias(table, farthest=101)(*arguments)

    check(backend, inputs_for(backend, 2, 150, 210, learned=(32, 2), score_mod=score_mod))


def test_a_pair_bias(backend):
    def score_mod(table, *arguments):
        return recipes.pair_bias(table, KINDS)(*arguments)

    check(backend, inputs_for(backend, 2, 150, 70, learned=(2, 5, 5), score_mod=score_mod))


def every_kind_of_operand(learned, score, batch, head, query, key):
    """With several look-ups in one array, and a learned scalar."""
    by_tokens = learned[batch, query % 50] * learned[head, 50 + key % 50] + learned[0, abs(query - key) % 100]
    return score * jnp.tanh(learned[0, 0]) + by_tokens + learned[head, KINDS[batch, query] * 5 + KINDS[batch, key]]


@pytest.mark.parametrize("reproducible", [False, True])
def test_gradients_reach_every_kind_of_operand(backend, reproducible):
    options = {"score_mod": every_kind_of_operand, "reproducible": reproducible, "is_causal": True}
    check(backend, inputs_for(backend, 2, 140, 150, learned=(2, 100), **options, query_seq_lengths=np.array([140, 67])))


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_heads_that_share_a_tile(backend, queries):
    options = {"causal_alignment": "bottom_right", "key_value_seq_lengths": np.array([700, 333])}
    options["mask_mod"] = lambda batch, head, query, key: (key <= query) & (key >= 100 * head)
    check(
        backend,
        inputs_for(backend, 2, queries, 700, heads=6, key_heads=2, learned=(6, 16), score_mod=by_distance, **options),
    )


def test_positions_in_any_order(backend):
    positions = {
        "query_positions": rng.integers(90, size=(2, 70)),
        "key_value_positions": rng.integers(90, size=(2, 80)),
    }
    mask_mod = MASKS["dilated"]
    check(
        backend, inputs_for(backend, 2, 70, 80, learned=(2, 16), score_mod=by_distance, mask_mod=mask_mod, **positions)
    )


@pytest.mark.parametrize("shape", [(2, 1, 70, 80), (2, 2, 70, 1)], ids=str)
def test_it_runs_last_and_cannot_reveal_what_a_bias_hides(backend, shape):
    bias = np.where(rng.random(shape) < 0.1, -np.inf, rng.standard_normal(shape)).astype(np.float32)
    options = {"bias": bias, "logits_soft_cap": 3.0, "alibi_slopes": np.float32([0.1, 0.01]), "return_max_logit": True}
    check(backend, inputs_for(backend, 2, 70, 80, score_mod=lambda score, *_: jnp.tanh(score), **options))


def test_the_gradient_of_a_16_bit_bias_that_all_scores_share_is_summed_in_float32(backend):
    """It is the sum of the log-sum-exp's cotangents, times the function's slope. In bfloat16 those would cancel."""
    inputs = inputs_for(backend, 2, 64, 20, score_mod=lambda score, *_: score / 2, bias=np.zeros((1, 1), jnp.bfloat16))
    inputs["d_output"] *= 0
    inputs["d_log_sum_exp"] = np.zeros(inputs["query"].shape[:3], np.float32)
    inputs["d_log_sum_exp"] += np.resize([1 + 2**-10, -1], 64)[None, :, None]
    expected = inputs["d_log_sum_exp"].sum(dtype=np.float64) / 2
    np.testing.assert_allclose(np.float32(run(inputs)["d_bias"]), expected, rtol=0.01)


HIDDEN_NAN = {
    "in the kernel": lambda w, score, b, h, query, key: (
        score + w[h] * jnp.sqrt((query - key + 1).astype(np.float32) + 0 * score)
    ),
    "on diagonals": lambda w, score, b, h, query, key: score + w[h] * jnp.log((query - key + 1).astype(np.float32)),
    "with no slope": lambda w, score, b, h, query, key: (
        score - jnp.sqrt(w[h] ** 2 * (query - key + 1).astype(np.float32))
    ),
    "beyond lengths": lambda w, score, b, h, query, key: (
        score * jnp.tanh(w[h] / (query < 60).astype(np.float32) * (key < 60).astype(np.float32))
    ),
    "hidden by it": lambda w, score, b, h, query, key: (
        score + jnp.log(jnp.exp(w[h] * (key % 2).astype(np.float32)) * ((query + key) % 3).astype(np.float32))
    ),
}


@pytest.mark.parametrize("name", HIDDEN_NAN)
@pytest.mark.quick_on("xla")
def test_what_it_makes_of_a_hidden_score_reaches_no_result(backend, name):
    options = {"is_causal": True, "query_seq_lengths": np.array([60, 31]), "score_mod": HIDDEN_NAN[name]}
    check(backend, inputs_for(backend, 2, 70, learned=(2,), **options))


@pytest.mark.parametrize("reproducible", [False, True])
def test_nan_in_a_visible_score_reaches_the_learned_array(backend, reproducible):
    inputs = inputs_for(backend, 1, 20, learned=(2, 16), score_mod=by_both_tokens, reproducible=reproducible)
    inputs["d_output"][0, 3, 1] = np.nan
    assert np.isnan(run(inputs)["d_learned"][1, 3])


def of_operations(test):
    """Both CUDA families have one code for them, and a long program takes minutes to compile for Hopper's tiles."""
    backends = [each for each in BACKENDS if each.implementation != "cuda_sm90"]
    return pytest.mark.parametrize("backend", backends, ids=str, indirect=True)(test)


def scores_of(function, *columns):
    """`function` of each row of the columns, computed by the kernel. It returns a list, and a head takes each."""
    columns = list(map(jnp.asarray, columns))
    results = range(len(jax.eval_shape(function, *(each[0] for each in columns))))

    def some_scores(chosen):
        def score_mod(score, batch, head, query, key):
            mixed = (lax.select(query + key >= 0, each[batch], jnp.zeros((), each.dtype)) for each in columns)
            return lax.select_n(head, *function(*mixed)[chosen.start : chosen.stop])

        attend = functools.partial(jax_attn.dot_product_attention, score_mod=score_mod, return_max_logit=True)
        return jax.jit(lambda x: attend(x, x, x)[1])(jnp.zeros((len(columns[0]), 1, len(chosen), 8), jnp.bfloat16))

    # Each head computes all the results of its call, so the simulator's time grows with the square of their number.
    return np.concatenate([some_scores(results[at : at + 8]) for at in results[::8]], axis=1)


def assert_as_in_jax(function, *columns, tolerance=0.0):
    def finite(*values):
        """Integers in two exact halves, and floats with numbers for what a score cannot be."""
        results = []
        for x in function(*values):
            if jnp.issubdtype(x.dtype, jnp.floating):
                results.append(jnp.where(x != x, 12345.0, x.astype(np.float32).clip(-1e30, 1e30)))
            else:
                results += [
                    (x.astype(np.int32) >> shift & 0xFFFF).astype(np.float32)
                    for shift in (0, 16)[: 1 + (x.itemsize == 4)]
                ]
        return results

    columns = [each.ravel() for each in np.meshgrid(*columns)]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.stack(jax.jit(jax.vmap(finite))(*columns), axis=1)
    np.testing.assert_allclose(scores_of(finite, *columns), expected, rtol=tolerance, atol=tolerance / 4)


INTEGERS = np.array([-(2**31), -(2**31) + 1, -300, -7, -2, -1, 0, 1, 2, 5, 31, 32, 33, 300, 2**24 + 1, 2**31 - 1])
FLOATS = np.float32(
    [
        -np.inf,
        -3e9,
        -70.0,
        -7.0,
        -2.5,
        -1.0,
        -0.7,
        -0.3,
        -1e-5,
        0.0,
        1e-3,
        0.5,
        0.9,
        1.0,
        1.5,
        3.0,
        49.0,
        88.5,
        7e4,
        5e9,
        np.inf,
        np.nan,
    ]
)
SHIFTS = (lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16"])
@of_operations
def test_integer_operations(backend, dtype):
    def function(a, b):
        divisions = [a // b, a % b, lax.div(a, b), lax.rem(a, b)]
        others = [a + b, a - b, a * b, -a, abs(a), jnp.sign(a), a**3, ~a, a & b, a | b, a ^ b, a.clip(1, b)]
        return [*divisions, *others, *(shift(a, b) for shift in SHIFTS), a < b, a >= b, a == b, a.astype(np.float32)]

    assert_as_in_jax(function, *[INTEGERS.astype(dtype)] * 2)


@of_operations
def test_exact_operations_on_floats(backend):
    def function(a, b):
        roundings = [jnp.floor(a), jnp.ceil(a), jnp.round(a), lax.round(a), jnp.sign(a), abs(a), jnp.isfinite(a)]
        casts = [a.astype(dtype) for dtype in ("int32", "uint32", "int8", "bool", "bfloat16", "float16")]
        logic = [a < b, a <= b, a != b, (a > 0) ^ (b > 0), ~(a > b), jnp.minimum(a, b), jnp.maximum(a, b)]
        return [*roundings, *casts, *logic, a + b, a - b, a * b, lax.rem(a, b)]

    assert_as_in_jax(function, FLOATS, FLOATS)


@of_operations
def test_quotients_and_roots_are_exact_where_they_can_be(backend):
    n = np.arange(1, 200, dtype=np.float32)
    np.testing.assert_array_equal(scores_of(lambda a, b: [a / b, jnp.sqrt(a)], n * n, n), np.stack([n, n], axis=1))


ELEMENTARY = {
    "exponential": ["exp", "exp2", "expm1", "log", "log1p", "logistic", "sqrt", "rsqrt", "cbrt", "erf", "erfc"],
    "trigonometric": ["sin", "cos", "tan", "asin", "acos", "atan"],
    "hyperbolic": ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"],
}


@pytest.mark.parametrize("group", ELEMENTARY)
@of_operations
def test_elementary_functions(backend, group):
    values = np.concatenate([FLOATS, 3 * rng.standard_normal(200, np.float32)])
    values = values[~(abs(values) > 1e5) | np.isinf(values)] if group == "trigonometric" else values
    values = values[abs(np.cos(values.clip(-1e6, 1e6))) > 0.1] if group == "trigonometric" else values
    assert_as_in_jax(lambda x: [getattr(lax, name)(x) for name in ELEMENTARY[group]], values, tolerance=2.0**-17)


@of_operations
def test_signed_zeros_and_small_sines(backend):
    """Negating a `relu` gives -0.0, and `sinc` divides a small sine by its argument."""
    values = np.float32([-0.0, 0.0, -1, 1e-7, -3e-5, 0.01, 0.15, 0.17])
    assert_as_in_jax(lambda a, b: [jnp.arctan2(a, b), jnp.sinc(a)], values, values, tolerance=2.0**-17)


@of_operations
def test_functions_of_two_floats(backend):
    assert_as_in_jax(lambda a, b: [a / b, a**b, jnp.arctan2(a, b), a**-2], *[FLOATS[2:-4]] * 2, tolerance=2.0**-16)


@pytest.mark.parametrize("kind", ["mixed", "of the query"])
def test_indices_out_of_range_follow_jax(backend, kind):
    table = jnp.arange(1, 13, dtype=np.float32).reshape(3, 4)

    def look_ups(i, j):
        filled = table.at[i, j].get(mode="fill", fill_value=-1)
        return [table[i, j], table[i][j], table[:, j][i], filled, jnp.take(table, i, axis=0, fill_value=-2)[1]]

    i, j = (each.ravel() for each in np.meshgrid(*[np.int32([-(2**31), -5, -4, -3, -1, 0, 2, 3, 4, 2**31 - 1])] * 2))
    expected = np.stack(jax.vmap(look_ups)(i, j), axis=1)
    if kind == "mixed":
        return np.testing.assert_array_equal(scores_of(look_ups, i, j), expected)

    def score_mod(score, batch, head, query, key):
        return lax.select_n(head, *look_ups(jnp.asarray(i)[query], jnp.asarray(j)[query]))

    zeros = jnp.zeros((len(i), 5, 8), jnp.bfloat16)
    _, got = jax_attn.dot_product_attention(zeros, zeros[:1], zeros[:1], score_mod=score_mod, return_residual=True)
    np.testing.assert_array_equal(got, expected)
