"""`KVCache` against a cache of Python lists, under JAX's transformations, and with bad input."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_attn
from jax_attn import CacheSpec, KVCache
from jax_attn._api.keywords import CommonOptions
from jax_attn._kv_cache import rolling
from jax_attn._kv_cache.cache import _from_json
from support.kv_caches import LAYOUTS, ListCache, in_layout, normal, per_token_in_layout

slow, sweep = pytest.mark.slow, pytest.mark.sweep
KINDS = ("dense", "rolling", "paged", "cross")
TOLERANCES = {"float32": 1e-5, "bfloat16": 6e-2, "float16": 1e-2, "int8": 6e-2, "float8_e4m3fn": 3e-1}
X = normal(2, 4, 2, 4)
WINDOW = {"local_window_size": (3, 0)}


def causal(x, **options):
    return np.asarray(jax_attn.dot_product_attention(x, x, x, is_causal=True, implementation="xla", **options))


def assert_close(got, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(got, np.float64), expected, rtol=0, atol=tolerance, equal_nan=False)


def nan_examples(x):
    return np.isnan(x).mean(axis=(1, 2, 3)).tolist()


@jax.jit
def step(cache, x, lengths=None):
    cache = cache.append(x, x, lengths=lengths)
    return cache, cache.attend(x)


def random_runs():
    """CI has every kind with every layout, and with a dtype that changes from case to case."""
    for n, (kind, layout, dtype) in enumerate(itertools.product(KINDS, LAYOUTS, TOLERANCES)):
        in_ci = n % 5 == n // 5 % 5
        yield pytest.param(n, kind, layout, dtype, marks=() if in_ci else sweep, id=f"{kind}-{layout}-{dtype}")


@pytest.mark.parametrize(("seed", "kind", "layout", "dtype"), list(random_runs()))
def test_random_runs(seed, kind, layout, dtype):
    """Padded chunks, idle examples, tokens taken back and rows used again, in a stack of layers or not."""
    rng = np.random.default_rng(seed)
    batch, key_heads, size, left = (int(rng.choice(x)) for x in ((1, 3), (1, 2), (1, 3, 19), (0, 2, 5)))
    layers, capacity, is_cross = rng.choice([None, 2]), 8 * size, kind == "cross"
    spec = CacheSpec(kind, dtype, left + size + 2 if kind == "rolling" else None, 8 if kind == "paged" else None)
    shapes = [in_layout(np.empty((batch, capacity, key_heads, dim)), layout).shape for dim in (8, 4)]
    cache = KVCache.create(*shapes, spec=spec, layers=layers, **LAYOUTS[layout])
    table = rng.permutation(batch * size).reshape(batch, size) if kind == "paged" else None
    left = left if kind == "rolling" or (not is_cross and rng.random() < 0.5) else None

    @functools.partial(jax.jit, donate_argnums=0)
    def run(cache, kept, query, key, value, lengths, layer):
        where, cache = {"page_table": table, "layer": layer}, cache.truncate(kept)
        positions, cache = cache.next_positions(size, layer=layer), cache.append(key, value, lengths=lengths, **where)
        window = None if left is None else (left, 0)
        return cache, positions, cache.attend(query, local_window_size=window, return_residual=True, **where)

    models, types = [ListCache(batch, is_cross) for _ in range(layers or 1)], jax.tree.map(jax.typeof, cache)
    for n in range(8):
        number = n % len(models)
        model, lengths = models[number], rng.integers(n < len(models), size + 1, batch)
        kept = np.array([each.lengths for each in models])
        if n >= len(models) and not is_cross:
            is_reset = (rng.random(batch) < 0.2) & (lengths > 0)
            kept[number] = np.where(
                is_reset, 0, np.maximum(model.lengths - (n // 2 % 2) * rng.integers(0, 2, batch), 1)
            )
        model.truncate(kept[number])
        expected_positions = (0 if is_cross else 1) * model.lengths[:, None] + np.arange(size)

        heads = ((2 * key_heads, 8), (key_heads, 8), (key_heads, 4))
        query, key, value = (rng.standard_normal((batch, size, *x), np.float32) for x in heads)
        for x in (key, value) if is_cross else (query, key, value):
            x[np.arange(size) >= lengths[:, None]] = np.nan
        model.append(key, value, lengths)
        arrays = (in_layout(x, layout) for x in (query, key, value))
        cache, positions, results = run(cache, kept if layers else kept[0], *arrays, lengths, layers and number)

        assert per_token_in_layout(positions, layout).tolist() == expected_positions.tolist()
        assert np.reshape(cache.lengths, (-1, batch)).tolist() == [each.lengths.tolist() for each in models]
        for got, expected in zip(
            results, model.attention(query, [size] * batch if is_cross else lengths, left), strict=True
        ):
            assert got.dtype == np.float32
            assert_close(in_layout(got, layout), expected, TOLERANCES[dtype])
    assert jax.tree.leaves(jax.tree.map(jax.typeof, cache)) == jax.tree.leaves(types)


def in_place_cases():
    for n, case in enumerate(itertools.product(KINDS[:3], LAYOUTS, TOLERANCES, (None, 3))):
        yield pytest.param(*case, marks=() if n % 7 == 0 else sweep)


@pytest.mark.interface
@pytest.mark.parametrize(("kind", "layout", "dtype", "layers"), list(in_place_cases()))
def test_a_step_neither_copies_nor_transposes_a_donated_cache(kind, layout, dtype, layers):
    spec = CacheSpec(kind, dtype, 4099 * 16 if kind == "paged" else 4099)
    x = in_layout(normal(2, 1, 4, 64), layout)
    cache = jax.eval_shape(lambda: KVCache.create(x.shape, spec=spec, layers=layers, **LAYOUTS[layout]))
    where = {"page_table": [[0], [1]] if kind == "paged" else None, "layer": layers and 1}

    def decode(cache, x):
        cache = cache.append(x, x, **where)
        return cache, cache.attend(x, **WINDOW, **where)

    program = jax.jit(decode, donate_argnums=0).lower(cache, x).compile({"xla_backend_optimization_level": 3})
    size = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    assert program.memory_analysis().alias_size_in_bytes >= 2 * size
    assert program.memory_analysis().temp_size_in_bytes < size / 8
    assert not re.search(r"4099[\d,]*,64\]\S* (copy|transpose)\(", program.as_text())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_through_a_scan_of_steps_are_those_of_the_full_pass(dtype):
    def in_steps(x):
        outputs = jax.lax.scan(step, KVCache.create(x.shape, dtype=dtype), x.swapaxes(0, 1)[:, :, None])[1]
        return outputs[:, :, 0].swapaxes(0, 1)

    def gradient(function):
        return jax.jit(jax.grad(lambda x: jnp.sin(function(x)).sum()))(X)

    expected = gradient(lambda x: jax_attn.dot_product_attention(x, x, x, is_causal=True, implementation="xla"))
    assert_close(gradient(in_steps), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("batch-major", "bfloat16"), ("heads-first", "int8"), pytest.param("time-major", "int8", marks=slow)],
)
def test_vmap_over_caches_without_a_batch_axis(layout, dtype):
    def turn(x):
        return x.swapaxes(0, 1) if layout == "heads-first" else x

    def one_example(x, length):
        cache = KVCache.create(turn(x).shape, dtype=dtype, **LAYOUTS[layout])
        cache, _ = step(cache, turn(x[:3]), length)
        return turn(step(cache, turn(x[length][None]))[1])[0]

    assert_close(jax.jit(jax.vmap(one_example))(X, np.array([3, 1])), causal(X)[[0, 1], [3, 1]], TOLERANCES[dtype])


def test_queries_may_be_fewer_than_the_last_chunk_unless_that_was_padded():
    empty, expected = KVCache.create(X.shape), causal(X)
    assert_close(empty.append(X, X).attend(X[:, 2:]), expected[:, 2:])
    padded, last = empty.append(X, X, lengths=[4, 2]), X[[0, 1], [3, 1], None]
    with pytest.raises(ValueError, match=r"1 of the examples .* Pass `query_seq_lengths`"):
        padded.attend(last)
    assert nan_examples(jax.jit(KVCache.attend)(padded, last)) == [0, 1]
    assert_close(padded.attend(last, query_seq_lengths=1), expected[[0, 1], [3, 1], None])
    assert_close(padded.truncate(1).attend(X[:, :1]), expected[:, :1])
    assert_close(padded.truncate(4).attend(X), padded.attend(X), 0)


def test_a_rolling_cache_places_the_queries_at_the_positions_of_their_keys():
    positions, cache = (
        np.array([[0, 5, 6, 9], [3, 4, 5, 6]]),
        KVCache.create(X.shape, spec=CacheSpec("rolling", slots=5)),
    )
    cache = cache.append(X[:, :2], X[:, :2], positions=positions[:, :2])
    cache = cache.append(X[:, 2:], X[:, 2:], positions=positions[:, 2:])
    assert_close(cache.attend(X[:, 2:], **WINDOW), causal(X, query_positions=positions, **WINDOW)[:, 2:])
    of_chunk = np.eye(2, dtype=bool)
    expected = causal(X, query_positions=positions, mask=np.arange(4) != 2, **WINDOW)
    assert_close(cache.attend(X[:, 2:], mask=of_chunk, **WINDOW)[:, 1], expected[:, 3])


def test_mistakes_in_values_raise_or_under_jit_give_nan():
    empty = KVCache.create(X.shape)
    cache, _ = step(empty, X, np.array([3, 1]))
    with pytest.raises(ValueError, match="room for 4 tokens, and this call needs room for 5"):
        cache.append(X, X, lengths=2)
    full, output = step(cache, X, np.array([2, 2]))
    assert nan_examples(output) == [1, 0] and full.lengths.tolist() == [5, 3]
    assert nan_examples(step(full.truncate(3), X, np.array([1, 1]))[1]) == [0, 0]

    with pytest.raises(ValueError, match="1 of the examples would have negative `lengths`"):
        cache.truncate(cache.lengths - 2)
    negative = jax.jit(KVCache.truncate)(cache, cache.lengths - 2)
    assert nan_examples(step(negative.truncate(9), X, np.array([1, 1]))[1]) == [0, 1]
    assert nan_examples(step(negative.truncate(0), X, np.array([1, 1]))[1]) == [0, 0]

    with pytest.raises(ValueError, match="the cache that `append` returns"):
        empty.attend(X)
    assert nan_examples(jax.jit(KVCache.attend)(empty, X)) == [1, 1]

    paged = KVCache.create(X.shape, spec=CacheSpec("paged"))
    with pytest.raises(ValueError, match="need a page that is not in the pool"):
        paged.append(X, X, page_table=[[0], [2]])
    decode = jax.jit(lambda table: paged.append(X, X, page_table=table).attend(X, page_table=table))
    assert nan_examples(decode(np.array([[0], [2]]))) == [0, 1]


def create(**arguments):
    return KVCache.create(X.shape, **arguments)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("Include the capacity", lambda: KVCache.create((2, 4))),
        ("must be tuples", lambda: KVCache.create(X)),
        ("only in their head dim", lambda: create(value_shape=(2, 5, 2, 4))),
        ("must be a `jax_attn.CacheSpec`", lambda: create(spec="paged")),
        ("Leave one of the two dtypes out", lambda: create(dtype="float16", spec=CacheSpec(dtype="int8"))),
        ("`layers` must be at least 1", lambda: create(layers=0)),
        ("`time_major`.*`heads_first`|`heads_first`.*`time_major`", lambda: create(time_major=True, heads_first=True)),
        (r"batch axes \(2,\)", lambda: create().append(X[:1], X[:1])),
        ("cannot take new ones", lambda: create().append(X[..., :2], X)),
        ("only in their head dim", lambda: create().append(X, X[:, :2])),
        ("`key` must have a floating-point dtype", lambda: create().append(X > 0, X)),
        (r"`lengths` has shape \(3,\)", lambda: create().append(X, X, lengths=[1, 2, 3])),
        ("Only a rolling cache keeps `positions`", lambda: create().append(X, X, positions=np.arange(4))),
        ("made with `layers`", lambda: create(layers=2).append(X, X)),
        ("made with `layers`", lambda: create().attend(X, layer=0)),
        ("`layer` is 2", lambda: create(layers=2).attend(X, layer=2)),
        ("needs a `page_table`", lambda: create(spec=CacheSpec("paged")).append(X, X)),
        (r"shape \[batch, pages\]", lambda: create(spec=CacheSpec("paged")).attend(X, page_table=[0, 1])),
        ("takes no `key_value_seq_lengths`", lambda: create().attend(X, key_value_seq_lengths=2)),
        ("takes no `heads_first`", lambda: create().attend(X, heads_first=True)),
        ("`mask` must be boolean", lambda: create().attend(X, mask=np.ones(4))),
        ("must cover the cache's 4 slots", lambda: create().attend(X[:, :2], mask=np.ones(2, bool))),
        ("keeps no positions", lambda: create().attend(X, query_positions=np.arange(4))),
        ("head dim of the cached keys", lambda: create(dtype="int8").attend(X[..., :2])),
        ("needs a `local_window_size`", lambda: create(spec=CacheSpec("rolling", slots=4)).attend(X)),
        ("Pass `query_offset`", lambda: create(spec=CacheSpec("cross")).attend(X, is_causal=True)),
        ("`count` cannot be negative", lambda: create().next_positions(-1)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(call)


@slow
@pytest.mark.parametrize("layout", ["heads-first", *(pytest.param(x, marks=sweep) for x in list(LAYOUTS)[:2])])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize(("kind", "dtype"), [("dense", "bfloat16"), ("rolling", "int8"), ("paged", "float32")])
def test_a_sharded_cache_stays_where_it_is(kind, dtype, axis_type, layout):
    mesh, x = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2), in_layout(X, layout)
    data = None if kind == "paged" else "data"
    of_tokens = jax.P(
        *{"batch-major": (data, None, "model"), "time-major": (None, data, "model"), "heads-first": (data, "model")}[
            layout
        ]
    )
    sharding = NamedSharding(mesh, jax.P(None, None, "model") if kind == "paged" else of_tokens)
    cache = KVCache.create(x.shape, spec=CacheSpec(kind, dtype, 32), sharding=sharding, **LAYOUTS[layout])
    where = {"page_table": [[1], [0]]} if kind == "paged" else {}

    def decode(cache, x, lengths):
        cache = cache.append(x, x, lengths=lengths, **where)
        return cache, cache.attend(x, **WINDOW, **where)

    with jax.set_mesh(mesh):
        arguments = cache, jax.device_put(x, of_tokens), jax.device_put(np.array([4, 3]), jax.P(data))
        program = jax.jit(decode).lower(*arguments).compile()
        after, output = program(*arguments)
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    for old, new in zip(*(jax.tree.leaves(each.variables) for each in (cache, after)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert_close(in_layout(output, layout), causal(X, query_seq_lengths=[4, 3], **WINDOW), TOLERANCES[dtype])


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_export_with_symbolic_sizes_and_serialisation(dtype):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_attn_cpu_forward")]
    b, s, t = jax.export.symbolic_shape("b, s, t")
    x, lengths = jax.ShapeDtypeStruct((b, t, 2, 4), np.float32), jax.ShapeDtypeStruct((b,), np.int32)
    cache = jax.eval_shape(lambda: KVCache.create((b, s, 2, 4), dtype=dtype))
    exported = jax.export.export(step, platforms=["cpu"], disabled_checks=allowed)(cache, x, lengths)
    restored = jax.export.deserialize(exported.serialize())
    after, output = restored.call(KVCache.create((2, 9, 2, 4), dtype=dtype), X, np.int32([4, 2]))
    assert after.lengths.tolist() == [4, 2]
    assert_close(output, causal(X, query_seq_lengths=[4, 2]), TOLERANCES[dtype])


@slow
def test_equinox_decodes_with_a_donated_cache_and_traces_once():
    eqx, traces = pytest.importorskip("equinox"), []

    @eqx.filter_jit(donate="all")
    def decode(cache, x):
        traces.append(x)
        rotated = jax_attn.apply_rope(x, cache.next_positions(1))
        cache = cache.append(rotated, rotated)
        return cache, cache.attend(rotated)

    cache, expected = KVCache.create(X.shape), causal(jax_attn.apply_rope(X, np.arange(4)))
    for n in range(4):
        old, (cache, output) = cache, decode(cache, X[:, n : n + 1])
        assert_close(output, expected[:, n : n + 1])
        assert old.variables["cached_key"].is_deleted()
    assert len(traces) == 1


def test_a_query_whose_token_a_rolling_cache_has_overwritten_gives_nan():
    """Its slot holds a later token's position, which must not be taken for its own."""
    cache = KVCache.create(X.shape, spec=CacheSpec("rolling", slots=3))
    cache = cache.append(X[:, :2], X[:, :2]).append(X[:, 2:], X[:, 2:]).truncate([1, 3])
    output = cache.attend(X[[0, 1], [0, 2], None], local_window_size=(1, 0))
    assert nan_examples(output) == [1, 0]
    assert_close(output[1, 0], causal(X, local_window_size=(1, 0))[1, 2])


def test_a_rolling_cache_places_queries_that_outnumber_its_tokens_before_the_first():
    options, keys = {"is_causal": False, "local_window_size": (2, 1)}, X[:, :2]
    cache = KVCache.create(X.shape, spec=CacheSpec("rolling", slots=5)).append(keys, keys, positions=[7, 8])
    expected = jax_attn.dot_product_attention(X, keys, keys, causal_alignment="bottom_right", **options)
    assert_close(cache.attend(X, **options), expected)


def test_a_cross_cache_that_was_truncated_below_zero_gives_nan_with_a_mask_too():
    cache = jax.jit(KVCache.truncate)(create(spec=CacheSpec("cross")).append(X, X), np.array([-1, 2]))
    for each in (cache, cache.truncate(3)):
        assert nan_examples(jax.jit(KVCache.attend)(each, X, mask=np.ones(4, bool))) == [1, 0]
    assert nan_examples(cache.append(X, X).attend(X)) == [0, 0]


def test_a_rolling_cache_refuses_an_option_that_it_does_not_list(monkeypatch):
    """A new option that reads a key's index would be given its slot."""
    cache = KVCache.create(X.shape, spec=CacheSpec("rolling", slots=5)).append(X, X)
    assert set(CommonOptions.__annotations__) == rolling.OPTIONS | {"batch_invariant"}
    monkeypatch.setattr(rolling, "OPTIONS", rolling.OPTIONS - {"logits_soft_cap"})
    with pytest.raises(NotImplementedError, match=r"`logits_soft_cap`.*dense"):
        cache.attend(X, logits_soft_cap=2.0, **WINDOW)


@pytest.mark.parametrize(
    ("kind", "dtype", "layout"), [("dense", "float32", "heads-first"), ("paged", "int8", "batch-major")]
)
def test_a_latent_cache_takes_its_values_from_its_keys(kind, dtype, layout):
    where = {"page_table": np.array([[1], [0]])} if kind == "paged" else {}
    query, key, lengths = normal(2, 4, 2, 6), normal(2, 4, 1, 6, seed=1), np.array([4, 2])
    cache = KVCache.create(in_layout(key, layout).shape, spec=CacheSpec(kind, dtype, latent_dim=5), **LAYOUTS[layout])
    step = jax.jit(lambda cache, query, key: cache.append(key, lengths=lengths, **where).attend(query, **where))
    model = ListCache(2)
    model.append(key, key[..., :5], lengths)
    got = step(cache, in_layout(query, layout), in_layout(key, layout))
    assert_close(in_layout(got, layout), model.attention(query, lengths)[0], TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CacheSpec("cross", latent_dim=2), "cannot be 'cross'"),
        (lambda: CacheSpec(latent_dim=0), "`latent_dim` must be at least 1"),
        (lambda: KVCache.create(X.shape, spec=CacheSpec(latent_dim=5)), "`key_shape` must have that many"),
        (lambda: KVCache.create(X.shape, X.shape, spec=CacheSpec(latent_dim=2)), "`value_shape` must be left out"),
        (lambda: KVCache.create(X.shape, spec=CacheSpec(latent_dim=2)).append(X, X), "unless the cache is latent"),
        (lambda: KVCache.create(X.shape).append(X), "Pass `value`"),
    ],
)
def test_mistakes_with_a_latent_cache(mistake, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mistake)


def test_an_exported_caches_spec_opens_with_and_without_a_latent_dim():
    assert _from_json(b'["paged", "int8", 64, 8, "btn"]')[0] == CacheSpec("paged", "int8", 64, 8)
    cache = jax.eval_shape(lambda: KVCache.create(X.shape, spec=CacheSpec(latent_dim=3)))
    restored = jax.export.deserialize(jax.export.export(jax.jit(lambda cache: cache))(cache).serialize())
    assert restored.out_tree == jax.tree.structure(cache)
