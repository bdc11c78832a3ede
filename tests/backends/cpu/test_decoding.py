"""The decode kernel in every build: its streams of rows, its 8-bit conversions, and its splits of the keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._extension import native
from support import pools
from support.harness import Backend, assert_matches_reference, check, make_inputs
from support.threads import check_on_threads

CPU = Backend("cpu")
EIGHT_BITS = pytest.mark.parametrize("stored", [pools.INT8, pools.FLOAT8], ids=str)


@pytest.mark.parametrize(("queries", "dtype"), [(1, np.float32), (3, jnp.bfloat16), (16, np.float16)])
def test_a_few_queries(variant, queries, dtype):
    inputs = make_inputs(2, queries, 1100, heads=6, key_heads=2, dim=40, value_dim=24, dtype=dtype)
    inputs |= {"is_causal": True, "causal_alignment": "bottom_right", "key_value_seq_lengths": np.array([1100, 613])}
    check(CPU, inputs)


@pytest.mark.parametrize("stored", [pools.INT8, pytest.param(pools.FLOAT8, marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize(("heads", "key_heads"), [(54, 18), (35, 35)])
def test_a_quantised_cache_with_more_key_heads_than_a_vector_has_lanes(variant, stored, heads, key_heads):
    native.cpu.assume_threads(1)  # So that one work item has all the heads.
    sizes = {"heads": heads, "key_heads": key_heads, "dim": 40, "value_dim": 8}
    pool = pools.Pool([601, 1, 78], [1, 1, 20], dtype=jnp.bfloat16, stored=stored, scales="tokens", **sizes)
    pool.check(CPU, ragged=True)


@pytest.mark.parametrize("stored", [None, pools.INT8, pools.FLOAT8], ids=str)
def test_every_length_of_a_last_tile_with_every_size_of_chunk(stored):
    """Head dims of 232 and 229 take chunks of four, two and one vectors, and a partial one. Seven rows take groups of
    four, two and one."""
    sizes = {"heads": 14, "key_heads": 2, "dim": 232, "value_dim": 229}
    lengths = [*range(1, 19), 31, 33, 57, 63, 64, 65, 127]
    pool = pools.Pool(
        lengths, [1] * len(lengths), dtype=jnp.bfloat16, stored=stored, scales=stored and "tokens", **sizes
    )
    step, arrays = pools.jitted(jax_attn.paged_attention, pool.padded() | {"return_residual": True})
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        output, log_sum_exp = map(np.asarray, step(arrays))
        pool.assert_right(CPU, {"output": output, "log_sum_exp": log_sum_exp})


@EIGHT_BITS
@pytest.mark.parametrize("queries", [1, 17])
def test_every_8_bit_number_is_read_exactly(variant, stored, queries):
    """With one key, the output is the value. The log-sum-exp is the one feature of the key that the query picks."""
    numbers = np.arange(256, dtype=np.uint8).view(stored)
    finite = np.where(np.isnan(numbers.astype(np.float32)), 0, numbers).astype(stored)
    query = np.broadcast_to(np.eye(256, dtype=jnp.bfloat16)[:, None, None], (256, queries, 1, 256))
    output, log_sum_exp = jax_attn.paged_attention(
        query,
        *(x.reshape(1, 1, 1, 256) for x in (finite, numbers)),
        page_table=np.zeros((256, 1), np.int32),
        key_value_seq_lengths=np.ones(256, np.int32),
        key_scales=1.0,
        value_scales=1.0,
        scale=1.0,
        is_causal=False,
        return_residual=True,
    )
    np.testing.assert_array_equal(np.asarray(output[0, -1, 0], np.float32), numbers.astype(np.float32))
    np.testing.assert_array_equal(log_sum_exp[:, -1, 0], finite.astype(np.float32))


@EIGHT_BITS
def test_scales_that_are_not_powers_of_two(variant, stored):
    """The builds with bfloat16 products round each weight together with its value's scale."""
    rng, inputs = np.random.default_rng(0), make_inputs(3, 1, 200, heads=8, key_heads=2, dim=64, dtype=jnp.bfloat16)
    scales = rng.uniform(0.01, 0.03, (3, 200, 2)).astype(np.float32)
    values = (inputs["value"].astype(np.float32) * 40).clip(-127, 127).astype(stored)
    lengths = np.array([200, 2, 1])
    output = jax_attn.paged_attention(
        *(inputs["query"], inputs["key"], values),
        page_table=np.arange(3)[:, None],
        key_value_seq_lengths=lengths,
        value_scales=scales,
    )
    inputs |= {"value": values.astype(np.float32) * scales[..., None], "key_value_seq_lengths": lengths}
    assert_matches_reference(CPU, {"output": np.asarray(output)}, inputs)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_infinite_last_value_stays_infinite(variant, dtype):
    """The last step of a stream is padded. A copy of the last value there, times a weight of 0, would give NaN."""
    inputs = make_inputs(1, 1, 67, heads=2, dim=64, dtype=dtype)
    inputs["value"][0, -1, :, 0] = np.inf
    output = np.asarray(jax_attn.dot_product_attention(inputs["query"], inputs["key"], inputs["value"]), np.float32)
    assert np.isposinf(output[..., 0]).all() and np.isfinite(output[..., 1:]).all()


@pytest.mark.parametrize("threads", [1, 2, 64], ids=["one item", "several splits in an item", "one split in each"])
def test_gradients_are_precise_over_several_splits(threads):
    """Rounded weights are summed for the output's remainder, which matters where the values have a large mean."""
    native.cpu.assume_threads(threads)
    inputs = make_inputs(1, 2, 20_000, heads=2, key_heads=1, dim=64, dtype=jnp.bfloat16)
    inputs["query"] *= 4
    inputs["key"] += 2
    inputs["value"] += 30
    check(CPU, inputs)


@pytest.mark.parametrize("option", ["mask", "mask_mod", "bias", "dropout"])
def test_each_head_of_a_tile_has_its_own_mask_and_scores(option):
    """Without these options, the first head's masks serve for all the heads that share a tile."""
    rng, inputs = np.random.default_rng(0), make_inputs(1, 2, 192, heads=4, key_heads=2, dim=32, dtype=jnp.bfloat16)
    inputs |= {
        "mask": {"mask": rng.random((1, 4, 2, 192)) < np.array([1, 0.5, 0.2, 1])[:, None, None]},
        "mask_mod": {"mask_mod": lambda batch, head, query, key: key >= 50 * head},
        "bias": {"bias": rng.standard_normal((1, 4, 1, 192), np.float32)},
        "dropout": {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)},
    }[option]
    native.cpu.assume_threads(1)
    check(CPU, inputs)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_no_bit_depends_on_which_heads_share_a_tile(dtype):
    """With more threads a tile has fewer heads, and is trimmed to the keys that those heads see."""
    inputs = make_inputs(1, 1, 500, heads=16, key_heads=8, dim=128, dtype=dtype)
    inputs["mask"] = np.arange(500) % 64 < 4 * np.arange(1, 17)[None, :, None, None]
    check_on_threads(inputs, (1, 2, 64))


def test_a_full_tile_of_rows_over_8_bit_values(variant):
    """The weights are read in whole vectors, so under the sanitizers this finds a tile without room after it."""
    sizes = {"heads": 64, "key_heads": 8, "dim": 64}
    native.cpu.assume_threads(1)
    pools.Pool([64], [1], dtype=jnp.bfloat16, stored=pools.INT8, scales="heads", **sizes).check(CPU, ragged=False)
