"""Inputs on which gradients that start from a 16-bit output are far off, since large terms nearly cancel."""

import jax.numpy as jnp
import numpy as np

from support.harness import make_inputs


def dominant_key(dtype=jnp.bfloat16, queries=256):
    """As trained models attend."""
    inputs = make_inputs(queries=queries, dtype=dtype) | {"is_causal": True}
    inputs["query"] += 1
    inputs["key"][:, 0] = 1.6
    return inputs


def large_means(dtype=jnp.bfloat16, queries=80, keys=80):
    """Here the rounding of the weights matters too."""
    inputs = make_inputs(1, queries, keys, dim=32, dtype=dtype) | {"is_causal": False}
    inputs["key"] += 8
    inputs["value"] += 8
    return inputs


def relative_error(got, expected):
    return np.linalg.norm(np.float64(got) - expected) / np.linalg.norm(expected)
