"""Paged and stacked KV caches against float64, with NaN in every slot that no token has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import assert_matches_reference, make_inputs, on_backends, taking_learned
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR
from support.pool_model import ServedPool
from support.pools import FLOAT8, INT8, Pool, jitted, random_call, run

sweep = pytest.mark.sweep
BF16 = jnp.bfloat16


def skip_float32_on_hopper(backend, *dtypes):
    if backend.implementation == "cuda_sm90" and np.float32 in dtypes:
        pytest.skip("cuda_sm90 refuses float32")


@pytest.mark.quick_on("xla", "cuda_sm80")
def test_prefill_and_decode_in_one_call(backend):
    Pool([700, 90, 5, 0, 300, 41], [1, 90, 0, 0, 20, 3], dtype=BF16).check(backend, ragged=True)


@pytest.mark.parametrize("page_size", [16, *(pytest.param(size, marks=sweep) for size in (1, 5, 8, 24, 64, 256, 1000))])
@pytest.mark.parametrize("rows", [[1, 1, 1], pytest.param([70, 3, 0], marks=sweep)], ids=["decode", "prefill"])
def test_page_sizes(backend, page_size, rows):
    Pool([1100, 17, 129], rows, page_size=page_size, dtype=BF16).check(backend, ragged=False)


@pytest.mark.parametrize(
    ("dtype", "stored", "scales"),
    [
        (BF16, INT8, "tokens"),
        (np.float16, FLOAT8, "heads"),
        *(
            pytest.param(*case, marks=sweep)
            for case in [
                (np.float32, INT8, "one"),
                (np.float32, FLOAT8, "tokens"),
                (BF16, FLOAT8, None),
                (BF16, np.float32, None),
                (BF16, np.float16, None),
                (BF16, BF16, "tokens"),
                (BF16, BF16, None),
                (np.float32, BF16, None),
                (np.float16, INT8, "tokens"),
            ]
        ),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_stored_dtypes_in_a_stack_of_layers(backend, dtype, stored, scales):
    skip_float32_on_hopper(backend, dtype, stored)
    pool = Pool([600, 70, 33], [1, 40, 9], dtype=dtype, stored=stored, scales=scales, layers=3, dim=40, value_dim=72)
    pool.check(backend, ragged=True)


@pytest.mark.parametrize("stored", [INT8, FLOAT8], ids=str)
def test_every_stored_number_is_read_exactly(backend, stored):
    """With one key, the output is the value."""
    pages = np.arange(256, dtype=np.uint8).view(stored).reshape(4, 1, 1, 64)
    arguments = {"key_pages": np.zeros_like(pages), "value_pages": pages, "page_table": np.arange(4)[:, None]}
    arguments |= {"key_scales": 1.0, "value_scales": 1.0} if stored == INT8 else {}
    output, _ = run(arguments | {"query": np.zeros((4, 1, 1, 64), BF16), "key_value_seq_lengths": 1})
    np.testing.assert_array_equal(output.astype(float), pages.astype(float))


@pytest.mark.parametrize(
    "more",
    [
        {"heads": 16},
        pytest.param({"heads": 128, "stored": FLOAT8, "scales": "tokens"}, marks=sweep),
        pytest.param({"heads": 24, "dim": 320, "value_dim": 256, "page_size": 64, "layers": 2}, marks=sweep),
        pytest.param({"heads": 64, "dim": 392, "value_dim": 264, "page_size": 3}, marks=sweep),
        pytest.param({"heads": 2, "dim": 72, "value_dim": 40}, marks=sweep),
        pytest.param({"heads": 2, "dim": 72, "value_dim": 40, "page_size": 3}, marks=sweep),
    ],
    ids=str,
)
def test_latent_attention(backend, more):
    sizes = {"dim": 576, "value_dim": 512, "key_heads": 1, "latent": True} | more
    Pool([200, 45], [1, 2], dtype=BF16, **sizes).check(backend, ragged=False, scale=0.06)


@on_backends("cuda_sm80", "cuda_sm90")
@pytest.mark.parametrize(
    "more",
    [{}, *(pytest.param(more, marks=sweep) for more in [{"heads": 64}, {"stored": INT8, "scales": "tokens"}])],
    ids=str,
)
def test_latent_decoding_with_splits_a_window_and_sinks(backend, more):
    """The first sequence's keys are split. The third has no key, and its sink alone makes its log-sum-exp."""
    sizes = {"heads": 4, "key_heads": 1, "dim": 576, "value_dim": 512, "latent": True} | more
    pool = Pool([530, 70, 0], [1, 5, 1], dtype=BF16, **sizes)
    pool.free_before(450)
    sinks = np.linspace(-2, 6, sizes["heads"], dtype=np.float32)
    pool.check(backend, ragged=False, scale=0.06, local_window_size=(450, 0), sinks=sinks, is_causal=False)


@on_backends("cuda_sm80", "cuda_sm90")
@pytest.mark.parametrize(
    ("group", "short"), [(7, 0), pytest.param(1, 31, marks=sweep), pytest.param(24, 0, marks=sweep)]
)
def test_split_and_unsplit_sequences_whose_heads_leave_rows_over(backend, group, short):
    """The longest has more splits than one lane merges. The `short` ones push the last beyond a warp's first lookup."""
    lengths, rows = [4700, 40, *[3] * short, 1100], [1, 20, *np.arange(short) % 2, 2]
    Pool(lengths, rows, dtype=BF16, heads=group, key_heads=1, dim=16, page_size=256).check(backend, ragged=True)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        (TIME_MAJOR, "dense"),
        *(pytest.param(layout, "dense", marks=sweep) for layout in (BATCH_MAJOR, HEADS_FIRST)),
        *(pytest.param(layout, "paged", marks=sweep) for layout in (TIME_MAJOR, HEADS_FIRST)),
    ],
    ids=str,
)
def test_a_stacked_cache_with_a_mask_and_a_bias(backend, layout, kind):
    """The second sequence has had a shorter chunk. Every other slot, and every other layer, holds NaN."""
    dense, lengths = (
        make_inputs(2, 150, 160, heads=4, key_heads=2, dim=40, value_dim=72, dtype=BF16),
        np.int32([150, 77]),
    )
    query, key, value = (layout.convert(name, dense[name]) for name in ("query", "key", "value"))
    rng = np.random.default_rng(0)
    options = {"mask": rng.random((150, 160)) < 0.8, "bias": rng.standard_normal((4, 150, 160)).astype(BF16)}
    place = {"page_table": rng.permutation(20).reshape(2, 10)} if kind == "paged" else {}

    @jax.jit
    def attend(layer):
        cache = jax_attn.KVCache.create(
            key.shape, value.shape, BF16, spec=jax_attn.CacheSpec(kind), layers=3, **layout.keywords
        )
        cache = jax.tree.map(lambda x: jnp.full_like(x, np.nan) if x.dtype == BF16 else x, cache)
        chunk = (layout.convert(name, dense[name][:, :150]) for name in ("key", "value"))
        cache = cache.append(*chunk, lengths=lengths, layer=layer, **place)
        return cache.attend(query, layer=layer, **place, **options)

    placing = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "is_causal": True}
    output = layout.convert("output", np.asarray(attend(1)))
    assert_matches_reference(backend, {"output": output}, dense | options | placing)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=sweep) for seed in range(2, 40))])
def test_random_combination(backend, seed):
    pool, options = random_call(seed, backend.dtypes)
    pool.check(backend, **options)


@pytest.mark.parametrize(
    ("window", "ragged", "more"),
    [
        ((7, 0), True, {"dtype": BF16}),
        (np.array([70, 0]), False, {"dtype": BF16, "stored": INT8, "scales": "tokens", "page_size": 5}),
        pytest.param((0, 0), True, {"dtype": BF16, "latent": True, "value_dim": 16, "page_size": 128}, marks=sweep),
        pytest.param((33, 0), False, {"dtype": np.float16, "stored": np.float32, "layers": 2}, marks=sweep),
    ],
    ids=["fixed", "traced", "latent", "layers"],
)
def test_pages_before_the_window_may_be_freed(backend, window, ragged, more):
    """The windows begin in the middle of a page, and of a tile."""
    skip_float32_on_hopper(backend, more.get("stored"))
    pool = Pool([32, 600, 200, 5, 90], [1, 2, 20, 5, 0], heads=2, **more)
    pool.free_before(window[0])
    pool.check(backend, ragged=ragged, local_window_size=window)


def test_the_first_page_of_a_window_is_needed(backend):
    pool = Pool([40, 40], [2, 2], dtype=BF16)
    pool.arguments["page_table"][:, :2] = -1
    pool.arguments["key_value_seq_lengths"] = np.array([40, 39], np.int32)  # Their windows begin at 32 and at 31.
    output, _ = run(pool.padded() | {"local_window_size": (6, 0)})
    assert np.isfinite(output[0].astype(float)).all() and np.isnan(output[1].astype(float)).all()


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=sweep) for seed in range(5, 40))])
def test_a_pool_under_appends_frees_rewinds_and_reuse(backend, seed):
    ServedPool(seed).check(backend)


def by_sequence(table, score, batch, head, query, key):
    """Reads `batch` for each query, each diagonal and each score."""
    near = table[head, (key - query + 3 * batch).clip(-8, 7) + 8]
    return score * jnp.cos(table[batch % 4] / 4)[query % 16] + near + table[batch % 4, (query + key // 3) % 16]


def within_own_reach(batch, head, query, key):
    is_near = query - key < jnp.array([90, 3, 0, 200, 17])[batch] + head
    is_allowed = jnp.asarray(np.random.default_rng(0).random((5, 8, 8)) < 0.7)[batch, query // 16, key // 16]
    return is_near & is_allowed & ((query + batch) % 13 > 0) | (key == batch)


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, pytest.param(True, marks=sweep)])
def test_functions_of_the_sequence_in_ragged_calls(backend, is_causal):
    """Without a causal mask there may be more queries than keys, at negative positions.

    `vmap` gives each call its own starts and its own table.
    """
    pool = Pool([110, 70, 9, 90, 40 if is_causal else 20], [70, 1, 0, 3, 30], dtype=BF16, heads=2, key_heads=1, dim=16)
    learned = np.random.default_rng(0).standard_normal((2, 4, 16), np.float32)
    options = {"score_mod": by_sequence, "mask_mod": within_own_reach, "is_causal": is_causal}

    def attend(starts, learned):
        return taking_learned(jax_attn.paged_attention)(
            **pool.ragged() | {"query_starts": starts}, learned=learned, **options
        )

    outputs = np.asarray(jax.jit(jax.vmap(attend))(np.int32([[0, 5, 9, 9, 50, 70], pool.starts]), learned))
    pool.assert_right(backend, {"output": pool.as_padded(outputs[1], 0)}, learned=learned[1], **options)


def test_nothing_bad_spoils_another_sequence(backend):
    """The simulator and the sanitizers see that nothing is read or written out of bounds."""
    pool = Pool([100, 40, 300, 50], [1, 30, 2, 4], dtype=BF16, layers=3, stored=INT8, scales="tokens")
    function, arrays = jitted(jax_attn.paged_attention, pool.ragged())
    good, owners = np.asarray(function(arrays)), np.repeat([0, 1, 2, 3, 4], [*pool.rows, 3])

    def assert_spoils(spoiled, name, index, value):
        changed = arrays[name].copy()
        changed[index] = value
        got, is_spoiled = np.asarray(function(arrays | {name: changed})), np.isin(owners, spoiled)
        np.testing.assert_allclose(
            got[~is_spoiled].astype(float), good[~is_spoiled].astype(float), atol=2**-7, equal_nan=False
        )
        assert np.isnan(got[is_spoiled].astype(float)).all(), (name, value)

    for value in (-1, len(arrays["key_pages"][0]), 2**31 - 1, -(2**31)):
        assert_spoils([2], "page_table", (2, 18), value)
        assert_spoils([0, 1, 2, 3], "layer", (), value)
    for value in (321, 2**31 - 1):
        assert_spoils([2], "key_value_seq_lengths", 2, value)
    for value in (-1, 1000, 2**31 - 1, -(2**31)):
        assert_spoils([1, 2, 4], "query_starts", 2, value)


@pytest.mark.slow
def test_sequences_share_pages_and_vmap_adds_an_axis(backend):
    pool = Pool([64, 64], [1, 3], dtype=BF16, layers=3)
    pool.arguments["page_table"][1] = pool.arguments["page_table"][0]
    pool.dense |= {name: pool.dense[name][[0, 0]] for name in ("key", "value")}
    arguments = pool.ragged()

    def attend(query, layer):
        return jax_attn.paged_attention(**arguments | {"query": query, "layer": layer})

    outputs = np.asarray(jax.jit(jax.vmap(attend))(np.stack([arguments["query"]] * 2), np.array([0, 1])))
    assert np.isnan(outputs[0, :4].astype(float)).all()
    pool.assert_right(backend, {"output": pool.as_padded(outputs[1], 0)})
