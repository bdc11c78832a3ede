"""What `sparse_attention` accepts, refuses and explains."""

import jax
import numpy as np
import pytest

import jax_attn
from support.harness import Backend, check
from support.sparse import sparse_inputs

INPUTS = sparse_inputs(2, 5, 30, heads=4, key_heads=2, count=6, dim=8, dtype=np.float32)
ARRAYS = {name: INPUTS[name] for name in ("query", "key", "value", "indices")}
INDICES = INPUTS["indices"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"indices": INDICES[:, :, 0]},
            ValueError,
            r"`indices` must have shape \[batch, q_len, 1 or kv_heads, count\]",
        ),
        ({"indices": INDICES[:, :4]}, ValueError, "`indices` must have shape"),
        ({"indices": INDICES.repeat(2, axis=2)}, ValueError, "`indices` must have shape"),
        ({"indices": INDICES.repeat(2, axis=0)}, ValueError, "`indices` must have shape"),
        ({"indices": INDICES[None]}, ValueError, "`indices` must have shape"),
        ({"indices": INDICES > 0}, TypeError, "`indices` must hold integers"),
        ({"indices": INDICES * 1.0}, TypeError, "`indices` must hold integers"),
        ({"block_size": 0}, ValueError, "`block_size`.* must be positive"),
        ({"block_size": 2.0}, TypeError, "`block_size` must be an integer"),
        ({"return_weights": "yes"}, TypeError, "`return_weights` must be True or False"),
        ({"value": None}, ValueError, "`value_head_dim` to take the values from the keys"),
        ({"value_head_dim": 4}, ValueError, "Pass `value`; or None"),
        ({"value": None, "value_head_dim": 9}, ValueError, "`value_head_dim` must be from 1 to the keys' head dim, 8"),
        ({"mask": np.ones((5, 30), bool)}, TypeError, "takes no `mask`. Its options are scale, is_causal"),
        ({"dropout_rate": 0.5}, TypeError, "takes no `dropout_rate`"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jax_attn.sparse_attention(**ARRAYS | change)


def test_an_index_beyond_int32_does_not_wrap_around():
    wide = np.where(INDICES == -1, 2**32 + 3, INDICES.astype(np.int64))
    np.testing.assert_array_equal(
        jax_attn.sparse_attention(**ARRAYS | {"indices": wide}), jax_attn.sparse_attention(**ARRAYS)
    )


def test_without_a_batch_axis():
    batched = jax_attn.sparse_attention(**ARRAYS, return_residual=True, return_weights=True)
    alone = jax_attn.sparse_attention(*(x[1] for x in ARRAYS.values()), return_residual=True, return_weights=True)
    for got, expected in zip(alone, batched, strict=True):
        np.testing.assert_array_equal(got, expected[1])


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "count"])
def test_empty_axes(empty):
    inputs = sparse_inputs(heads=2, dim=8, dtype=np.float32, **{empty: 0})
    check(Backend("cpu"), inputs | {"return_weights": True, "sinks": np.zeros(2, np.float32)})


def test_a_block_longer_than_the_keys():
    indices = np.zeros((2, 5, 1, 1), np.int32)
    got = jax_attn.sparse_attention(**ARRAYS | {"indices": indices}, block_size=2**30)
    np.testing.assert_allclose(got, jax.nn.dot_product_attention(*list(ARRAYS.values())[:3]), atol=1e-6)


def test_float64_falls_back_with_a_warning():
    with jax.enable_x64(), pytest.warns(UserWarning, match="falls back to `blockwise`"):
        got = jax_attn.sparse_attention(**{name: x.astype(x.dtype.kind + "8") for name, x in ARRAYS.items()})
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, jax_attn.sparse_attention(**ARRAYS), atol=1e-6)


def test_explain_counts_only_the_chosen_keys():
    query, key = (jax.ShapeDtypeStruct((1, 4096, heads, 64), np.float32) for heads in (16, 1))
    found = jax_attn.explain(query, key, key, indices=jax.ShapeDtypeStruct((1, 4096, 1, 4), np.int32), block_size=32)
    assert found.implementation == "cpu"
    assert "forward: each query's chosen keys, for groups of 16 heads" in found.details
    assert found.costs["forward"].flops == 4 * 64 * 16 * 4096 * 128
    assert jax_attn.explain(query, key, key, jax.ShapeDtypeStruct((1, 4096, 1, 4), np.int32), block_size=32) == found
