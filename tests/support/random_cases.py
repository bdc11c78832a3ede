"""Seeded random combinations of all options, shapes and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np

from support import dense
from support.harness import make_inputs
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR
from support.reference import visibility

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def by_distance(table, score, batch, head, query, key):
    return score + table[head, (key - query).clip(-8, 7) + 8]


def by_both_tokens(table, score, batch, head, query, key):
    gate = jax.nn.sigmoid(table[head, (query + batch) % 16]) * jax.nn.sigmoid(table[0, key % 16])
    return jnp.where((query + key) % 11 == 0, -jnp.inf, gate * score + table[head, query % 4 * 4 + key % 4])


SCORE_MODS = (by_distance, by_both_tokens)
MASK_MODS = (
    lambda batch, head, query, key: (key <= query + 8 * head) | (key < 5 + batch),
    lambda batch, head, query, key: abs(query // 24 - key // 24) <= 1,
)


def random_case(seed, *, longest=200, multiple=1, dims=(8, 19, 32, 40, 64, 80, 96, 128, 192, 256), dtypes=DTYPES):
    """Inputs for `harness.check`, and the layout to run them in. A case that hides nearly all is drawn again."""
    rng = np.random.default_rng(seed)
    while True:
        inputs, layout = _draw(rng, seed, longest, multiple, dims, dtypes)
        if visible_scores(inputs).any(axis=-1).mean() >= 0.2:
            return inputs, layout


def random_tiny_case(seed):
    """The same with up to 32 tokens, and enough examples to fill several vectors."""
    return _draw(np.random.default_rng(seed), seed, 33, 1, (1, 3, 8, 12, 19), DTYPES, tiny=True)


def visible_scores(inputs):
    """Broadcastable to [B,N,T,S]."""
    visible, places, *_ = visibility(*inputs["query"].shape[:2], inputs["key"].shape[1], inputs)
    if "mask_mod" in inputs:
        visible = visible & dense.mask(inputs["mask_mod"], inputs["query"].shape[2], *places)
    return visible & inputs.get("mask", True) & (np.asarray(inputs.get("bias", 0), float) > -np.inf)


def _draw(rng, seed, longest, multiple, dims, dtypes, tiny=False):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def sometimes(probability=0.3):
        return rng.random() < probability

    def length():
        size = pick(
            rng.integers(1, 20), rng.integers(1, longest), rng.integers(longest // 2, longest), 8 if tiny else 128
        )
        return int(size + -size % multiple)

    def broadcast_shape():
        shape = tuple(size if sometimes(0.7) else 1 for size in (batch, heads, queries, keys))
        return shape[pick(0, 0, 1, 2) :]

    def segments(size):
        ids = np.sort(rng.integers(3, size=(batch, size))) if sometimes(0.7) else rng.integers(3, size=(batch, size))
        return np.array([7, -(2**31), 2**31 - 1], np.int32)[ids]

    def positions(size):
        rising = np.cumsum(rng.integers(3, size=(batch, size), dtype=np.int32), axis=1, dtype=np.int32)
        return pick(rising, np.roll(rising, size // 3, axis=1), rng.permuted(rising, axis=1))

    batch, key_heads, queries, dim, dtype = pick(1, 2, 3), pick(1, 2), length(), pick(*dims), pick(*dtypes)
    batch += 9 * tiny
    heads = key_heads * pick(1, 1, 2, 3)
    keys = length() if sometimes(0.6) else queries
    value_dim = pick(*dims) if sometimes() else dim
    inputs = make_inputs(batch, queries, keys, heads, key_heads, dim, value_dim, dtype=dtype, seed=seed)

    inputs["is_causal"] = sometimes(0.4)
    inputs["causal_alignment"] = pick("top_left", "bottom_right")
    inputs["reproducible"] = sometimes()
    if sometimes(0.4):
        inputs["query_seq_lengths"] = rng.integers(-2, queries + 10, batch, np.int32)
    if sometimes(0.4):
        inputs["key_value_seq_lengths"] = rng.integers(-2, keys + 10, batch, np.int32)
    if sometimes():
        inputs["query_offset"] = rng.integers(-queries // 2, keys, pick(batch, ()), np.int32)
    if sometimes():
        inputs["local_window_size"] = tuple(pick(None, 0, int(rng.integers(keys)), 2**31 - 1) for _ in range(2))
    if sometimes():
        inputs["query_segment_ids"] = segments(queries)
        if keys != queries or sometimes():
            inputs["key_value_segment_ids"] = segments(keys)
    if sometimes():
        shape = broadcast_shape()
        # Coarse blocks make whole tiles empty and full; the noise makes others partial.
        blocks = rng.choice([0.0, 0.5, 1.0, 1.0], (*shape[:-2], 8, 8)).repeat(128, -2).repeat(128, -1)
        inputs["mask"] = rng.random(shape) < blocks[..., : shape[-2], : shape[-1]]
    if sometimes():
        bias = rng.standard_normal(broadcast_shape())
        inputs["bias"] = np.where(rng.random(bias.shape) < pick(0, 0.1), -np.inf, bias).astype(pick(*DTYPES))
    if sometimes():
        inputs["alibi_slopes"] = (rng.random(pick(heads, (batch, heads))) / 8).astype(np.float32)
    if sometimes():
        inputs["logits_soft_cap"] = pick(1.5, 30.0)
    if sometimes():
        inputs["sinks"] = (2 * rng.standard_normal(heads)).astype(np.float32)
    if sometimes():
        scale = pick(0.5, 2.0, -1.0, 0.0) * dim**-0.5
        inputs["scale"] = pick(scale, np.array(scale, np.float32))
    if sometimes():
        inputs.update(dropout_rate=pick(0.1, 0.5), dropout_rng=jax.random.key(seed), broadcast_dropout=sometimes())
    if sometimes():
        inputs["d_log_sum_exp"] = rng.standard_normal((batch, queries, heads), np.float32)
    layout = TIME_MAJOR if sometimes() else (BATCH_MAJOR, HEADS_FIRST)[seed % 2]

    if sometimes():
        inputs.pop("causal_alignment"), inputs.pop("query_offset", None)
        inputs["query_positions"], inputs["key_value_positions"] = positions(queries), positions(keys)
    if sometimes() and "local_window_size" in inputs:
        inputs["local_window_size"] = np.array([-1 if side is None else side for side in inputs["local_window_size"]])
    for name in pick((), (), ("key", "value"), (pick("key", "value"),)):
        inputs[name] = inputs[name][:1]
    inputs.update(return_max_logit=sometimes(0.5), precise_gradients=not sometimes())
    if sometimes():
        inputs.update(score_mod=pick(*SCORE_MODS), learned=rng.standard_normal((heads, 16), np.float32))
    if sometimes():
        inputs["mask_mod"] = pick(*MASK_MODS)
    return inputs, layout
