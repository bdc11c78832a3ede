"""What the migration guides and the model recipes say to write gives the original's results.

flash-attn and TransformerEngine need a GPU, so their masks are restated here from their documentation.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.kv_caches import normal
from support.manual import quoted, run_samples, table_after

FLASH, ENGINE = "migration/flash-attn.md", "migration/transformer-engine.md"
PYTORCH, FLEX = "migration/pytorch.md", "migration/flex-attention.md"
QUERIES, KEYS = 6, 11
# The variables that the tables use.
GIVEN = SimpleNamespace(
    q_len=QUERIES,
    kv_len=KEYS,
    left=3,
    right=1,
    size=4,
    starts=jnp.array([0, 4]),
    q_lengths=np.array([6, 3]),
    kv_lengths=np.array([9, 7]),
    attention_mask=normal(2, 1, QUERIES, KEYS) > 0,
)
B, I, J = np.indices((2, QUERIES, KEYS))  # noqa: E741  The sequence, the query and the key.


def keywords(cell):
    return eval(f"dict({''.join(quoted(cell))})", vars(GIVEN).copy())


def visible(**options):
    query, key = np.zeros((2, QUERIES, 1, 8), np.float32), np.zeros((2, KEYS, 1, 8), np.float32)
    identity = np.eye(KEYS, dtype=np.float32)[None, :, None]
    return np.asarray(jax_attn.dot_product_attention(query, key, identity, **options))[:, :, 0] > 0


def flash_mask(causal=False, window_size=(-1, -1), attention_chunk=0, cache_seqlens=(KEYS, KEYS), cache_leftpad=(0, 0)):
    lengths, (left, right) = np.asarray(cache_seqlens)[B], window_size
    position = I + lengths - QUERIES
    shown = (np.asarray(cache_leftpad)[B] <= J) & (lengths > J)
    shown &= (left < 0 or position - left <= J) & (right < 0 or position + right >= J) & (not causal or position >= J)
    return shown & (not attention_chunk or position // attention_chunk == J // attention_chunk)


@pytest.mark.parametrize(("theirs", "ours"), table_after("## Masks", FLASH))
@pytest.mark.parametrize("causal", [{}, {"causal": True}])
def test_flash_attns_masks(theirs, ours, causal):
    theirs, ours = keywords(theirs), keywords(ours)
    if causal and "causal" not in theirs:  # Each row holds beside the causal one too.
        theirs, ours = theirs | causal, ours | {"is_causal": True, "causal_alignment": "bottom_right"}
    np.testing.assert_array_equal(visible(**ours), flash_mask(**theirs))


def test_transformer_engines_masks():
    q_lengths, kv_lengths = GIVEN.q_lengths[B], GIVEN.kv_lengths[B]
    padding = (q_lengths > I) & (kv_lengths > J)
    expected = {
        "no_mask": J >= 0,
        "padding": padding,
        "causal": J <= I,
        "padding_causal": padding & (J <= I),
        "causal_bottom_right": J <= I + KEYS - QUERIES,
        "padding_causal_bottom_right": padding & (I + kv_lengths - q_lengths >= J),
        "arbitrary": ~GIVEN.attention_mask[:, 0],
    }
    rows = {quoted(name)[0].strip('"'): keywords(ours) for name, ours in table_after("## Mask types", ENGINE)}
    assert rows.keys() == expected.keys()
    for name, options in rows.items():
        np.testing.assert_array_equal(visible(**options), expected[name], name)


def test_pytorchs_lower_right_mask_ignores_the_padding():
    rows = table_after("## scaled_dot_product_attention", PYTORCH)
    options = keywords(next(ours for theirs, ours in rows if "causal_lower_right" in theirs))
    expected = (J <= I + KEYS - QUERIES) & (GIVEN.kv_lengths[B] > J)
    np.testing.assert_array_equal(visible(key_value_seq_lengths=GIVEN.kv_lengths, **options), expected)


@pytest.mark.slow
def test_the_evoformer_recipe_and_its_gradients_are_the_unfused_ones():
    fused = run_samples("guides/models.md")["evoformer_attention"]

    def unfused(query, key, value, gate, pair_bias, row_mask):
        scores = jnp.einsum("rqhd,rkhd->rhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(scores + (pair_bias[None] + 1e9 * (row_mask[:, None, None] - 1)))
        return jax.nn.sigmoid(gate) * jnp.einsum("rhqk,rkhd->rqhd", weights, value)

    arrays, row_mask = (*normal(4, 5, 70, 2, 8), normal(2, 70, 70)), (normal(5, 70) > -1).astype(np.float32)

    def results(function):
        output, pull_back = jax.vjp(lambda *arrays: function(*arrays, row_mask), *arrays)
        return output, *pull_back(jnp.cos(output))

    for got, expected in zip(results(fused), results(unfused), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-5)

    rows, residues = 64, 1024
    shapes = [(rows, residues, 2, 8)] * 4 + [(2, residues, residues), (rows, residues)]
    gradient = jax.jit(jax.grad(lambda *arrays: fused(*arrays).sum(), 4))
    program = gradient.lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * residues**2, "the bias or the mask was expanded"


@pytest.mark.peers
@pytest.mark.parametrize(("theirs", "ours"), table_after("## Inside the functions", FLEX))
def test_flex_attentions_renames_compute_the_same_inside_a_score_mod(theirs, ours):
    import torch

    x, v = np.float32(-1.7), normal(5)
    one, row = np.ones((1, 1, 1), np.float32), jnp.asarray(v[None])
    for their_code, our_code in zip(quoted(theirs), quoted(ours), strict=True):
        given = {"torch": torch, "x": torch.tensor(x), "v": torch.tensor(v), "q_idx": torch.tensor(6)}
        expected = np.asarray(eval(their_code, given))

        def score_mod(score, batch, head, q_idx, kv_idx, our_code=our_code, shape=expected.shape):
            result = jnp.asarray(eval(our_code, {"jax": jax, "jnp": jnp, "x": score, "v": row[kv_idx], "q_idx": q_idx}))
            assert result.shape == shape
            return result.astype(jnp.float32).sum()

        # With a single key, the log-sum-exp is the score.
        options = {"score_mod": score_mod, "query_offset": 6, "return_residual": True}
        _, score = jax_attn.dot_product_attention(one, one * x, one, **options)
        np.testing.assert_allclose(score.item(), expected.sum(), atol=1e-5, err_msg=our_code)
