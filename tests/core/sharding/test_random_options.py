"""The conformance suite's random cases where the score matrix is cut into blocks, so that each option must move."""

import numpy as np
import pytest

from support import harness
from support.meshes import EXPLICIT, make_mesh, run_sharded, sweep
from support.random_cases import random_case
from support.rings import run_ring

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=sweep) for seed in range(2, 16))]),
]


def case(seed):
    return random_case(seed, longest=40, multiple=8, dims=(8, 12), dtypes=(np.float16,))


@pytest.mark.parametrize("split", [{"t": "x"}, {"s": "x"}], ids=["queries", "keys"])
def test_on_a_mesh(seed, split):
    inputs, layout = case(seed)
    got, _ = run_sharded(harness.poison_beyond_lengths(inputs), make_mesh(EXPLICIT, x=4), split, layout=layout)
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)


def test_in_a_ring(seed):
    inputs, layout = case(seed)
    inputs = {name: x for name, x in inputs.items() if name not in ("bias", "mask")}
    got, _ = run_ring(inputs, zigzag=seed % 2 == 0, layout=layout)
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)
