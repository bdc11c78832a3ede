"""Sparse steps over `KVCache` and pools of pages, and an indexer's cache, against NumPy on the tokens as they came."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_attn
from jax_attn import CacheSpec, KVCache
from support import reference
from support.kv_caches import LAYOUTS, in_layout, normal
from support.sparse import random_lists

slow, sweep = pytest.mark.slow, pytest.mark.sweep
BATCH, CAPACITY, PAGE_SIZE, HEADS, DIM, VALUE_DIM = 2, 48, 6, 4, 16, 8
PROMPT_LENGTHS = np.array([37, 20])
TABLE = np.random.default_rng(0).permutation(BATCH * CAPACITY // PAGE_SIZE).reshape(BATCH, -1)
TOLERANCES = {"float32": 1e-5, "bfloat16": 6e-2, "int8": 6e-2}
X, LISTS = normal(2, 4, 2, 4), np.array([[[[0, 2]]] * 4] * 2)


def assert_close(got, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(got, np.float64), expected, rtol=0, atol=tolerance, equal_nan=False)


def expected_results(query, key, value, **options):
    found = reference.attention(query, key, value, np.zeros((*query.shape[:-1], value.shape[-1])), **options).values
    return [found[name] for name in ("output", "log_sum_exp", "entry_weights")]


def masks_of(kind, rows):
    if kind == "cross":
        return {"key_value_seq_lengths": PROMPT_LENGTHS}
    lengths = {"query_seq_lengths": rows, "key_value_seq_lengths": PROMPT_LENGTHS + rows}
    return {"is_causal": True, "causal_alignment": "bottom_right", **lengths}


def filled_cache(key, value, rows, size, kind, dtype, layout, layers):
    """A cache after a padded prompt, and a chunk of `size` of which `rows` are real. Without `value` it is latent."""
    spec = CacheSpec(kind, dtype, None, PAGE_SIZE if kind == "paged" else None, VALUE_DIM if value is None else None)
    arrays = [key] if value is None else [key, value]
    where = {"page_table": TABLE if kind == "paged" else None, "layer": layers and 1}
    cache = KVCache.create(*(in_layout(x, layout).shape for x in arrays), spec=spec, layers=layers, **LAYOUTS[layout])
    cache = cache.append(*(in_layout(x, layout) for x in arrays), lengths=PROMPT_LENGTHS, **where)
    if kind != "cross":
        chunk = (x[np.arange(BATCH)[:, None], PROMPT_LENGTHS[:, None] + np.arange(size)] for x in arrays)
        cache = cache.append(*(in_layout(x, layout) for x in chunk), lengths=rows, **where)
    return cache, where


def kinds_of_cache(*more):
    """CI has each kind with each dtype, in layouts that change from case to case."""
    for n, case in enumerate(itertools.product(("dense", "paged", "cross"), TOLERANCES, LAYOUTS, (None, 2), *more)):
        per_dtype = 6 * int(np.prod([len(x) for x in more]))
        in_ci = n % per_dtype == 5 * (n // per_dtype) % per_dtype
        yield pytest.param(n, *case, marks=slow if in_ci and n % 2 else () if in_ci else sweep)


@pytest.mark.parametrize("implementation", [None, pytest.param("blockwise", marks=sweep)])
@pytest.mark.parametrize(
    ("seed", "kind", "dtype", "layout", "layers", "is_latent"), list(kinds_of_cache((False, True)))
)
def test_a_step_or_a_chunk_sees_only_its_chosen_keys(seed, kind, dtype, layout, layers, is_latent, implementation):
    rng = np.random.default_rng(seed)
    key_heads, size, block_size = (int(rng.choice(x)) for x in ((1, 2), (1, 5), (1, 1, 4, 7)))
    rows, is_latent = np.array([size, max(size - 2, 1)]), is_latent and kind != "cross"
    query, key = normal(BATCH, size, HEADS, DIM, seed=1), normal(BATCH, CAPACITY, key_heads, DIM, seed=2)
    value = key[..., :VALUE_DIM] if is_latent else normal(BATCH, CAPACITY, key_heads, VALUE_DIM, seed=3)
    indices = random_lists(BATCH, size, rng.choice([1, key_heads]), 12 // block_size + 2, CAPACITY, block_size, seed)
    options = {"block_size": block_size, "sinks": normal(HEADS), "logits_soft_cap": 3.0}
    expected = expected_results(query, key, value, indices=indices, **options, **masks_of(kind, rows))

    is_chosen = reference.times_chosen(BATCH, size, HEADS, CAPACITY, options | {"indices": indices}).any(axis=(1, 2))
    key[~is_chosen], value[~is_chosen] = np.nan, np.nan
    cache, where = filled_cache(key, None if is_latent else value, rows, size, kind, dtype, layout, layers)
    options |= {"return_residual": True, "return_weights": True, "implementation": implementation}
    results = cache.attend(in_layout(query, layout), indices=in_layout(indices, layout), **options, **where)
    for got, wanted in zip(results, expected, strict=True):
        assert_close(in_layout(got, layout), wanted, TOLERANCES[dtype])


@pytest.mark.parametrize(("seed", "kind", "dtype", "layout", "layers"), list(kinds_of_cache()))
def test_an_indexers_cache_ranks_the_keys_that_its_queries_see(seed, kind, dtype, layout, layers):
    """The keys are integers that every dtype holds, and the largest of each makes int8's scale 1."""
    rng = np.random.default_rng(seed)
    size, count = int(rng.choice([1, 5])), 24
    rows, shapes = np.array([size, max(size - 2, 1)]), [(BATCH, size, HEADS, DIM), (BATCH, CAPACITY, 1, DIM)]
    query, key = (rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes)
    query[..., 0], key[..., 0], weights = 0, 127, rng.integers(-1, 4, shapes[0][:-1]).astype(np.float32)
    scores = np.einsum("btn,btns->bts", weights, np.einsum("btnd,bsd->btns", query, key[:, :, 0]).clip(0))
    scores = np.where(reference.visibility(BATCH, size, CAPACITY, masks_of(kind, rows))[0][:, 0], scores, -np.inf)
    best = np.argsort(-scores, kind="stable")[..., :count]
    scores = np.take_along_axis(scores, best, -1)

    cache, where = filled_cache(key, key if kind == "cross" else None, rows, size, kind, dtype, layout, layers)
    found = cache.top_keys(in_layout(query, layout), count, weights=in_layout(weights, layout), relu=True, **where)
    got_indices, got_scores = (in_layout(x, layout)[:, :, 0] for x in found)
    np.testing.assert_array_equal(got_indices, np.where(scores == -np.inf, -1, best))
    np.testing.assert_array_equal(got_scores, scores)


@pytest.mark.parametrize("is_latent", [False, True])
def test_paged_attention_takes_lists_of_a_sequences_tokens(is_latent):
    query, key = normal(BATCH, 3, HEADS, DIM, seed=1), normal(BATCH, CAPACITY, 2, DIM, seed=2)
    value, rows = key[..., :VALUE_DIM] if is_latent else normal(BATCH, CAPACITY, 2, VALUE_DIM), np.array([3, 2])
    lists = {"indices": random_lists(BATCH, 3, 2, 5, CAPACITY, 4), "block_size": 4}
    expected = expected_results(query, key, value, **lists, **masks_of("paged", rows))
    pools = [x.reshape(-1, PAGE_SIZE, *x.shape[2:])[np.argsort(TABLE.ravel())] for x in (key, value)]
    arguments = (query, pools[0], None if is_latent else pools[1])
    options = lists | {"key_value_seq_lengths": PROMPT_LENGTHS + rows, "query_seq_lengths": rows}
    options |= {"value_head_dim": VALUE_DIM if is_latent else None, "return_residual": True, "return_weights": True}

    for got, wanted in zip(jax_attn.paged_attention(*arguments, page_table=TABLE, **options), expected, strict=True):
        assert_close(got, wanted)
    lacks_a_page = np.where(np.arange(BATCH)[:, None] == 1, -1, TABLE)
    results = jax.jit(lambda table: jax_attn.paged_attention(*arguments, page_table=table, **options))(lacks_a_page)
    for got, wanted in zip(results, expected, strict=True):
        assert_close(got[0], wanted[0])
        assert np.isnan(got[1]).all()
    answer = jax_attn.explain(*arguments, page_table=TABLE, **options)
    assert answer.implementation == "cpu" and list(answer.costs) == ["forward"]


@pytest.mark.interface
@pytest.mark.parametrize(
    ("kind", "dtype", "layers", "latent_dim"),
    [
        ("dense", "float32", None, None),
        ("dense", "bfloat16", None, 32),
        ("paged", "int8", 3, None),
        pytest.param("dense", "bfloat16", None, None, marks=sweep),
        pytest.param("paged", "bfloat16", 3, 32, marks=slow),
    ],
)
def test_a_sparse_step_neither_copies_nor_slices_the_cache(kind, dtype, layers, latent_dim):
    spec, x = CacheSpec(kind, dtype, 4099 * 16, latent_dim=latent_dim), normal(2, 1, 2, 64)
    cache = jax.eval_shape(lambda: KVCache.create(x.shape, spec=spec, layers=layers))
    where = {"page_table": np.arange(4098).reshape(2, -1) if kind == "paged" else None, "layer": layers and 1}

    def decode(cache, x):
        cache = cache.append(x, None if latent_dim else x, **where)
        return cache, cache.attend(x, indices=cache.top_keys(x, 2, **where)[0], **where)

    lowered = jax.jit(decode, donate_argnums=0).lower(cache, x)
    memory = lowered.compile({"xla_backend_optimization_level": 3}).memory_analysis()
    size = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    assert memory.alias_size_in_bytes >= size and memory.temp_size_in_bytes < size / 64


@pytest.mark.parametrize("layout", ["time-major", pytest.param("heads-first", marks=sweep)])
def test_an_example_that_overflows_its_cache_gets_nan_in_every_result(layout):
    def step(x, lengths):
        cache = KVCache.create(x.shape, spec=CacheSpec(slots=3), **LAYOUTS[layout]).append(x, x, lengths=lengths)
        indices, scores = cache.top_keys(x, 2)
        return indices, scores, *cache.attend(x, indices=indices, return_residual=True, return_weights=True)

    indices, *results = (in_layout(x, layout) for x in jax.jit(step)(in_layout(X, layout), np.array([3, 4])))
    assert [np.isnan(x).reshape(2, -1).mean(axis=1).tolist() for x in results] == [[0, 1]] * 4
    assert (indices[0, :3, :, 0] >= 0).all() and (indices[1] == -1).all()
    for call in (lambda cache: cache.top_keys(X, 2), lambda cache: cache.attend(X, indices=LISTS)):
        with pytest.raises(ValueError, match="the cache that `append` returns"):
            call(KVCache.create(X.shape))


@slow
def test_vmap_over_caches_without_a_batch_axis():
    def one_example(x):
        cache = KVCache.create(x.shape, dtype="int8").append(x, x)
        return cache.attend(x, indices=cache.top_keys(x, 2)[0], return_weights=True)

    for got, wanted in zip(jax.jit(jax.vmap(one_example))(X), jax.jit(one_example)(X), strict=True):
        assert got.shape == wanted.shape
        assert_close(got, wanted)


@pytest.mark.parametrize("implementation", ["cpu", "blockwise"])
def test_vmap_over_queries_does_not_copy_the_cache_for_each(implementation):
    cache = jax.eval_shape(lambda: KVCache.create((1, 2**13, 1, 64), dtype="int8").append(*[normal(1, 1, 1, 64)] * 2))
    queries = jax.ShapeDtypeStruct((512, 1, 1, 2, 64), np.float32)
    rank = jax.vmap(lambda cache, query: cache.top_keys(query, 8, implementation=implementation), (None, 0))
    memory = jax.jit(rank).lower(cache, queries).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 512 * 2**13 * 64 / 8


@slow
def test_a_dense_cache_has_derivatives_and_a_stacked_one_refuses():
    def cached(x):
        cache = KVCache.create(x.shape).append(x, x)
        return jnp.sin(cache.attend(x, indices=LISTS)).sum() + cache.top_keys(x, 1)[1].sum()

    def plain(x):
        mask, scores = np.isin(np.arange(4), LISTS), jnp.einsum("btnd,bsnd->bnts", x, x)
        output = jax_attn.dot_product_attention(x, x, x, mask=mask, is_causal=True, implementation="xla")
        return jnp.sin(output).sum() + scores.max(-1, where=np.tri(4, dtype=bool)[None, None], initial=-np.inf).sum()

    assert_close(jax.jit(jax.grad(cached))(X), jax.jit(jax.grad(plain))(X))
    stack = KVCache.create(X.shape, layers=2)
    with pytest.raises(NotImplementedError, match="for inference"):
        jax.grad(lambda x: stack.append(x, x, layer=1).top_keys(X, 1, layer=1)[1].sum())(X)


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("kind", ["dense", "paged"])
def test_a_sharded_cache_stays_where_it_is(kind, axis_type):
    mesh, data = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2), None if kind == "paged" else "data"
    sharding, where = NamedSharding(mesh, jax.P(data, None, "model")), {"page_table": [[1], [0]]} if not data else {}

    def decode(cache, x):
        cache = cache.append(x, x, **where)
        indices, scores = cache.top_keys(x, 2, **where)
        return scores, *cache.attend(x, indices=indices, return_weights=True, **where)

    expected = jax.jit(decode)(KVCache.create(X.shape, spec=CacheSpec(kind, slots=32)), X)
    with jax.set_mesh(mesh):
        arguments = (
            KVCache.create(X.shape, spec=CacheSpec(kind, slots=32), sharding=sharding),
            jax.device_put(X, sharding),
        )
        program = jax.jit(decode).lower(*arguments).compile()
        results = program(*arguments)
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    for got, wanted in zip(results, expected, strict=True):
        assert_close(got, wanted)


@slow
@pytest.mark.parametrize("kind", ["dense", "paged"])
def test_a_cache_whose_layers_are_sharded_explicitly(kind):
    where = {"layer": 1, "page_table": [[1], [0]] if kind == "paged" else None}

    def decode(sharding):
        cache = KVCache.create(X.shape, spec=CacheSpec(kind, slots=32), layers=2, sharding=sharding)
        cache = cache.append(X, X, **where)
        return cache.attend(X, indices=cache.top_keys(X, 2, **where)[0], **where)

    expected = decode(None)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("stage",), (AxisType.Explicit,))):
        assert_close(decode(NamedSharding(mesh, jax.P("stage"))), expected)


def filled(**spec):
    return KVCache.create(X.shape, spec=CacheSpec(**spec)).append(X, X)


def paged(query=X, **options):
    return jax_attn.paged_attention(query, X, X, page_table=[[0], [1]], key_value_seq_lengths=4, **options)


def test_default_list_options_need_no_indices():
    defaults = {"indices": None, "block_size": np.int32(1), "return_weights": False}
    assert_close(filled().attend(X, **defaults), paged(**defaults))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rolling cache .* `indices`", lambda: filled(kind="rolling", slots=4).attend(X, indices=LISTS)),
        ("rolling cache .* `top_keys`", lambda: filled(kind="rolling", slots=4).top_keys(X, 2)),
        ("`mask` cannot go with `indices`", lambda: filled().attend(X, indices=LISTS, mask=np.ones(4, bool))),
        ("`bias` cannot go with", lambda: filled(dtype="int8").attend(X, indices=LISTS, bias=np.ones(4))),
        ("`return_max_logit` cannot go with", lambda: filled().attend(X, indices=LISTS, return_max_logit=True)),
        ("`block_size` is for sparse attention", lambda: filled().attend(X, block_size=2)),
        ("`indices` must have shape", lambda: filled(dtype="int8").attend(X, indices=LISTS[:, :2])),
        ("`KVCache.top_keys` takes no `scale`", lambda: filled().top_keys(X, 2, scale=1.0)),
        ("`return_weights` is for sparse attention", lambda: paged(return_weights=True)),
        ("`alibi_slopes` cannot go with", lambda: paged(indices=LISTS, alibi_slopes=[1.0, 2.0])),
        ("cannot go with `query_starts`", lambda: paged(X[0], indices=LISTS[0], query_starts=[0, 2, 4])),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(call)
