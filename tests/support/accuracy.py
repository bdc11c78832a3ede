"""The library's error bounds, as docs/reference/accuracy.md gives them.

The yardstick is naive attention in the input dtype, whose errors against float64 may be exceeded by a small factor.
test_accuracy.py checks that the bounds catch planted faults.
"""

import contextlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from support.reference import attention, round_to_tf32

FEW_SUMS = ("d_scale", "d_sinks", "d_alibi_slopes", "d_learned")


class Errors(NamedTuple):
    """Of one array, element by element."""

    got: np.ndarray
    naive: np.ndarray
    sizes: np.ndarray


def assert_accurate(got, inputs, dtype, *, tf32=False, tanh_bits=None):
    """Holds each array in `got` to the rule. `tanh_bits` is the soft cap's precision, if less than float32's."""
    is_precise = inputs.get("precise_gradients", True)
    truth = attention(**inputs, narrow_products=is_precise and (tf32 or jnp.finfo(dtype).bits == 16))
    naive = attention(**inputs, dtype=dtype, tf32=tf32)
    factor = 2 if inputs.get("logits_soft_cap") is None else 3
    for name, actual in slopes_last(got):
        expected = truth.values[name]
        assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
        formats = jnp.finfo(dtype), jnp.finfo(actual.dtype)
        spacing = max(2.0**-10 * tf32, *(float(each.eps) for each in formats))
        actual, finite = np.asarray(actual, np.float64), np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=name)
        errors = Errors(distance(actual, expected), distance(naive.values[name], expected), truth.sizes[name])

        if name == "max_logit":
            check_max_logit(actual, inputs, truth, tf32, tanh_bits)
            continue
        if name == "entry_weights":  # In every dtype they come from float32 scores.
            allowed = (4 * exponent_rounding(truth).max(initial=0) + 2.0**-7 * bool(tf32)) * expected + 2.0**-100
            if inputs.get("logits_soft_cap") is not None and tanh_bits:
                allowed += 2.0**-tanh_bits * inputs["logits_soft_cap"] * 2 * expected
            assert_within(name, errors.got, allowed)
            continue
        if name in FEW_SUMS and errors.got.max(initial=0) > allowance(errors, factor, spacing):
            errors = errors._replace(naive=typical_naive_error(name, inputs, dtype, tf32))
        assert_within(name, errors.got, allowance(errors, factor, spacing))
        if name == "log_sum_exp":
            check_log_sum_exp(actual, inputs, truth, tf32, tanh_bits)
        elif name not in FEW_SUMS and errors.got.size and errors.got.ndim:
            # Below the normal range, a rounding no longer shrinks with the number. float32's may be flushed to zero.
            floor = max(2.0**-100, *(float(each.tiny) for each in formats))
            # A weight's relative error is its exponent's absolute one. Only in float32 is that more than a trifle.
            spacing += exponent_rounding(truth).max(initial=0)
            check_rows(name, errors._replace(sizes=errors.sizes + floor), factor, spacing)


@contextlib.contextmanager
def slopes_may_miss(is_known_case):
    """In a known float32 case, a miss by ALiBi's slopes is an expected failure. Other misses fail."""
    try:
        yield
    except AssertionError as miss:
        if is_known_case and "alibi_slopes" in str(miss):
            pytest.xfail("distances multiply the rounding: a known limit of docs/reference/accuracy.md")
        raise


def slopes_last(arrays):
    """The items of `arrays`, so ordered that `slopes_may_miss` hides no other array's miss."""
    return sorted(arrays.items(), key=lambda item: "alibi_slopes" in item[0])


def distance(x, expected):
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(expected), np.abs(x - expected), 0)


def exponent_rounding(truth):
    """[B,T,N]: one float32 rounding of score - log_sum_exp, at the size of its terms."""
    return 2.0**-23 * (1 + truth.score_terms + distance(0, truth.values["log_sum_exp"]))


def allowance(errors, factor, spacing):
    """For the whole array: `factor` times naive attention's largest error, and one rounding of the largest element."""
    return factor * errors.naive.max(initial=0) + spacing * errors.sizes.max(initial=0)


def check_rows(name, errors, factor, spacing):
    """Each row is judged at its own size, so that the small late rows of a causal pass cannot hide behind the first."""
    row_sizes = errors.sizes.max(axis=-1)
    worst, naive_worst = errors.got.max(axis=-1) / row_sizes, errors.naive.max(axis=-1) / row_sizes
    # In one row naive attention may be exact by luck, so its typical row counts too.
    typical = rms(naive_worst[naive_worst > 0])
    assert_within(f"{name}, relative to its row", worst, factor * np.maximum(naive_worst, typical) + spacing)

    row_sizes = rms(errors.sizes, axis=-1)[..., None]
    assert_within(f"{name}, RMS", rms(errors.got / row_sizes), factor * rms(errors.naive / row_sizes) + spacing / 2)


def check_log_sum_exp(actual, inputs, truth, tf32, tanh_bits):
    """Whatever the dtype, scores are float32: each row is within a few such roundings of its scores' terms."""
    if tf32:
        truth = attention(**inputs | {name: round_to_tf32(inputs[name]) for name in ("query", "key")})
    expected = truth.values["log_sum_exp"]
    allowed = 4 * exponent_rounding(truth)
    if inputs.get("logits_soft_cap") is not None and tanh_bits:
        allowed += 2.0**-tanh_bits * truth.capped_scores
    assert_within("log_sum_exp, against float32's rounding", distance(actual, expected), allowed)


def check_max_logit(actual, inputs, truth, tf32, tanh_bits):
    """It is one score, so it is as exact as the worst of its head's may be."""
    if tf32:
        truth = attention(**inputs | {name: round_to_tf32(inputs[name]) for name in ("query", "key")})
    allowed = 4 * 2.0**-23 * truth.largest_terms
    if inputs.get("logits_soft_cap") is not None and tanh_bits:
        allowed += 2.0**-tanh_bits * inputs["logits_soft_cap"]
    assert_within("max_logit", distance(actual, truth.values["max_logit"]), allowed)


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x), axis=axis)) if x.size else 0.0


def assert_within(what, errors, allowed):
    errors, allowed = np.broadcast_arrays(errors, allowed)
    beyond = ~((errors <= allowed) & np.isfinite(allowed))
    if beyond.any():
        at = tuple(map(int, np.argwhere(beyond)[0]))
        raise AssertionError(
            f"{what}: error {errors[at]:.3g} at {at}, allowed {allowed[at]:.3g}; {beyond.sum()} of {beyond.size} fail"
        )


def typical_naive_error(name, inputs, dtype, tf32):
    """For a gradient that is one sum, or a few, naive attention's error is one draw, and may be nothing by luck.

    This is its root mean square over cotangents that differ from the given one only in the signs of their rows.
    """
    errors = []
    for seed in range(16):
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], inputs["d_output"].shape[:-1])
        flipped = inputs | {"d_output": inputs["d_output"].astype(np.float64) * signs[..., None]}
        if inputs.get("d_log_sum_exp") is not None:
            flipped["d_log_sum_exp"] = inputs["d_log_sum_exp"] * signs
        naive, truth = attention(**flipped, dtype=dtype, tf32=tf32), attention(**flipped)
        errors.append(np.abs(naive.values[name] - truth.values[name]).max())
    return rms(np.array(errors))
