"""Inputs for the tests of derivatives."""

import jax
import numpy as np

from support.harness import make_inputs
from support.random_cases import by_both_tokens


def with_lengths(dtype, queries=150, keys=200, **options):
    """Several tiles, and rows that see nothing: beyond a length, before the first key, and for want of any key."""
    return (
        make_inputs(3, queries, keys, heads=2, key_heads=1, dim=32, value_dim=24, dtype=dtype)
        | {"is_causal": True, "query_offset": np.array([keys - queries, -3, 0], np.int32)}
        | {"query_seq_lengths": np.array([queries, queries * 2 // 3, queries], np.int32)}
        | {"key_value_seq_lengths": np.array([keys - 5, keys // 3, 0], np.int32)}
        | options
    )


def with_all_that_is_learned(dtype, queries=70, keys=90):
    rng = np.random.default_rng(0)
    return with_lengths(dtype, queries, keys) | {
        "bias": rng.standard_normal((3, 1, queries, keys), np.float32),
        "scale": np.array(0.2, np.float32),
        "sinks": np.array([0.5, -1], np.float32),
        "logits_soft_cap": 2.0,
        "alibi_slopes": np.array([0.01, 0.1], np.float32),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(0),
        "score_mod": by_both_tokens,
        "learned": rng.standard_normal((2, 16), np.float32),
    }
