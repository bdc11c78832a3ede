"""The writer's kernel and its loop for narrow floats on a CPU store what NumPy does, and touch nothing else."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import append_to_pages
from jax_attn._kv_cache.writer import quantise, write_tokens
from jax_attn._problem.layout import Layout
from support.kv_caches import LAYOUTS, in_layout, normal, per_token_in_layout


def exported(function):
    """No custom call is allowed in it, so it has the loop."""
    return lambda *arguments: jax.export.export(function, platforms=["cpu"])(*arguments).call(*arguments)


@pytest.mark.parametrize("wrap", [lambda function: function, exported], ids=["kernel", "loop"])
@pytest.mark.parametrize("is_paged", [False, True], ids=["slots", "pages"])
@pytest.mark.parametrize(("name", "layout"), list(zip(LAYOUTS, Layout, strict=True)), ids=list(LAYOUTS))
def test_runs_of_tokens_that_wrap_around_end_early_or_cross_pages(name, layout, is_paged, wrap):
    dtype = jnp.float8_e4m3fn if is_paged else jnp.bfloat16
    tokens, buffer = (
        normal(3, 50, 2, 4).astype(dtype),
        normal(2, *((6, 32) if is_paged else (3, 64)), 2, 4).astype(dtype),
    )
    places = np.where(np.arange(50) < [[50], [20], [47]], (np.arange(50) + np.array([[0], [9], [41]])) % 64, -1)
    if is_paged:
        rows, slots = np.take_along_axis(np.array([[4, 1], [0, 9], [5, 2]]), places // 32, axis=1), places % 32
        rows = np.where(places < 0, -1, rows)
    else:
        rows, slots = np.indices(places.shape)[0], places
    expected, is_written = buffer.copy(), (places >= 0) & (rows < buffer.shape[1])
    expected[1, rows[is_written], slots[is_written]] = tokens[is_written]

    def stored(x):
        return x if is_paged else np.stack([in_layout(layer, name) for layer in x])

    slots, pages = (per_token_in_layout(np.int32(x), name) for x in (slots, rows))
    arguments = stored(buffer), in_layout(tokens, name), slots, pages if is_paged else None, np.int32(1)
    got = wrap(jax.jit(functools.partial(write_tokens, layout)))(*arguments)
    np.testing.assert_array_equal(np.float32(got), np.float32(stored(expected)))


write_to_pages = jax.jit(functools.partial(write_tokens, Layout.BATCH_MAJOR, layer=None), donate_argnums=0)


def test_a_write_that_threads_share_keeps_every_bit_and_the_last_token_for_a_slot():
    rng = np.random.default_rng(0)
    buffer, tokens = (rng.integers(0, 2**16, (*rows, 2, 128), np.uint16) for rows in ((64, 24), (2, 2000)))
    pages, slots = rng.integers(-1, 65, (2, 2000), np.int32), rng.integers(-1, 25, (2, 2000), np.int32)
    got = write_to_pages(jnp.array(buffer.view(jnp.bfloat16)), tokens.view(jnp.bfloat16), slots, pages)
    for page, slot, token in zip(pages.flat, slots.flat, tokens.reshape(-1, 2, 128), strict=True):
        if 0 <= page < 64 and 0 <= slot < 24:
            buffer[page, slot] = token
    np.testing.assert_array_equal(np.asarray(got).view(np.uint16), buffer)


@pytest.mark.interface
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "int8"])
def test_a_write_has_no_loop_and_no_copy_on_a_cpu_and_is_a_scatter_on_a_gpu(dtype):
    buffer, tokens = (jax.ShapeDtypeStruct((*rows, 8, 128), dtype) for rows in ((512, 16), (2, 2048)))
    traced = write_to_pages.trace(buffer, tokens, *[jax.ShapeDtypeStruct((2, 2048), np.int32)] * 2)
    program = traced.lower().compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens.size / 32 and " while(" not in program.as_text()
    for_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"= \"?stablehlo\.(scatter|while|custom_call)\b", for_gpu) == ["scatter"]


@pytest.mark.parametrize(("tokens", "axes"), [((3, 5), 1), ((2, 4), 1), ((3, 4), 2), ((3,), 3)], ids=str)
def test_the_kernel_refuses_tokens_that_do_not_fit(tokens, axes):
    buffer = np.zeros((6, 4), np.float32)
    scatter = jax.ffi.ffi_call("jax_attn_cpu_scatter", buffer, input_output_aliases={0: 0})
    with pytest.raises(Exception, match="tokens that fit the buffer"):
        scatter(
            buffer, np.zeros(tokens, np.float32), np.zeros((3, axes), np.int32), np.zeros(3, bool)
        ).block_until_ready()


@pytest.mark.parametrize("wrap", [lambda function: function, exported], ids=["kernel", "without"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_flagged_tokens_are_stored_as_nan(dtype, wrap):
    tokens, slots = np.ones((1, 3, 1, 2), dtype), np.int32([[2, 0, -1]])
    write = wrap(jax.jit(functools.partial(write_tokens, Layout.BATCH_MAJOR)))
    got = write(np.zeros((1, 3, 1, 2), dtype), tokens, slots, 0 * slots, None, np.array([[False, True, True]]))
    np.testing.assert_array_equal(np.float32(got)[0, :, 0], [[np.nan] * 2, [0, 0], [1, 1]])


def test_appending_to_pages_makes_no_copy_of_the_tokens():
    pages, tokens = (jax.ShapeDtypeStruct((*rows, 8, 128), jnp.bfloat16) for rows in ((512, 16), (2, 2048)))
    where = {"page_table": np.zeros((2, 128), np.int32), "key_value_seq_lengths": np.zeros(2, np.int32)}
    program = jax.jit(append_to_pages, donate_argnums=0).lower(pages, tokens, **where).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens.size / 16


@pytest.mark.parametrize("dim", [24, 20])
def test_a_scale_follows_the_largest_magnitude_wherever_in_its_row_that_is(dim):
    rows = np.where(np.eye(dim), -np.arange(2, dim + 2), 1).astype(np.float32)
    rows = np.concatenate([rows, np.where(np.eye(dim), np.nan, rows)])
    _, scales = quantise(np.dtype(np.int8), rows.astype(jnp.bfloat16))
    np.testing.assert_allclose(scales, abs(rows).max(-1, keepdims=True) / 127, rtol=1e-6)


def test_quantising_makes_no_float32_copy_of_the_tokens():
    tokens = jax.ShapeDtypeStruct((4096, 8, 128), jnp.bfloat16)
    program = jax.jit(functools.partial(quantise, np.dtype(np.int8))).lower(tokens).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * tokens.size


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_write_can_be_transposed(dtype):
    def write(buffer, tokens):
        return write_tokens(Layout.BATCH_MAJOR, buffer, tokens, jnp.array([[3, 1]]), None, None)

    weights = jnp.arange(1, 6, dtype=dtype).reshape(1, 5, 1, 1)
    of_buffer, of_tokens = jax.linear_transpose(write, weights, weights[:, :2])(weights)
    assert (of_buffer.ravel().tolist(), of_tokens.ravel().tolist()) == ([1, 0, 3, 0, 5], [4, 2])
