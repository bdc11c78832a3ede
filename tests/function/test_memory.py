"""What the compiled programs hold and copy: nothing quadratic, no transposed or padded input, no tile padding."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from harness import BACKENDS

pytestmark = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.implementation != "xla"], ids=str, indirect=True
)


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


def test_a_shared_bias_gets_no_gradient_for_each_example(backend):
    rows, bias = array(64, 1024, 4, 16), array(1, 1, 1024, 1024, dtype=jnp.float32)
    program = compiled(rows, rows, rows, {"bias": bias}, (0, 1, 2, 3))
    assert temporaries(program) < 10 * rows.size * 2 + 2 * bias.size * 4


def test_workspaces_are_not_padded_to_tiles(backend):
    rows = array(8300, 1, 16, 128)
    assert temporaries(compiled(rows, rows, rows)) < 10 * rows.size * 2


def test_time_major_inputs_and_a_narrower_value_are_read_in_place(backend):
    key, value = array(300, 3, 5, 192), array(300, 3, 5, 128)
    text = compiled(key, key, value, time_major=True).as_text()
    assert "[300,3,5,128]" in text
    assert not re.search(r"\[(3,300,5|3,5,300|5,3,300),\d{3}\]\S* (transpose|copy|fusion)| pad\(", text)
