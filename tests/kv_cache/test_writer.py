"""The writer's loop for narrow floats on a CPU stores what NumPy does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._kv_cache.writer import write_tokens
from jax_attn._problem.layout import Layout
from support.kv_caches import LAYOUTS, in_layout, normal, per_token_in_layout


@pytest.mark.parametrize("is_paged", [False, True], ids=["slots", "pages"])
@pytest.mark.parametrize(("name", "layout"), list(zip(LAYOUTS, Layout, strict=True)), ids=list(LAYOUTS))
def test_runs_of_tokens_that_wrap_around_end_early_or_cross_pages(name, layout, is_paged):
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
    got = jax.jit(write_tokens, static_argnums=0)(layout, *arguments)
    np.testing.assert_array_equal(np.float32(got), np.float32(stored(expected)))
