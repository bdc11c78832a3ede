"""One random sequence, and the many calls that must give its tokens the same bits under `batch_invariant=True`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from support.layouts import LAYOUTS
from support.random_cases import DTYPES
from support.varlen import bounds_of


def assert_same_bits(got, expected, what=""):
    for found, wanted in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        assert not np.isnan(wanted.astype(float)).any()
        np.testing.assert_array_equal(*(x.view(f"uint{8 * x.itemsize}") for x in (found, wanted)), err_msg=what)


class Scenario:
    """Each method runs the tokens from `begin` to `end` in one way, and returns their output and log-sum-exp."""

    def __init__(self, seed, *, longest, cuts=3, dtype=None):
        self.rng, self.cuts = np.random.default_rng(seed), cuts
        self.dtype, self.length = dtype or DTYPES[seed % 3], int(self.rng.integers(longest // 2, longest))
        self.key_heads = self.pick(1, 2)
        self.heads, self.dim = self.key_heads * self.pick(1, 3, 8), self.pick(16, 40, 136)
        self.value_dim = self.pick(self.dim, 24)
        self.query, self.key, self.value = self.tokens(self.length, self.length)
        options = {
            "local_window_size": (int(self.rng.integers(self.length)), 0),
            "logits_soft_cap": 3.0,
            "sinks": self.rng.standard_normal(self.heads, np.float32),
            "alibi_slopes": self.rng.random(self.heads, np.float32) / 64,
            "score_mod": lambda score, b, h, q, k: score * jnp.cos((q % 5 + k % 3).astype(score.dtype)),
            "mask_mod": lambda b, h, q, k: (k // 20 % 3 != 1) | (k == q),
        }
        self.options = {name: x for name, x in options.items() if self.rng.random() < 0.3}
        self.options |= {"is_causal": True, "batch_invariant": True, "return_residual": True}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tokens(self, queries, keys):
        shapes = (queries, self.heads, self.dim), *((keys, self.key_heads, dim) for dim in (self.dim, self.value_dim))
        return [self.rng.standard_normal(shape, np.float32).astype(self.dtype) for shape in shapes]

    def among_others(self, begin, end):
        """Returns a batch of (query, key, value), and the index of this sequence in it."""
        batch = []
        for _ in range(self.pick(0, 1, 2)):
            keys = int(self.rng.integers(1, self.length))
            batch.append(self.tokens(self.pick(1, int(self.rng.integers(keys) + 1)), keys))
        batch.insert(
            index := int(self.rng.integers(len(batch) + 1)), (self.query[begin:end], self.key[:end], self.value[:end])
        )
        return batch, index

    def trained(self):
        attend = functools.partial(jax_attn.dot_product_attention, **self.options)
        return jax.jit(lambda *arrays: jax.vjp(attend, *arrays)[0])(self.query, self.key, self.value)

    def padded(self, begin, end):
        (batch, index), layout, spare = self.among_others(begin, end), self.pick(*LAYOUTS), self.pick(0, 70)
        arrays, lengths = [], []
        for name, parts in zip(("query", "key", "value"), zip(*batch, strict=True), strict=True):
            lengths.append(np.array([len(x) for x in parts]))
            size = max(lengths[-1]) + spare * (name != "query")
            arrays.append(
                layout.convert(name, np.stack([np.pad(x, [(0, size - len(x)), (0, 0), (0, 0)]) for x in parts]))
            )
        places = {
            "query_seq_lengths": lengths[0],
            "key_value_seq_lengths": lengths[1],
            "causal_alignment": "bottom_right",
        }
        attend = functools.partial(jax_attn.dot_product_attention, **places, **layout.keywords, **self.options)
        return [layout.convert("output", x)[index, : end - begin] for x in jax.device_get(jax.jit(attend)(*arrays))]

    def packed(self, begin, end):
        batch, index = self.among_others(begin, end)
        parts = list(zip(*batch, strict=True))
        bounds = [bounds_of(map(len, each)) for each in parts[:2]]
        found = jax.jit(functools.partial(jax_attn.varlen_attention, **self.options))(
            *map(np.concatenate, parts), *bounds
        )
        return [x[bounds[0][index] : bounds[0][index + 1]] for x in jax.device_get(found)]

    def paged(self, begin, end):
        (batch, index), size = self.among_others(begin, end), self.pick(1, 5, 16, 256)
        queries, keys, values = zip(*batch, strict=True)
        table = self.rng.permutation(len(batch) * (entries := self.length // size + 1)).reshape(-1, entries)

        def pages(sequences):
            pool = np.full((table.size, size, *sequences[0].shape[1:]), np.nan, self.dtype)
            for row, x in zip(table, sequences, strict=True):
                pool[row[np.arange(len(x)) // size], np.arange(len(x)) % size] = x
            return pool

        starts = bounds_of(map(len, queries))
        places = {"page_table": table, "key_value_seq_lengths": np.array([*map(len, keys)]), "query_starts": starts}
        attend = jax.jit(functools.partial(jax_attn.paged_attention, **self.options))
        found = attend(np.concatenate(queries), pages(keys), pages(values), **places)
        return [x[starts[index] : starts[index + 1]] for x in jax.device_get(found)]

    def check(self):
        """Compares training with a decoding step, a long chunk, the first few tokens and a short chunk."""
        expected = jax.device_get(self.trained())
        for way in (self.padded, self.packed, self.paged):
            for number in range(self.cuts + 1):
                end = int(
                    self.rng.integers(1, 30) if number == 2 else self.rng.integers(self.length // 2, self.length + 1)
                )
                begin = max(
                    0, end - (1, int(self.rng.integers(17, self.length)), 30, int(self.rng.integers(2, 17)))[number]
                )
                assert_same_bits(way(begin, end), [x[begin:end] for x in expected], f"{way.__name__}, {begin}:{end}")
