"""`append_to_pages`, and what `paged_attention` refuses, copies and explains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import Backend
from support.pool_model import ServedPool
from support.pools import FLOAT8, INT8, Pool

pytestmark = pytest.mark.interface
BF16 = np.dtype(jnp.bfloat16)
TABLE = np.array([[5, 2, 0], [1, 4, -1], [3, 6, 7]], np.int32)
PLACES = {"page_table": TABLE, "key_value_seq_lengths": np.array([9, 3, 6], np.int32)}
STARTS, ROWS = np.array([0, 6, 7, 10], np.int32), np.array([6, 1, 3], np.int32)
TOKENS = np.random.default_rng(0).standard_normal((12, 2, 8), np.float32)
# The page and the slot of each token. The last two rows are spare.
WRITTEN = {0: (5, 3), 1: (2, 0), 2: (2, 1), 3: (2, 2), 4: (2, 3), 5: (0, 0), 6: (1, 2), 7: (3, 3), 8: (6, 0), 9: (6, 1)}
append = jax.jit(jax_attn.append_to_pages)


@pytest.mark.parametrize("dtype", [np.float32, BF16, FLOAT8], ids=str)
@pytest.mark.parametrize("ragged", [True, False])
def test_tokens_go_to_their_slots_and_nowhere_else(dtype, ragged):
    expected = np.full((2, 8, 4, 2, 8), 7, dtype)
    if ragged:
        got = append(expected, TOKENS, query_starts=STARTS, layer=1, **PLACES)
    else:
        got = append(
            expected,
            np.stack([np.roll(TOKENS, -at, 0)[:6] for at in STARTS[:-1]]),
            query_seq_lengths=ROWS,
            layer=1,
            **PLACES,
        )
    for token, place in WRITTEN.items():
        expected[1][place] = TOKENS[token].astype(dtype)
    np.testing.assert_array_equal(np.asarray(got, float), expected.astype(float))


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=str)
@pytest.mark.parametrize(
    "bad",
    [
        {"layer": -1},
        {"layer": 2},
        {"key_value_seq_lengths": np.array([2**31 - 1, -5, 100])},
        {"page_table": np.full_like(TABLE, -1)},
        {"query_starts": np.array([-1, 13, 2**31 - 1, -(2**31)])},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_a_token_with_no_place_is_left_out(dtype, bad):
    got = append(np.zeros((2, 8, 4, 2, 8), dtype), TOKENS, **PLACES | {"query_starts": STARTS, "layer": 1} | bad)
    assert not np.asarray(got, float).any()


@pytest.mark.parametrize(("dtype", "error"), [(INT8, 0.5 / 127), (FLOAT8, 2**-4)], ids=["int8", "float8"])
def test_quantising(dtype, error):
    pages, (page, slot) = np.zeros((8, 4, 2, 8), dtype), np.array(list(WRITTEN.values())).T
    tokens = TOKENS * np.float32(10) ** np.arange(-6, 6, dtype=np.float32)[:, None, None]
    tokens[2], tokens[3, 0, 0] = 0, np.nan
    stored, scales = jax.device_get(
        append(pages, tokens, scales=np.zeros((8, 4, 2), np.float32), query_starts=STARTS, **PLACES)
    )
    errors = abs((stored.astype(float) * scales[..., None])[page, slot] - tokens[:10]).max(axis=-1)
    assert np.isnan(scales[2, 2, 0]) and np.sum(errors <= 1.001 * error * abs(tokens[:10]).max(axis=-1)) == 19

    largest = 127 if dtype == INT8 else 448
    stored, scales = append(pages, TOKENS, scales=np.float32([1, 2]) / largest, query_starts=STARTS, **PLACES)
    found = np.asarray(stored, float)[page, slot] * np.asarray(scales)[:, None]
    np.testing.assert_allclose(found, TOKENS[:10].clip([[-1], [-2]], [[1], [2]]), rtol=0, atol=2 * error)


@pytest.mark.parametrize("dtype", [np.float32, BF16, INT8, FLOAT8], ids=str)
@pytest.mark.slow
def test_a_scan_over_layers_copies_no_page(dtype):
    def step(pages, scales, x):
        def one_layer(carry, layer):
            pages, scales, x = carry
            pages, scales = jax_attn.append_to_pages(
                pages, x, scales=scales, layer=layer, query_starts=STARTS, **PLACES
            )
            x = jax_attn.paged_attention(
                x, pages, None, key_scales=scales, value_head_dim=8, layer=layer, query_starts=STARTS, **PLACES
            )
            return (pages, scales, x), None

        return jax.lax.scan(one_layer, (pages, scales, x), jnp.arange(3))[0]

    pages, scales = jax.ShapeDtypeStruct((3, 2**15, 4, 2, 8), dtype), jax.ShapeDtypeStruct((3, 2**15, 4, 2), np.float32)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(pages, scales, TOKENS).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 3, 4])
def test_the_model_of_a_pool_in_the_other_dtypes(seed):
    """The conformance suite runs it in int8 on every implementation."""
    ServedPool(seed).check(Backend("cpu"))


@pytest.mark.slow
def test_plain_jax_takes_a_long_sequence_of_a_ragged_call_in_blocks():
    pool = Pool([9, 300], [3, 290], dtype=np.float32, heads=1, key_heads=1, dim=8)
    with Backend("blockwise").active():
        pool.check(Backend("blockwise"), ragged=True, mask_mod=chunks_of_own_size, local_window_size=(100, 0))


def near_and_scaled(score, batch, head, query, key):
    return score * jnp.log(2.0 + (query + batch).astype(np.float32)) - (abs(key - query) // (1 + batch)).astype(
        np.float32
    )


def chunks_of_own_size(batch, head, query, key):
    return (query - key < 5 + batch) | (query // (8 + batch) == key // 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "implementation", ["cpu", "blockwise", "cuda_sm80", pytest.param("xla", marks=pytest.mark.sweep)]
)
def test_temporaries_do_not_grow_with_sequences_times_rows(implementation):
    """It compiles for 6,400 sequences and 102,400 rows. One byte for each pair would be 625 MiB."""
    sequences, rows = 6400, 102400

    def step(pages, x, places):
        pages = jax_attn.append_to_pages(pages, x, **places)
        functions = {"score_mod": near_and_scaled, "mask_mod": chunks_of_own_size}
        return jax_attn.paged_attention(x, pages, pages, **places, **functions), pages

    shapes = {"page_table": (sequences, 2), "key_value_seq_lengths": (sequences,), "query_starts": (sequences + 1,)}
    places = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()}
    pages, x = (jax.ShapeDtypeStruct((*leading, 1, 8), np.float32) for leading in [(sequences, 16), (rows,)])
    with Backend(implementation, arch="sm_80" if "cuda" in implementation else None).active():
        program = jax.jit(step, donate_argnums=0).lower(pages, x, places).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**26


GOOD = Pool([40, 7], [1, 3], dtype=np.float32).ragged()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_starts": None}, "pass `query_starts`"),
        ({"query_starts": [0, 1]}, "one entry more"),
        ({"query_seq_lengths": 1}, "Leave `query_seq_lengths` out"),
        ({"query": GOOD["query"][..., :8]}, "the head dim of `key_pages`"),
        ({"query": GOOD["query"][:, :3]}, "a multiple of its heads"),
        ({"query": np.zeros((7, 4, 32), int)}, "`query` must have a floating-point"),
        ({"key_pages": np.zeros(GOOD["key_pages"].shape, np.int16)}, "`key_pages` must be"),
        ({"value_pages": GOOD["value_pages"][1:]}, "`value_pages` must have the shape"),
        ({"value_pages": None}, "`value_head_dim`"),
        ({"value_head_dim": 8}, "or None for it"),
        ({"value_pages": None, "value_head_dim": 33}, "from 1 to"),
        ({"value_pages": None, "value_head_dim": 8, "value_scales": 1.0}, "Leave `value_scales` out"),
        ({"value_pages": np.zeros(GOOD["value_pages"].shape, INT8)}, "int8 pages need `value_scales`"),
        ({"key_scales": np.ones(3)}, "`key_scales` must be a scalar"),
        ({"layer": 0}, r"With `layer`, `key_pages` must have the shape \[layers"),
        ({"key_pages": GOOD["key_pages"][None], "layer": 1}, "`layer` is 1, but"),
        ({"page_table": np.zeros((2, 3))}, "`page_table` must hold integers"),
        ({"page_table": np.zeros(2, int)}, "`page_table` must have the shape"),
        ({"key_value_seq_lengths": [1, 2, 3]}, "`key_value_seq_lengths` has shape"),
        ({"mask": np.ones(1, bool)}, "takes no `mask`"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(changes, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.eval_shape(lambda: jax_attn.paged_attention(**GOOD | changes))


def test_a_fixed_scale_may_be_an_integer_and_a_chosen_one_not():
    once, twice = (jax_attn.paged_attention(**GOOD, value_scales=scale) for scale in (1.0, 2))
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-6)
    with pytest.raises(TypeError, match="must be float32"):
        append(np.zeros((8, 4, 2, 8), INT8), TOKENS, scales=np.zeros((8, 4, 2), INT8), query_starts=STARTS, **PLACES)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_it_has_no_derivative(transform):
    with pytest.raises(NotImplementedError, match="are for inference"):
        jax.eval_shape(transform(lambda x: jax_attn.paged_attention(**GOOD | {"query": x}).sum()), GOOD["query"])


@pytest.mark.parametrize("sequences", [0, 2])
def test_a_call_with_no_rows(sequences):
    places = {
        "page_table": np.zeros((sequences, 1), int),
        "key_value_seq_lengths": 0,
        "query_starts": [0] * (sequences + 1),
    }
    for rows in (0, 3):
        output = jax_attn.paged_attention(**GOOD | places | {"query": GOOD["query"][:rows]})
        np.testing.assert_array_equal(output, np.zeros((rows, 4, 32)))


def test_explain():
    options = dict(GOOD)
    explain = functools.partial(
        jax_attn.explain, *(options.pop(name) for name in ("query", "key_pages", "value_pages")), **options
    )
    assert explain().implementation == "cpu" and "backward" not in str(explain())
    assert explain(arch="sm_90").implementation == "cuda_sm80"
    assert explain(arch="sm_75").implementation == "blockwise"


@pytest.mark.slow
def test_export_with_any_number_of_sequences():
    (sequences,) = jax.export.symbolic_shape("sequences")
    shapes = {"page_table": (sequences, 4), "key_value_seq_lengths": (sequences,), "query_starts": (sequences + 1,)}
    attend = jax.jit(lambda places: jax_attn.paged_attention(**GOOD | places, mask_mod=chunks_of_own_size))
    exported = jax.export.export(
        attend, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jax_attn_cpu_forward")]
    )({name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()})
    places = {name: GOOD[name] for name in shapes}
    np.testing.assert_array_equal(exported.call(places), attend(places))
