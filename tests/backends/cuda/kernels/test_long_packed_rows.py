"""In a long row of packed sequences, a block's work does not grow with their number."""

import jax.numpy as jnp
import numpy as np
import pytest

from support.harness import SM80, SM90, check
from support.varlen import padded_case


@pytest.mark.slow
@pytest.mark.parametrize("family", [SM80, SM90], ids=str)
def test_blocks_begin_at_their_own_sequence(family):
    """Each `vote` classifies 32 tiles. Without a range to begin with, a block of the longer row would need more."""
    votes = []
    for count in (20, 100):
        inputs, attend = padded_case([130, 0, 97, 157] * (count // 3), heads=1, dim=16, dtype=jnp.bfloat16)
        with family.active() as launches:
            check(family, inputs | {"reproducible": True}, function=attend)
        totals = [sum(n for name, n in x.instructions.items() if "vote.sync.ballot" in name) for _, x in launches]
        votes.append(np.array(totals) / (count // 3))
    assert len(votes[0]) == 2 and votes[0].all() and (votes[1] < 1.15 * votes[0]).all(), votes
