"""Attention and its gradients in NumPy, written from the documented definition and sharing no code with the library.

Users' functions are JAX's, and tests/support/dense.py has JAX run them at every score.

In float64 it is the truth. In a narrower dtype it is the naive computation whose error sets the tolerance.
"""

from dataclasses import dataclass

import numpy as np

from support import dense


@dataclass
class Result:
    values: dict  # "output", "log_sum_exp", and "d_query" and so on
    # The rest is for float64 only.
    sizes: dict | None = None  # The magnitude at which each element is rounded: its own, or its terms' if they cancel.
    score_terms: np.ndarray | None = None  # [B,T,N]: the magnitudes that add up to a score, averaged by its weight.
    capped_scores: np.ndarray | None = None  # Likewise, of the part that has passed the soft cap.
    largest_terms: np.ndarray | None = None  # [B,N]: the greatest of those magnitudes among a head's visible scores.


def round_to_tf32(x):
    bits = np.asarray(x, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def visibility(batch, queries, keys, options):
    """[B,1,T,S] visibility, from every option but the masks and the bias; p and j; and the lengths."""

    def per_example(name, default):
        value = options.get(name)
        return np.broadcast_to(np.asarray(default if value is None else value).astype(np.int64), (batch,))

    q_length = per_example("query_seq_lengths", queries).clip(0, queries)
    kv_length = per_example("key_value_seq_lengths", keys).clip(0, keys)
    offset = per_example("query_offset", 0)
    if options.get("causal_alignment") == "bottom_right":
        offset = offset + kv_length - q_length
    i, j = np.arange(queries)[:, None], np.arange(keys)
    visible = (i < q_length[:, None, None]) & (j < kv_length[:, None, None])

    p = i + offset[:, None, None]
    if (positions := options.get("query_positions")) is not None:
        key_positions = options.get("key_value_positions")
        p = np.asarray(positions, np.int64)[:, :, None]
        j = np.asarray(positions if key_positions is None else key_positions, np.int64)[:, None, :]
    if options.get("is_causal"):
        visible &= j <= p
    window = options.get("local_window_size")
    if isinstance(window, np.ndarray):  # It is traced.
        window = tuple(None if side < 0 else int(side) for side in np.broadcast_to(window, 2))
    left, right = window if isinstance(window, tuple) else (window, window)
    if left is not None:
        visible &= p - left <= j
    if right is not None:
        visible &= j <= p + right
    if (ids := options.get("query_segment_ids")) is not None:
        key_ids = options.get("key_value_segment_ids")
        visible &= np.asarray(ids)[:, :, None] == np.asarray(ids if key_ids is None else key_ids)[:, None, :]
    places = (np.broadcast_to(x, visible.shape)[:, None] for x in (p, j))
    return visible[:, None], tuple(places), q_length, kv_length


def entry_weights(weights, options):
    """From the [B,N,T,S] weights of each key's one copy: for each entry, the sum over its keys and its list's heads."""
    batch, heads, queries, keys = weights.shape
    indices = np.asarray(options["indices"])
    lists = indices.shape[2]
    by_list = weights.reshape(batch, lists, heads // lists, queries, keys).sum(axis=2).swapaxes(1, 2)
    block_of_key = np.arange(keys) // options.get("block_size", 1)
    found = np.zeros((batch, *indices.shape[1:]), weights.dtype)
    for at in range(indices.shape[-1]):
        found[..., at] = np.where(indices[..., at, None] == block_of_key, by_list, 0).sum(axis=-1)
    return found


def times_chosen(batch, queries, heads, keys, options):
    """[B,N,T,S]: how many entries of each query's list name each key. Without `indices` it is 1."""
    if options.get("indices") is None:
        return np.ones((1, 1, 1, 1), np.int64)
    indices = np.asarray(options["indices"]).swapaxes(1, 2)
    block_of_key = np.arange(keys) // options.get("block_size", 1)
    counts = np.zeros((*indices.shape[:3], keys), np.int64)
    for entries in np.moveaxis(indices, -1, 0):
        counts += entries[..., None] == block_of_key
    return np.broadcast_to(counts.repeat(heads // counts.shape[1], axis=1), (batch, heads, queries, keys))


def attention(
    query,
    key,
    value,
    d_output,
    d_log_sum_exp=None,
    *,
    keep=None,
    dtype=np.float64,
    tf32=False,
    narrow_products=False,
    **options,
):
    """Batch-major, with one batch axis. `keep` is the dropout pattern.

    It rounds to `dtype` around each product, but as in `jax.nn` the scores and the softmax are at least float32.
    `narrow_products` says that the sizes are for judging a call in 16 bits or in TF32.
    """
    work = np.float64 if dtype == np.float64 else np.float32
    is_latent = value is None
    value = key[..., : options["value_head_dim"]] if is_latent else value

    def rounded(x):
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(dtype).astype(work)

    def product(a, b, then=rounded):
        if tf32:
            a, b = round_to_tf32(a), round_to_tf32(b)
        if dtype != np.float32 or tf32:
            return then(a @ b)
        # In float32 the sums themselves make the error, so they are the textbook's, not whatever this host's BLAS does.
        return np.einsum("...ik,...kj->...ij", a, np.ascontiguousarray(b))

    def sum_over_copies(a, b, copies):
        """`product`, where a repeated key's `copies` each make a term of the sum, as they do once they are gathered."""
        if dtype == np.float64 or (most := copies.max(initial=1)) == 1:
            return product(a, b)
        terms = [np.where(copies > each, a / copies.clip(1).astype(work), 0) for each in range(most)]
        return product(np.concatenate(terms, axis=-1), np.concatenate([b] * most, axis=-2))

    def by_head(x, lengths, repeats=1):
        x = np.where(np.arange(x.shape[1])[:, None, None] < lengths[:, None, None, None], np.asarray(x, work), 0)
        return np.repeat(x.swapaxes(1, 2), repeats, axis=1)

    def like(operand, x):
        """Summed over the heads, and the examples, that share a key or a value."""
        return sum_to(x.reshape(batch, key_heads, group, *x.shape[2:]).sum(axis=2).swapaxes(1, 2), operand.shape)

    def option(name, default):
        return np.asarray(default if options.get(name) is None else options[name]).astype(work)

    batch, queries, heads, head_dim = query.shape
    _, keys, key_heads, _ = key.shape
    group = heads // key_heads
    visible, (p, j), q_length, kv_length = visibility(batch, queries, keys, options)
    q, k, v = by_head(query, q_length), by_head(key, kv_length, group), by_head(value, kv_length, group)
    do = by_head(d_output, q_length)
    scale, bias, cap = option("scale", head_dim**-0.5), option("bias", 0), options.get("logits_soft_cap")
    sinks = np.broadcast_to(option("sinks", -np.inf)[..., None, None], (batch, heads, queries, 1))

    logits = product(q, k.mT, then=np.asarray)
    scores = scale * logits
    slope_of_cap = 1
    if cap is not None:
        squashed = rounded(np.tanh(scores / cap))
        scores, slope_of_cap = rounded(cap * squashed), 1 - squashed**2
    distances = np.abs(p - j).astype(work)
    capped, alibi = scores, option("alibi_slopes", 0)[..., None, None] * distances
    scores = capped + bias - alibi
    if options.get("mask") is not None:
        visible = visible & options["mask"]
    counts = times_chosen(batch, queries, heads, keys, options)
    visible = visible & (counts > 0)
    if options.get("mask_mod"):
        visible = visible & dense.mask(options["mask_mod"], heads, p, j)
    changed = dense.Changed(options.get("score_mod"), options.get("learned"), scores, visible, p, j)
    scores = changed.scores.astype(work)
    scores = np.concatenate([np.where(visible, scores, -np.inf), sinks], axis=-1)

    largest = scores.max(axis=-1, keepdims=True)
    empty = largest == -np.inf
    exponentials = np.exp(scores - np.where(empty, 0, largest))
    exponentials[..., :-1] *= counts
    total = np.where(empty, 1, exponentials.sum(axis=-1, keepdims=True))
    log_sum_exp = (largest + np.log(total))[..., 0]
    weights = exponentials / total
    dropout = 1 if keep is None else keep.astype(work) / (1 - options["dropout_rate"])
    dropped = rounded(rounded(weights[..., :-1]) * dropout)
    output = sum_over_copies(dropped, v, counts)

    d_weights = np.concatenate([product(do, v.mT) * dropout, np.zeros_like(sinks)], axis=-1)
    mean = (weights * d_weights).sum(axis=-1, keepdims=True)
    d_total = 0 if d_log_sum_exp is None else np.asarray(d_log_sum_exp, work).swapaxes(1, 2)[..., None]
    d_scores = rounded(weights * (d_weights - mean + d_total))
    d_biased = d_scores[..., :-1] * changed.slopes.astype(work)
    d_scaled = rounded(d_biased * slope_of_cap)
    d_logits = rounded(d_scaled * scale)

    def sum_to(x, shape):
        aligned = (1,) * (x.ndim - len(shape)) + tuple(shape)
        return x.sum(axis=tuple(axis for axis, size in enumerate(aligned) if size == 1)).reshape(shape)

    values = {
        "output": output.swapaxes(1, 2),
        "log_sum_exp": log_sum_exp.swapaxes(1, 2),
        "max_logit": scores[..., :-1].max(axis=(2, 3), initial=-np.inf),
        "d_query": sum_over_copies(d_logits, k, counts).swapaxes(1, 2),
        "d_key": rounded(like(key, sum_over_copies(d_logits.mT, q, counts.mT))),
        "d_value": rounded(like(value, sum_over_copies(dropped.mT, do, counts.mT))),
        "d_bias": sum_to(d_biased, bias.shape),
        "d_learned": changed.d_learned(d_scores[..., :-1]),
        "d_sinks": sum_to(d_scores[..., -1].sum(axis=-1), np.shape(options.get("sinks"))),
        "d_scale": (d_scaled * logits).sum(),
        "d_alibi_slopes": -sum_to((d_biased * distances).sum(axis=(2, 3)), np.shape(options.get("alibi_slopes"))),
    }
    if options.get("indices") is not None:
        values["entry_weights"] = entry_weights(weights[..., :-1] / counts.clip(1), options)

    def with_latent_sum(arrays):
        if is_latent:
            arrays["d_key"][..., : value.shape[-1]] += arrays["d_value"]
        return arrays

    if dtype != np.float64:
        return Result(with_latent_sum(values) | {"d_key": rounded(values["d_key"])})
    values = with_latent_sum(values)

    # Roundings of a sum's terms add up like independent errors, whether or not the terms themselves cancel.
    spread = np.concatenate([(do**2 @ v.mT**2) * dropout**2, np.zeros_like(sinks)], axis=-1)
    spread = spread + ((do * output) ** 2).sum(-1, keepdims=True) + d_total**2
    terms = weights**2 * spread
    if narrow_products:
        # A score's gradient is its weight times d_weight - mean. Only such differences may be rounded, also where the
        # mean adds them up. Their two sides must be kept 8 bits finer.
        differences = weights * (d_weights - mean)
        terms = d_scores**2 + weights**2 * (differences**2).sum(axis=-1, keepdims=True) + 2.0**-16 * terms
    learned_terms = changed.d_learned_squares(terms[..., :-1])
    terms[..., :-1] *= changed.slopes**2
    squared_logits = q**2 @ k.mT**2
    squares = {
        "output": (dropped**2 @ v**2).swapaxes(1, 2),
        "log_sum_exp": (weights[..., :-1] * scale**2 * squared_logits).max(axis=-1, initial=0).swapaxes(1, 2),
        "max_logit": 0,
        "entry_weights": 0,
        "d_query": (scale**2 * terms[..., :-1] @ k**2).swapaxes(1, 2),
        "d_key": scale**2 * like(key, terms[..., :-1].mT @ q**2),
        "d_value": like(value, dropped.mT**2 @ do**2),
        "d_bias": sum_to(terms[..., :-1], bias.shape),
        "d_learned": learned_terms,
        "d_sinks": sum_to(terms[..., -1].sum(axis=-1), np.shape(options.get("sinks"))),
        "d_scale": (terms[..., :-1] * squared_logits).sum(),
        "d_alibi_slopes": sum_to(
            (terms[..., :-1] * distances**2).sum(axis=(2, 3)), np.shape(options.get("alibi_slopes"))
        ),
    }
    squares = with_latent_sum(squares)
    sizes = {
        name: np.maximum(np.where(np.isfinite(x), abs(x), 0), np.sqrt(squares[name])) for name, x in values.items()
    }

    def mean_of(per_score):
        return (weights[..., :-1] * np.where(weights[..., :-1] > 0, per_score, 0)).sum(axis=-1).swapaxes(1, 2)

    summed = abs(scale) * (abs(q) @ abs(k.mT)) + abs(bias) + abs(alibi)
    summed = changed.terms(summed)
    largest_terms = summed.max(axis=(2, 3), initial=0, where=scores[..., :-1] > -np.inf)
    return Result(values, sizes, mean_of(summed), mean_of(abs(capped)), largest_terms)
