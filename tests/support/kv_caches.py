"""Random arrays, a KV cache as Python lists, attention and RoPE in NumPy, and the layouts. It imports no Flax."""

import jax
import numpy as np

LAYOUTS = {"batch-major": {}, "time-major": {"time_major": True}, "heads-first": {"heads_first": True}}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def randomised(tree):
    """Arrays of the same shapes and dtypes. Fresh biases and scales are constants, which would hide a mix-up."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: (0.3 * rng.standard_normal(x.shape)).astype(x.dtype), tree)


def in_layout(x, layout):
    """From [B,T,N,...] to the layout, or back."""
    return np.swapaxes(x, *{"batch-major": (0, 0), "time-major": (0, 1), "heads-first": (1, 2)}[layout])


def per_token_in_layout(x, layout):
    return np.transpose(x) if layout == "time-major" else np.asarray(x)


def rotate(x, positions, frequencies, interleaved=False):
    """RoPE as a complex product. `x` is [B,T,N,D] and `positions` broadcasts to [B,T]."""
    pairs = len(frequencies)
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * np.asarray(positions)[..., None, None] * frequencies)
    x = np.array(x, np.float64)
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def attend_one_query(query, keys, values):
    """[N,D] against lists of [K,D]. Returns the output and the log-sum-exp."""
    if not keys:
        return 0, -np.inf
    keys, values = (np.repeat(np.float64(x), len(query) // len(x[0]), axis=1) for x in (keys, values))
    weights = np.exp(np.einsum("nd,snd->sn", query, keys) / np.sqrt(query.shape[-1]))
    return np.einsum("sn,snd->nd", weights / weights.sum(0), values), np.log(weights.sum(0))


class ListCache:
    """Takes and returns batch-major arrays."""

    def __init__(self, batch, is_cross=False):
        self.keys, self.values, self.is_cross = [[] for _ in range(batch)], [[] for _ in range(batch)], is_cross

    @property
    def lengths(self):
        return np.array([len(x) for x in self.keys])

    def append(self, key, value, lengths):
        for stored, new in ((self.keys, key), (self.values, value)):
            for b, count in enumerate(lengths):
                stored[b] = ([] if self.is_cross and count else stored[b]) + list(new[b, :count])

    def truncate(self, lengths):
        for stored in (self.keys, self.values):
            stored[:] = [tokens[:count] for tokens, count in zip(stored, lengths, strict=True)]

    def attention(self, query, lengths, left=None):
        """For each example's first `lengths` queries, which are its last tokens. Other rows are empty."""
        width = next(x[0].shape[-1] for x in self.values if x)
        output, log_sum_exp = np.zeros((*query.shape[:-1], width)), np.full(query.shape[:-1], -np.inf)
        for b, count in enumerate(lengths):
            for t in range(count):
                end = len(self.keys[b]) - (0 if self.is_cross else count - 1 - t)
                seen = slice(0 if left is None else max(end - 1 - left, 0), end)
                output[b, t], log_sum_exp[b, t] = attend_one_query(
                    query[b, t], self.keys[b][seen], self.values[b][seen]
                )
        return output, log_sum_exp
