"""Sizes at which 16-bit grids and 32-bit offsets overflow."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import assert_matches_reference, make_inputs, run

BF16 = jnp.bfloat16
pytestmark = pytest.mark.sweep


def test_more_sequences_than_a_grid_axis_holds(backend):
    """Most are empty, which keeps the simulator quick."""
    kept = np.array([0, 65535, 65536, 79999])
    inputs = make_inputs(80_000, 16, heads=1, dim=8, dtype=BF16)
    lengths = np.where(np.isin(np.arange(80_000), kept), 16, 0).astype(np.int32)
    if backend.arch:
        arrays = [inputs[name] for name in ("query", "key", "value")]
        got = {"output": np.asarray(jax_attn.dot_product_attention(*arrays, query_seq_lengths=lengths))}
    else:
        got = run(inputs | {"query_seq_lengths": lengths})
    assert not got["output"][lengths == 0].any()
    assert_matches_reference(backend, *({name: x[kept] for name, x in arrays.items()} for arrays in (got, inputs)))


def test_thousands_of_single_positions(backend):
    if backend.arch:
        pytest.skip("too many blocks to simulate; the same call at a batch of 37 is among the cases")
    inputs = make_inputs(8300, 1, heads=16, dim=128, dtype=BF16)
    got = run(inputs)
    np.testing.assert_array_equal(got["d_value"], inputs["d_output"])
    assert max(np.abs(got[name]).max() for name in ("d_query", "d_key")) < 1e-4


def test_a_batch_stride_of_two_to_the_thirty(backend):
    """The cache is 6 GiB of address space, of which only the filled rows are ever touched."""
    if backend.implementation == "xla":
        pytest.skip("it reads the whole cache")
    inputs = make_inputs(3, 1, 5, heads=1, dim=128, dtype=BF16)
    inputs["value"] = inputs["key"]
    cache = np.frombuffer(mmap.mmap(-1, 3 * 2**31), BF16).reshape(3, 2**23, 1, 128)
    cache[:, :5] = inputs["key"]
    attend = jax.jit(lambda query, cache: jax_attn.dot_product_attention(query, cache, cache, key_value_seq_lengths=5))
    assert_matches_reference(backend, {"output": np.asarray(attend(inputs["query"], cache))}, inputs)
