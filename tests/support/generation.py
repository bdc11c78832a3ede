"""Cached generation with a layer, and the full causal pass in NumPy that it must equal."""

import jax
import numpy as np

from support import layers
from support.layers import FEATURES, normal

X = normal(3, 10, FEATURES)
SETTINGS = {"num_kv_heads": 2, "value_head_dim": 3, "rope_theta": 100}
FREQUENCIES = np.array([1, 0.1])
PLACED = {"local_window_size": (3, 0), "alibi_slopes": np.float32([0.5, 0.25, 0.125, 0.0625])}
# How many tokens each example gets in each call. The last padded chunk reaches past the end of a cache of 10.
UNEVEN = [(4, 1, 0), (2, 4, 3), (1, 1, 1), (1, 0, 1), (2, 4, 1)]


def generate(layer, parameters, x, schedule, *, time_major=False, capacity=10, cache=None, **options):
    """Feeds `x` in chunks padded with NaN. Returns each token's output, 0 for those never fed, and the cache."""

    def turn(x):
        return x.swapaxes(0, 1) if time_major else x

    cache = cache or layer.empty_cache(turn(np.zeros((len(x), capacity, FEATURES), x.dtype)))
    outputs, starts = np.zeros(x.shape), np.broadcast_to(np.asarray(cache["cache_index"]), len(x))
    step = jax.jit(lambda *arguments, **lengths: layer.decode(parameters, *arguments, **lengths, **options))
    for counts in schedule:
        chunk = np.full((len(x), max(counts), FEATURES), np.nan, x.dtype)
        for n, count in enumerate(counts):
            chunk[n, :count] = x[n, starts[n] : starts[n] + count]
        lengths = {"query_seq_lengths": np.array(counts)} if any(min(x) < max(x) for x in schedule) else {}
        output, cache = step(cache, turn(chunk), **lengths)
        for n, count in enumerate(counts):
            outputs[n, starts[n] : starts[n] + count] = turn(np.asarray(output))[n, :count]
        starts = starts + counts
    return outputs, cache


def full_pass(parameters, schedule, frequencies=FREQUENCIES, **options):
    fed = np.arange(10)[:, None] < np.sum(schedule, axis=0)[:, None, None]
    return fed * layers.multi_head(parameters, X, frequencies, is_causal=True, **options)
