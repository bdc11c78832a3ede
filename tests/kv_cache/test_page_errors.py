"""No token is lost in silence: bad integers and scales raise where they are known, and give NaN where traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.pools import FLOAT8, INT8

pytestmark = pytest.mark.interface
PAGES = np.zeros((2, 6, 4, 2, 8), np.float32)
TOKENS = np.random.default_rng(0).standard_normal((7, 2, 8), np.float32)
OWNERS = np.array([0, 0, 0, 1, 1, 1, 2])
GOOD = {
    "page_table": np.array([[0, 1], [2, 3], [4, -1]]),
    "key_value_seq_lengths": np.array([6, 5, 1]),
    "query_starts": np.array([0, 3, 6, 7]),
    "layer": np.array(1),
}
# What is wrong, the error, and the sequences that it concerns.
FAULTS = {
    "no page": ({"page_table": [[0, -1], [2, 3], [4, -1]]}, r"`page_table\[0, 1\]` is -1", [0]),
    "not in the pool": ({"page_table": [[0, 1], [6, 3], [4, -1]]}, r"`page_table\[1, 0\]` is 6", [1]),
    "beyond the table": ({"key_value_seq_lengths": [9, 5, 1]}, "sequence 0 a length of 9.*room for 8", [0]),
    "below the rows": ({"key_value_seq_lengths": [6, 2, 1]}, "sequence 1 a length of 2.*has 3", [1]),
    "a length of 0": ({"key_value_seq_lengths": [6, 5, 0]}, "sequence 2 a length of 0", [2]),
    "a start beyond the rows": ({"query_starts": [0, 3, 6, 8]}, "entry 3 is 8", [2]),
    "a last start that falls": ({"query_starts": [0, 3, 6, 5]}, "entry 3 is 5", [2]),
    "rows claimed twice": (
        {"query_starts": [0, 3, 2, 7], "key_value_seq_lengths": [6, 5, 5]},
        "entry 2 is 2",
        [0, 1, 2],
    ),
    "no such layer": ({"layer": 2}, "`layer` is 2", [0, 1, 2]),
}


def attend(pages, **arguments):
    return jax_attn.paged_attention(TOKENS, pages, pages, **arguments)


def append(pages, **arguments):
    return jax_attn.append_to_pages(pages, TOKENS, **arguments)


@jax.jit
def step(pages, tokens, scales, places):
    pages, *scales = jax.tree.leaves(jax_attn.append_to_pages(pages, tokens, scales=scales, **places))
    scales = dict(zip(("key_scales", "value_scales"), scales * 2, strict=False))
    return jax_attn.paged_attention(TOKENS, pages, pages, **scales, **places), pages


def with_fault(name, as_array=np.array):
    return {key: as_array(x) for key, x in (GOOD | FAULTS[name][0]).items()}


@pytest.mark.parametrize("function", [append, attend])
@pytest.mark.parametrize("fault", FAULTS)
def test_known_integers_raise(function, fault):
    for as_array in (np.array, jnp.array):
        call = functools.partial(function, **with_fault(fault, as_array))
        for run in (call, functools.partial(jax.eval_shape, call)):  # A trace that closes over them knows them too.
            with pytest.raises(ValueError, match=FAULTS[fault][1]):
                run(PAGES)


def test_a_padded_batch_says_which_rows_are_tokens():
    arguments = {"page_table": [[0], [-1]], "key_value_seq_lengths": [3, 0]}
    tokens = TOKENS[:6].reshape(2, 3, 2, 8)
    with pytest.raises(ValueError, match="pass `query_seq_lengths`"):
        jax_attn.append_to_pages(PAGES[0], tokens, **arguments)
    pages = jax_attn.append_to_pages(PAGES[0], tokens, **arguments, query_seq_lengths=[3, 0])
    np.testing.assert_array_equal(np.asarray(pages)[0, :3], tokens[0])


def test_queries_that_are_not_causal_may_outnumber_the_keys():
    pages = np.broadcast_to(TOKENS[:4], PAGES.shape)
    output = attend(pages, **GOOD | {"key_value_seq_lengths": [1, 1, 1]}, is_causal=False)
    np.testing.assert_allclose(output, np.broadcast_to(TOKENS[0], TOKENS.shape), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(INT8, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_traced_integers_give_their_sequences_nan(dtype, fault):
    pages, scales = PAGES.astype(dtype), PAGES[..., 0] if dtype == INT8 else None
    good, got = (np.asarray(step(pages, TOKENS, scales, places)[0]) for places in (GOOD, with_fault(fault)))
    assert np.isfinite(good).all()
    np.testing.assert_array_equal(got, np.where(np.isin(OWNERS, FAULTS[fault][2])[:, None, None], np.nan, good))


@pytest.mark.parametrize("fault", ["no page", "below the rows"])
def test_a_sequence_that_lost_a_token_stays_nan_once_its_integers_are_right(fault):
    _, pages = step(PAGES, TOKENS, None, with_fault(fault))
    is_nan = np.isnan(attend(pages, **GOOD)).all(axis=(1, 2))
    np.testing.assert_array_equal(is_nan, np.isin(OWNERS, FAULTS[fault][2]))


@pytest.mark.parametrize("scales", [0, [1.0, 0.0], np.inf, jnp.zeros(2)], ids=str)
def test_a_known_scale_of_zero_raises(scales):
    with pytest.raises(ValueError, match="`scales` for all tokens must be finite and not 0"):
        append(PAGES.astype(INT8), scales=scales, **GOOD)
    with pytest.raises(ValueError, match="`value_scales` for all tokens must be finite and not 0"):
        attend(PAGES, value_scales=scales, **GOOD)


@pytest.mark.parametrize("name", ["key_scales", "value_scales"])
def test_a_traced_scale_of_zero_gives_its_head_nan(name):
    output = jax.jit(lambda scales: attend(PAGES, **{name: scales}, **GOOD))(np.float32([1, 0]))
    np.testing.assert_array_equal(np.isnan(output).any(axis=(0, 2)), [False, True])


@pytest.mark.parametrize(
    ("dtype", "scales", "number"),
    [
        (INT8, [0.1, 0.1], np.nan),
        (INT8, [0.1, 0.1], np.inf),
        (INT8, [0.1, 0], 1),
        (FLOAT8, [1, 1], np.inf),
        (FLOAT8, None, 500),
    ],
    ids=str,
)
def test_a_number_that_cannot_be_stored_gives_nan(dtype, scales, number):
    tokens = TOKENS.copy()
    tokens[6, 1, 0] = number
    output, _ = step(PAGES.astype(dtype), tokens, scales and np.float32(scales), GOOD)
    assert np.isnan(output[6, 1]).all() and np.isfinite(output[:, 0]).all()
