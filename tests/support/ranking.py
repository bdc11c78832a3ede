"""`top_keys` in NumPy, inputs for it, and the comparison.

Inputs of small integers make every sum exact, in any dtype and order. Results must then be equal, and ties are many.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from jax_attn._api.top_keys import OPTIONS
from support.layouts import BATCH_MAJOR, LAYOUTS
from support.reference import visibility
from support.sparse import every_sparse_option

VARIED = ("query", "key", "weights")
_LIKE_THE_QUERY = ("weights", "d_weights", "scores", "d_scores")


def ranking_inputs(batch=2, queries=70, keys=150, heads=4, key_heads=1, dim=16, *, dtype=np.float32, seed=0, **options):
    rng = np.random.default_rng(seed)
    return {
        "query": rng.integers(-3, 4, (batch, queries, heads, dim)).astype(dtype),
        "key": rng.integers(-3, 4, (batch, keys, key_heads, dim)).astype(dtype),
        "weights": rng.integers(-2, 4, (batch, queries, heads)).astype(dtype),
        "relu": True,
        "count": 20,
    } | options


def with_normal_values(inputs, seed=0):
    rng = np.random.default_rng(seed)
    return inputs | {name: rng.standard_normal(inputs[name].shape).astype(inputs[name].dtype) for name in VARIED}


def every_mask(inputs, seed=0):
    return {name: x for name, x in every_sparse_option(inputs, seed).items() if name in OPTIONS}


def random_ranking_case(seed, dtypes=(np.float32, jnp.bfloat16, np.float16)):
    """Returns inputs and a layout."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    key_heads = pick(1, 1, 2, 3)
    sizes = (pick(1, 2, 3), pick(1, 3, 37, 130), pick(1, 70, 333, 1100), key_heads * pick(1, 2, 5, 16, 70), key_heads)
    inputs = ranking_inputs(*sizes, pick(1, 7, 16, 40, 72, 130), dtype=pick(*dtypes), seed=seed, relu=pick(1, 1, 0))
    inputs |= {"count": pick(1, 3, 20, 64, 100), "block_size": pick(1, 1, 1, 2, 16, 50, 64, 100)}
    masks = every_mask(inputs, seed)
    inputs |= {name: x for name, x in masks.items() if rng.random() < 0.4 and "segment" not in name}
    inputs |= {name: x for name, x in masks.items() if "segment" in name} if pick(0, 0, 1) else {}
    inputs |= {name: inputs[name][:1] for name in pick((), (), (), ("key",), ("weights",))}
    return inputs | ({"weights": None} if pick(0, 0, 1) else {}), pick(*LAYOUTS)


def _in_float64(inputs):
    """The query as [B,T,K,G,D], the keys as [B,S,K,D], and the weights as [B,T,K,G]."""
    query, key = (np.asarray(inputs[name]).astype(np.float64) for name in ("query", "key"))
    weights = np.asarray(1 if inputs.get("weights") is None else inputs["weights"]).astype(np.float64)
    grouped = (*query.shape[:2], key.shape[2], query.shape[2] // key.shape[2])
    weights = np.broadcast_to(weights, query.shape[:3]).reshape(grouped)
    return query.reshape(*grouped, query.shape[3]), np.broadcast_to(key, (len(query), *key.shape[1:])), weights


@np.errstate(invalid="ignore")
def all_scores(inputs):
    """[B,T,K,S], with -inf for the keys that a query does not see."""
    query, key, weights = _in_float64(inputs)
    products = query @ key.transpose(0, 2, 3, 1)[:, None]
    scores = (weights[..., None] * (np.maximum(products, 0) if inputs.get("relu") else products)).sum(axis=3)
    visible = visibility(len(query), query.shape[1], key.shape[1], inputs)[0]
    return np.where(visible.swapaxes(1, 2), scores, -np.inf)


def best_keys(inputs):
    """Takes each query's keys from the best down, unless their block is taken. Returns their scores too."""
    scores, count, block_size = all_scores(inputs), inputs["count"], inputs.get("block_size", 1)
    keys, best = np.full((*scores.shape[:3], count), -1), np.full((*scores.shape[:3], count), -np.inf)
    for row in np.ndindex(scores.shape[:3]):
        is_nan = np.isnan(scores[row])
        order = np.lexsort((np.where(is_nan, 0, -scores[row]), ~is_nan))  # It is stable.
        order = order[scores[row][order] != -np.inf]
        chosen = order[np.sort(np.unique(order // block_size, return_index=True)[1])][:count]
        keys[row][: len(chosen)], best[row][: len(chosen)] = chosen, scores[row][chosen]
    return keys, best


def expected(inputs):
    """The results; and if `inputs` have `d_scores`, the gradients."""
    keys, scores = best_keys(inputs)
    results = {"indices": keys // inputs.get("block_size", 1), "scores": scores}
    if "d_scores" not in inputs:
        return results
    query, key, weights = _in_float64(inputs)
    d_query, d_key, d_weights = (np.zeros(x.shape) for x in (query, key, weights))
    for b, t, k in zip(*np.nonzero((keys >= 0).any(axis=-1)), strict=True):
        own = keys[b, t, k][keys[b, t, k] >= 0]
        products = query[b, t, k] @ key[b, own, k].T
        gated = inputs["d_scores"][b, t, k, : len(own)] * (products > 0 if inputs.get("relu") else products == products)
        d_weights[b, t, k] = (gated * products).sum(axis=-1)
        d_query[b, t, k] = (weights[b, t, k, :, None] * gated) @ key[b, own, k]
        d_key[b, own, k] += (weights[b, t, k, :, None] * gated).T @ query[b, t, k]
    shape = inputs["query"].shape
    gradients = {"query": d_query.reshape(shape), "key": d_key, "weights": d_weights.reshape(shape[:3])}
    for name in (name for name in VARIED if inputs.get(name) is not None):
        is_shared = len(inputs[name]) == 1
        results[f"d_{name}"] = gradients[name].sum(axis=0, keepdims=True) if is_shared else gradients[name]
    return results


def with_cotangent(inputs):
    """Adds `d_scores`. It is NaN beside each -1, as the gradient of a loss that meets -inf may be."""
    keys, _ = best_keys(inputs)
    d_scores = np.random.default_rng(1).integers(-2, 3, keys.shape)
    return inputs | {"d_scores": np.where(keys < 0, np.nan, d_scores).astype(np.float32)}


def with_nan_where_unseen(inputs):
    """Puts NaN in the keys that no query sees, and in the queries that see no key and their weights."""
    (batch, queries, *_), keys = inputs["query"].shape, inputs["key"].shape[1]
    visible = visibility(batch, queries, keys, inputs)[0]
    is_query = visible.any(axis=(1, 3))
    inputs = dict(inputs)
    for name, is_used in (("key", visible.any(axis=(1, 2))), ("query", is_query), ("weights", is_query)):
        if inputs.get(name) is not None:
            inputs[name] = inputs[name].copy()
            inputs[name][~(is_used.any(axis=0, keepdims=True) if len(inputs[name]) == 1 else is_used)] = np.nan
    return inputs


def cached_case(kind, stored, layers=None, queries=1, keys=300, heads=4, key_heads=1, dim=24, dtype=np.float32):
    """Returns inputs, and a function that ranks them from such a cache. Each token has its own exact scale."""
    inputs = ranking_inputs(2, queries, keys, heads, key_heads, dim, dtype=dtype)
    rng, page_size = np.random.default_rng(2), 10
    inputs["query"][..., 0], inputs["key"][..., 0] = 0, {"int8": 127, "float8_e4m3fn": 448}.get(stored, 1)
    inputs["key"] *= np.exp2(rng.integers(-2, 3, (2, keys, key_heads, 1))).astype(dtype)
    inputs |= {"key_value_seq_lengths": np.array([keys, keys // 2 + 1]), "query_seq_lengths": np.array([queries, 1])}
    inputs |= {"is_causal": True, "causal_alignment": "bottom_right"}
    spec = jax_attn.CacheSpec(kind, stored, page_size=page_size if kind == "paged" else None, latent_dim=dim)
    table = rng.permutation(2 * keys // page_size).reshape(2, -1) if kind == "paged" else None
    where = {"page_table": table, "layer": layers and layers - 1}

    def from_a_cache(query, key, key_value_seq_lengths, causal_alignment, time_major, heads_first, **options):
        layout = {"time_major": time_major, "heads_first": heads_first}
        cache = jax_attn.KVCache.create(key.shape, spec=spec, layers=layers, **layout)
        return cache.append(key, lengths=key_value_seq_lengths, **where).top_keys(query, **options, **where)

    return with_nan_where_unseen(inputs), from_a_cache


def convert(layout, name, x):
    """From batch-major, or back."""
    return layout.convert("query" if name in _LIKE_THE_QUERY else name, x)


def both_passes(static, arrays, function=jax_attn.top_keys):
    arrays = dict(arrays)
    if (d_scores := arrays.pop("d_scores", None)) is None:
        return dict(zip(("indices", "scores"), function(**arrays, **static), strict=True))
    varied = {name: arrays.pop(name) for name in VARIED if name in arrays}
    scores, pull_back, indices = jax.vjp(lambda x: function(**x, **arrays, **static)[::-1], varied, has_aux=True)
    return {"indices": indices, "scores": scores} | {f"d_{name}": x for name, x in pull_back(d_scores)[0].items()}


def split(inputs, layout=BATCH_MAJOR):
    """Returns the static arguments, and the arrays in that layout."""
    arrays = {name: convert(layout, name, x) for name, x in inputs.items() if isinstance(x, np.ndarray)}
    return {name: x for name, x in inputs.items() if name not in arrays} | layout.keywords, arrays


def compiled(inputs, layout=BATCH_MAJOR, function=jax_attn.top_keys):
    """Returns a function that runs the call, and gives its results batch-major."""
    static, arrays = split(inputs, layout)
    run = jax.jit(functools.partial(both_passes, static, function=function))
    return lambda: {name: convert(layout, name, np.asarray(x)) for name, x in run(arrays).items()}


def assert_equal(got, wanted):
    """Gradients are rounded once to their dtype, after exact sums."""
    assert got.keys() == wanted.keys()
    assert (got["indices"].dtype, got["scores"].dtype) == (np.int32, np.float32)
    for name, x in got.items():
        rounded = wanted[name].astype(x.dtype)
        np.testing.assert_array_equal(x.astype(np.float64), rounded.astype(np.float64), err_msg=name, strict=True)


def check(inputs, layout=BATCH_MAJOR, function=jax_attn.top_keys):
    """For inputs of small integers."""
    assert_equal(compiled(inputs, layout, function)(), expected(inputs))


def assert_best_up_to_rounding(got, inputs, unit=2.0**-24):
    """For any inputs, and blocks of one key: the scores are the chosen keys', and no other key is clearly better."""
    sizes = {name: np.abs(inputs[name].astype(np.float64)) for name in VARIED}
    bound = 8 * unit * all_scores(inputs | sizes).max()
    exact, is_entry = all_scores(inputs), got["indices"] >= 0
    of_chosen = np.where(is_entry, np.take_along_axis(exact, got["indices"], -1), -np.inf)
    for wanted in (of_chosen, best_keys(inputs)[1]):
        np.testing.assert_allclose(got["scores"], wanted, rtol=0, atol=bound)
    in_order = np.sort(got["indices"], axis=-1)
    assert ((in_order[..., 1:] != in_order[..., :-1]) | (in_order[..., 1:] == -1)).all()
    assert (got["scores"][..., 1:] <= got["scores"][..., :-1]).all()
