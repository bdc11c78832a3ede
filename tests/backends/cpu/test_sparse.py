"""The sparse kernels, in every build and on any number of threads. The sanitizers end the run at a stray access."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._extension import native
from support.hard_gradients import dominant_key, large_means
from support.harness import Backend, check
from support.sparse import as_latent, every_sparse_option, random_sparse_case, sparse_inputs
from support.threads import check_on_threads

CPU = Backend("cpu")
sweep = pytest.mark.sweep


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(seed, marks=sweep) for seed in range(102, 120))])
def test_random_lists_and_options(seed):
    inputs, layout = random_sparse_case(seed, CPU.dtypes)
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        check(CPU, inputs, layout=layout)


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype"),
    [(3, 7, 5, jnp.bfloat16), (9, 50, 17, jnp.bfloat16), (67, 33, 33, np.float32), (17, 130, 66, np.float16)],
)
def test_sizes_that_fill_no_vector(heads, dim, value_dim, dtype):
    inputs = sparse_inputs(1, 3, 300, heads, count=170, dim=dim, value_dim=value_dim, dtype=dtype)
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        check(CPU, (as_latent(inputs) if heads < 10 else inputs) | {"return_weights": True})


@pytest.mark.parametrize("case", [dominant_key, large_means])
def test_gradients_are_precise(variant, case):
    inputs = case()
    (batch, queries), keys = inputs["query"].shape[:2], inputs["key"].shape[1]
    check(CPU, inputs | {"indices": np.broadcast_to(np.arange(keys, dtype=np.int32), (batch, queries, 1, keys))})


@pytest.mark.parametrize(
    ("queries", "heads", "block_size", "dtype"),
    [(50, 4, 1, jnp.bfloat16), (30, 4, 64, np.float32), (1, 140, 1, np.float16)],
    ids=["tokens", "blocks", "a decoding step"],
)
def test_no_bit_depends_on_the_number_of_threads(queries, heads, block_size, dtype):
    """The two examples share their keys, and the lists are long enough to be divided into shares."""
    sizes = {"count": 256 // block_size, "block_size": block_size, "dim": 64, "dtype": dtype}
    inputs = sparse_inputs(2, queries, 900, heads, 2, **sizes)
    check_on_threads(inputs | {name: inputs[name][:1] for name in ("key", "value")}, (1, 2, 7, 64))


def test_latent_values_add_to_the_keys_gradient_in_one_order():
    check_on_threads(as_latent(sparse_inputs(1, 100, 300, 4, count=256, dim=64, dtype=np.float32)), (1, 2, 7, 64))


def test_the_largest_entries_stay_in_bounds(variant):
    """An entry times the block size does not fit int32, and the last block is incomplete."""
    inputs = sparse_inputs(keys=100, count=8, block_size=64, dtype=jnp.bfloat16)
    inputs["indices"][..., :5] = 2**26, 2**26 + 1, -(2**26), 2**31 - 1, 1
    check(CPU, inputs)
    check(CPU, inputs | every_sparse_option(inputs))


def test_a_latent_step_copies_no_keys():
    query, key = jnp.zeros((1, 1, 16, 72)), jnp.zeros((1, 2**14, 1, 72))
    step = jax.jit(lambda *arrays: jax_attn.sparse_attention(*arrays[:2], None, arrays[2], value_head_dim=64))
    compiled = step.lower(query, key, jnp.zeros((1, 1, 1, 32), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < key.nbytes // 100
