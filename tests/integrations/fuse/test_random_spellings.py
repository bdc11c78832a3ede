"""Whatever is drawn, the fused function has the original's results and gradients."""

import jax
import numpy as np
import pytest

import jax_attn
from support.fusing import largest_error, results_and_gradients
from support.random_spellings import LOOK_ALIKES, Spelling

pytestmark = [pytest.mark.interface, pytest.mark.filterwarnings("ignore:jax_attn.fuse changes nothing")]


def seeds(quick, slow, sweep):
    def marks(seed):
        return () if seed < quick else pytest.mark.slow if seed < slow else pytest.mark.sweep

    return [pytest.param(seed, marks=marks(seed)) for seed in range(sweep)]


def compare(spelling):
    """Returns whether the attention was fused."""
    fused = jax_attn.fuse(spelling)
    (results, gradients), (expected, expected_gradients) = (
        results_and_gradients(each, spelling.arrays) for each in (fused, spelling)
    )
    report = fused.explain(spelling.arrays)
    print(*spelling.choices, report)
    # Only the original's numbers are promised. test_masked_rows.py has the cases where NaN is kept too.
    results = jax.tree.map(lambda x, y: np.where(np.isnan(y), y, x), results, expected)
    assert largest_error(results, expected) <= spelling.tolerance
    if all(np.isfinite(x).all() for x in jax.tree.leaves(expected_gradients)):
        assert largest_error(gradients, expected_gradients, floor=0.3) <= spelling.tolerance
    return [site.implementation for site in report.sites] == ["cpu"]


@pytest.mark.parametrize("seed", seeds(12, 50, 600))
def test_a_spelling_is_fused(seed):
    spelling = Spelling(seed)
    assert compare(spelling) or "may stay" in spelling.choices


@pytest.mark.parametrize("seed", seeds(0, len(LOOK_ALIKES), 20 * len(LOOK_ALIKES)))
def test_a_look_alike_keeps_its_results(seed):
    assert not compare(Spelling(seed, LOOK_ALIKES[seed % len(LOOK_ALIKES)]))
