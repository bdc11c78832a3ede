"""What the compiled programs hold and copy: nothing quadratic, no transposed or padded input, no tile padding."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from support.harness import BACKENDS

pytestmark = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.implementation != "xla"], ids=str, indirect=True
)
kernels_only = pytest.mark.usefixtures("not_blockwise")


@pytest.fixture
def not_blockwise(backend):
    if backend.implementation == "blockwise":
        pytest.skip("a block is float32 and spans the batch, so it outweighs these short inputs")


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(query, key, value, options=None, differentiated=(0, 1, 2), **static):
    def both_passes(query, key, value, options):
        def attend(query, key, value, bias):
            return jax_attn.dot_product_attention(query, key, value, **options | {"bias": bias}, **static)

        output, pull_back = jax.vjp(attend, query, key, value, options.get("bias"))
        return [pull_back(output)[index] for index in differentiated]

    return jax.jit(both_passes).lower(query, key, value, options or {}).compile()


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def test_memory_is_linear_with_broadcast_masks_and_biases(backend):
    rows, length = array(2, 32768, 8, 64), 32768
    options = {"mask": array(2, 1, 1, length, dtype=bool), "bias": array(1, 8, 1, length, dtype=jnp.float32)}
    program = compiled(rows, rows, rows, options, (0, 1, 2, 3), is_causal=True, reproducible=True)
    assert temporaries(program) < 10 * rows.size * 2


@kernels_only
def test_a_shared_bias_gets_no_gradient_for_each_example(backend):
    rows, bias = array(64, 1024, 4, 16), array(1, 1, 1024, 1024, dtype=jnp.float32)
    program = compiled(rows, rows, rows, {"bias": bias}, (0, 1, 2, 3))
    assert temporaries(program) < 10 * rows.size * 2 + 2 * bias.size * 4


@kernels_only
def test_workspaces_are_not_padded_to_tiles(backend):
    rows = array(8300, 1, 16, 128)
    assert temporaries(compiled(rows, rows, rows)) < 10 * rows.size * 2


def test_time_major_inputs_and_a_narrower_value_are_read_in_place(backend):
    key, value = array(300, 3, 5, 192), array(300, 3, 5, 128)
    text = compiled(key, key, value, time_major=True).as_text()
    assert "[300,3,5,128]" in text
    assert not re.search(r"\[(3,300,5|3,5,300|5,3,300),\d{3}\]\S* (transpose|copy|fusion)| pad\(", text)


def test_heads_first_inputs_are_read_in_place(backend):
    key, value = array(3, 5, 300, 192), array(3, 5, 300, 128)
    text = compiled(key, key, value, heads_first=True).as_text()
    assert "[3,5,300,128]" in text
    assert not re.search(r"\[(3,300,5|300,3,5|5,3,300),\d{3}\]\S* (transpose|copy|fusion)| pad\(", text)


def test_keys_that_vmap_shares_are_never_copied(backend):
    queries, keys = array(64, 1, 8, 64), array(8192, 8, 64)
    attend = jax.vmap(jax_attn.dot_product_attention, (0, None, None))
    assert temporaries(jax.jit(attend).lower(queries, keys, keys).compile()) < 16 << 20


@pytest.mark.parametrize("options", [{}, {"key_value_seq_lengths": array(64, dtype=jnp.int32)}], ids=["alike", "own"])
@kernels_only
def test_shared_keys_get_no_gradient_for_each_example(backend, options):
    queries, keys = array(64, 16, 8, 64), array(1, 8192, 8, 64)
    assert temporaries(compiled(queries, keys, keys, options)) < 20 * keys.size * 2


def test_the_gradient_of_a_bias_that_vmap_shares_costs_what_it_does_in_a_batch(backend):
    def gradient_through(attend):
        step = jax.grad(lambda x, bias: jax.jit(attend)(x, x, x, bias).astype(jnp.float32).sum(), 1)
        return jax.jit(step).lower(array(32, 1024, 8, 16), array(8, 1024, 1024, dtype=jnp.float32)).compile()

    mapped = jax.vmap(jax.jit(jax_attn.dot_product_attention), (0, 0, 0, None))
    assert temporaries(gradient_through(mapped)) <= 1.1 * temporaries(gradient_through(jax_attn.dot_product_attention))
