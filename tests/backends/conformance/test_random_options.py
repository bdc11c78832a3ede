"""Random combinations of every option against float64, with NaN beyond the lengths."""

import numpy as np
import pytest

from support.accuracy import slopes_may_miss
from support.harness import check, make_inputs
from support.random_cases import random_case
from support.random_programs import LEARNED, random_mask_with_keys, random_score_mod


@pytest.mark.parametrize(
    "seed", [0, 2, 4, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in (1, 3, *range(5, 16)))]
)
@pytest.mark.quick_on("xla")
def test_random_combination(backend, seed):
    inputs, layout = random_case(seed, dtypes=backend.dtypes)
    with slopes_may_miss((backend.implementation, seed) == ("cpu", 1)):
        check(backend, inputs, layout=layout)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 24))])
def test_random_functions(backend, seed):
    inputs = make_inputs(2, 140, 197, dim=16, dtype=backend.dtypes[0 if backend.is_cuda else -1], seed=seed)
    inputs["learned"] = np.random.default_rng(seed).standard_normal((2, LEARNED), np.float32)
    functions = {"score_mod": random_score_mod(seed, 2, 200), "mask_mod": random_mask_with_keys(seed, 2, 200)}
    check(backend, inputs | functions | {"query_offset": np.array([-7, 40]), "reproducible": seed % 2 == 0})
