"""The rule of accuracy and the random cases can themselves be trusted to fail."""

import jax.numpy as jnp
import numpy as np
import pytest

from support import reference
from support.accuracy import assert_accurate
from support.harness import make_inputs
from support.random_cases import random_case

ARRAYS = ("output", "d_query", "d_key", "d_value")


@pytest.fixture(scope="module", params=["bfloat16", "float16", "float32"])
def case(request):
    """A causal pass, whose late rows are ten times smaller than its first; and its right results, rounded once."""
    dtype = jnp.dtype(request.param)
    inputs = make_inputs(1, 450, heads=1, dtype=dtype) | {"is_causal": True}
    truth = reference.attention(**inputs).values
    right = {name: truth[name].astype(dtype) for name in ARRAYS}
    return inputs, right | {"log_sum_exp": truth["log_sum_exp"].astype(np.float32)}, dtype


def assert_refused(case, name, rows, change, message):
    inputs, right, dtype = case
    wrong = right[name].copy()
    wrong[:, rows] = change(wrong[:, rows].astype(np.float32))
    with pytest.raises(AssertionError, match=f"{name}{message}"):
        assert_accurate({name: wrong}, inputs, dtype)


def test_right_results_pass(case):
    inputs, right, dtype = case
    assert_accurate(right, inputs, dtype)


@pytest.mark.parametrize("name", ARRAYS)
def test_a_fault_of_five_percent_in_late_rows_fails(case, name):
    assert_refused(case, name, np.s_[440:], lambda x: 1.05 * x, "")


@pytest.mark.parametrize("name", ARRAYS)
def test_one_lost_row_fails(case, name):
    assert_refused(case, name, -1, np.zeros_like, "")


@pytest.mark.parametrize("case", ["bfloat16"], indirect=True)
def test_a_fault_too_small_for_any_one_row_fails_by_its_rms(case):
    assert_refused(case, "output", np.s_[20:], lambda x: x + 0.007 * abs(x).max(axis=-1, keepdims=True), ", RMS")


@pytest.mark.parametrize("change", [lambda x: x + 1e-4, lambda x: x.astype(jnp.bfloat16)], ids=["off", "rounded"])
def test_a_log_sum_exp_that_is_off_in_one_row_fails(case, change):
    assert_refused(case, "log_sum_exp", -1, change, "")


@pytest.mark.parametrize("seed", [*range(16), *range(100, 115)])
def test_a_random_case_has_visible_scores(seed):
    inputs, _ = random_case(seed, longest=60, dims=(8,))
    results = reference.attention(**inputs | {"dropout_rate": 0}).values
    assert results["output"].any(axis=-1).mean() >= 0.2 and results["d_value"].any()
