"""Head dims above 256."""

import jax.numpy as jnp
import numpy as np
import pytest

from support import derivatives
from support.harness import BACKENDS, check, make_inputs

sweep = pytest.mark.sweep
pytestmark = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.implementation != "cuda_sm90"], ids=str, indirect=True
)


@pytest.mark.parametrize(
    ("dim", "value_dim", "queries", "dtype"),
    [
        (512, 512, 100, jnp.bfloat16),
        *(
            pytest.param(*case, marks=sweep)
            for case in [
                (512, 512, 1, np.float16),
                (264, 328, 70, np.float16),
                (384, 64, 70, jnp.bfloat16),
                (64, 512, 5, jnp.bfloat16),
                (512, 512, 70, np.float32),
            ]
        ),
    ],
    ids=str,
)
def test_both_passes(backend, dim, value_dim, queries, dtype):
    inputs = make_inputs(2, queries, 150, heads=2, key_heads=1, dim=dim, value_dim=value_dim, dtype=dtype)
    options = {"is_causal": True, "causal_alignment": "bottom_right", "key_value_seq_lengths": np.array([150, 77])}
    check(
        backend,
        inputs
        | options
        | ({} if queries != 70 else {"bias": np.ones((70, 150), np.float32), "sinks": np.float32([0, 1])}),
    )


@pytest.mark.slow
def test_the_tangent(backend):
    derivatives.check(backend, make_inputs(1, 70, heads=1, dim=512, dtype=np.float16) | {"is_causal": True}, ["jvp"])
