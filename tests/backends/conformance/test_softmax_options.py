"""`return_max_logit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import check, make_inputs
from support.layouts import TIME_MAJOR

BF16 = jnp.bfloat16


@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (1, 1600), (3, 0)], ids=["tiles", "splits", "no keys"])
def test_the_largest_score_leaves_out_the_sink_and_what_is_hidden(backend, queries, keys):
    inputs = make_inputs(3, queries, keys, dtype=BF16) | {
        "query_seq_lengths": np.array([queries, 0, 1 + queries // 2], np.int32),
        "sinks": np.array([50, -np.inf], np.float32),
        "bias": np.where(np.arange(keys) % 2, -20, 100).astype(np.float32),
        "mask": np.arange(keys) % 2 == 1,
        "return_max_logit": True,
    }
    largest = check(backend, inputs, layout=TIME_MAJOR)["max_logit"]
    assert largest.dtype == np.float32 and (largest < 0).all() and (largest[1] == -np.inf).all()


def test_the_largest_score_has_no_gradient_and_changes_nothing_else(backend):
    query, key, value, _ = make_inputs(queries=20, dtype=BF16).values()
    attend = functools.partial(jax_attn.dot_product_attention, key=key[0], value=value[0], sinks=jnp.ones(2))
    output, largest = attend(query[0], return_max_logit=True)
    assert largest.shape == (2,)
    np.testing.assert_array_equal(output, attend(query[0]))
    assert not jax.jit(jax.grad(lambda x: attend(x, return_max_logit=True)[1].sum()))(query[0]).any()
