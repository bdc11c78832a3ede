"""Random combinations of every option against float64, with NaN beyond the lengths."""

import pytest

from harness import check
from random_cases import random_case


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(5, 16))])
@pytest.mark.quick_on("xla")
def test_random_combination(backend, seed):
    inputs, time_major = random_case(seed, dtypes=backend.dtypes)
    check(backend, inputs, time_major=time_major)
