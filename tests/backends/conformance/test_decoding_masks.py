"""With a few queries, the CUDA kernel itself finds the tiles that segment ids, positions or a mask array hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import SM80, assert_matches_reference, make_inputs, on_backends

pytestmark = on_backends("cuda_sm80")
TILE, KEYS = 64, 4 * 64 + 37
# In each example one key is the exception: one at each place in a tile, and the very last.
EXCEPTIONS = np.array([*(place + place % 4 * TILE for place in range(TILE)), KEYS - 1])


def showing(kind, is_shown):
    """Options that show exactly these [B, S] keys to three queries."""
    tokens = np.ones((len(is_shown), 3), np.int32)
    hidden = np.where(np.arange(len(is_shown)) % 2, -5, 5)[:, None]  # Below the queries' value, or above it.
    keys = np.where(is_shown, 1, hidden).astype(np.int32)
    return {
        "segments": {"query_segment_ids": tokens, "key_value_segment_ids": keys},
        "positions": {"query_positions": tokens, "key_value_positions": keys, "local_window_size": (2, 2)},
        "mask": {"mask": is_shown[:, None, None]},
    }[kind]


def decode(inputs, options):
    arrays = {name: x for name, x in (inputs | options).items() if isinstance(x, np.ndarray) and name != "d_output"}
    attend = jax.jit(lambda arrays: jax_attn.dot_product_attention(**options | arrays, return_residual=True))
    return dict(zip(("output", "log_sum_exp"), jax.device_get(attend(arrays)), strict=True))


def check(backend, options):
    inputs = make_inputs(len(EXCEPTIONS), 3, KEYS, heads=2, key_heads=1, dim=16, dtype=jnp.bfloat16)
    assert_matches_reference(backend, decode(inputs, options), inputs | options)


@pytest.mark.parametrize("kind", ["segments", "positions", "mask"])
def test_decoding_sees_one_key_in_a_hidden_tile_and_hides_one_in_a_visible_tile(backend, kind):
    is_exception = np.arange(KEYS) == EXCEPTIONS[:, None]
    for is_shown in (is_exception, ~is_exception):
        check(backend, showing(kind, is_shown))


def test_decoding_sees_the_mask_of_each_head_and_query(backend):
    examples = np.arange(len(EXCEPTIONS))
    is_exception = np.zeros((len(examples), 2, 3, KEYS), bool)
    is_exception[examples, examples % 2, examples % 3, EXCEPTIONS] = True
    for mask in (is_exception, ~is_exception):
        check(backend, {"mask": mask})


@pytest.mark.parametrize("kind", ["segments", "positions", "mask"])
def test_decoding_skips_hidden_tiles(backend, kind):
    if not backend.arch:
        pytest.skip("only the simulator counts instructions")
    inputs = make_inputs(2, 3, 40 * TILE, heads=2, key_heads=1, dim=16, dtype=jnp.bfloat16)

    def products(*tiles):
        with SM80.active() as launches:
            decode(inputs, showing(kind, np.tile(np.isin(np.arange(40 * TILE) // TILE, tiles), (2, 1))))
        ((_, report),) = launches
        return sum(count for opcode, count in report.instructions.items() if opcode.startswith("mma"))

    assert products(*range(40)) == 20 * products(3, 38) > 0
