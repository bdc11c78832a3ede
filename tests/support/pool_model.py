"""A server's life with one pool of pages, beside a model that keeps each sequence's tokens in a NumPy array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from support import harness
from support.pools import BAD_ENTRIES, FLOAT8, INT8

BF16 = jnp.bfloat16
SEQUENCES, ROWS, CAPACITY, HEADS, KEY_HEADS, DIM = 4, 24, 90, 4, 2, 16
NAMES = ("key", "value")
# Of the query, and of the pages.
DTYPES = [(BF16, BF16), (np.float32, INT8), (np.float16, FLOAT8), (np.float32, np.float32), (BF16, np.float16)]


@functools.partial(jax.jit, static_argnames=("static_window", "implementation"))
def _step(cache, query, tokens, places, traced_window, static_window, implementation):
    cache = dict(cache)
    for name in NAMES:
        pages, scales = f"{name}_pages", f"{name}_scales"
        written = jax_attn.append_to_pages(cache[pages], tokens[name], scales=cache.get(scales), **places)
        cache |= dict(zip((pages, scales), jax.tree.leaves(written), strict=False))
    window = (static_window if traced_window is None else traced_window, 0)
    return cache, jax_attn.paged_attention(
        query, **cache, **places, local_window_size=window, implementation=implementation
    )


class ServedPool:
    """Random ragged steps, between which sequences rewind, end, and free the pages behind their window.

    Freed pages are overwritten with NaN and given to other sequences, and so is every slot that the model says is dead.
    """

    def __init__(self, seed):
        dtype, stored = DTYPES[seed % len(DTYPES)]
        self.rng, self.dtype, self.stored = np.random.default_rng(seed), dtype, np.dtype(stored)
        self.page_size, self.window = self.pick(1, 5, 16), self.pick(0, 7, 20, 70)
        self.is_traced, self.layer = self.pick(False, True), self.pick(None, 1)
        entries = -(-CAPACITY // self.page_size)
        self.table = np.full((SEQUENCES, entries), -1, np.int32)
        self.free = list(self.rng.permutation(SEQUENCES * entries))
        self.pages = [{} for _ in range(SEQUENCES)]  # By entry of the table.
        self.lengths, self.kept_from = np.zeros(SEQUENCES, np.int32), np.zeros(SEQUENCES, np.int32)
        self.model = {name: np.zeros((SEQUENCES, CAPACITY, KEY_HEADS, DIM), dtype) for name in NAMES}

        shape = (*[2] * bool(self.layer), len(self.free), self.page_size, KEY_HEADS, DIM)
        self.cache = {f"{name}_pages": np.zeros(shape, stored) for name in NAMES}
        self.largest, self.unit = (448, 2.0**-8) if self.stored == FLOAT8 else (127, 2.0**-6)
        self.scaling = self.pick("tokens", "heads", *[None] * (self.stored != INT8))
        if self.scaling:
            scales = np.zeros(shape[:-1]) if self.scaling == "tokens" else np.full(KEY_HEADS, self.unit)
            self.cache |= {f"{name}_scales": scales.astype(np.float32) for name in NAMES}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_tokens(self):
        """They survive every dtype and every kind of scale exactly."""
        x = (self.rng.standard_normal((ROWS, KEY_HEADS, DIM)) * self.largest / 3).clip(-self.largest, self.largest)
        x = x.round().astype(FLOAT8 if self.stored == FLOAT8 else float).astype(float)
        x[..., 0] = self.largest
        sizes = 2.0 ** self.rng.integers(-1, 1, (ROWS, KEY_HEADS, 1)) if self.scaling == "tokens" else 1
        return (x * sizes * self.unit).astype(self.dtype)

    def rewind_and_free(self, sequence):
        event, length = self.rng.random(), self.lengths[sequence]
        if event < 0.08 or length == CAPACITY:  # A new request takes its place.
            length = self.kept_from[sequence] = 0
        elif event < 0.3:  # Rejected drafts. It can go back only as far as its window is still kept.
            earliest = self.kept_from[sequence] and self.kept_from[sequence] + self.window
            length = max(length - self.rng.integers(1, 9), earliest)
        if self.rng.random() < 0.7:
            self.kept_from[sequence] = max(self.kept_from[sequence], length - self.window)
        self.lengths[sequence] = length
        for entry in list(self.pages[sequence]):
            if not max(self.kept_from[sequence], entry * self.page_size) < min(length, (entry + 1) * self.page_size):
                self.free.append(self.pages[sequence].pop(entry))
                self.table[sequence, entry] = self.pick(self.free[-1], *BAD_ENTRIES)

    def overwrite_dead_slots(self):
        is_dead = np.ones(self.cache["key_pages"].shape[-4:-2], bool)
        for sequence, pages in enumerate(self.pages):
            for token in range(self.kept_from[sequence], self.lengths[sequence]):
                is_dead[pages[token // self.page_size], token % self.page_size] = False
        for name, x in self.cache.items():
            if x.ndim > 1:
                self.cache[name] = np.array(x)
                self.cache[name][(self.layer,) * bool(self.layer)][is_dead] = 127 if x.dtype == INT8 else np.nan

    def check(self, backend, steps=25):
        for _ in range(steps):
            self.step(backend)

    def step(self, backend):
        for sequence in range(SEQUENCES):
            self.rewind_and_free(sequence)
        self.overwrite_dead_slots()

        rows, tokens = np.zeros(SEQUENCES, np.int32), {name: self.draw_tokens() for name in NAMES}
        for sequence in self.rng.permutation(SEQUENCES):
            rows[sequence] = min(self.pick(0, 1, 1, 6, 20), ROWS - rows.sum(), CAPACITY - self.lengths[sequence])
        starts = np.cumsum([0, *rows], dtype=np.int32)
        for sequence, pages in enumerate(self.pages):
            for row, token in enumerate(self.lengths[sequence] + np.arange(rows[sequence]), starts[sequence]):
                if (entry := token // self.page_size) not in pages:
                    pages[entry] = self.table[sequence, entry] = self.free.pop()
                for name in NAMES:
                    self.model[name][sequence, token] = tokens[name][row]
        self.lengths += rows

        query = self.rng.standard_normal((ROWS, HEADS, DIM)).astype(self.dtype)
        places = {"page_table": self.table, "key_value_seq_lengths": self.lengths, "query_starts": starts}
        windows = (self.window, None) if self.is_traced else (None, self.window)
        self.cache, output = jax.device_get(
            _step(self.cache, query, tokens, places | {"layer": self.layer}, *windows, backend.implementation)
        )
        assert not output[starts[-1] :].astype(float).any()

        def padded(x):
            is_own = np.arange(ROWS)[None] < rows[:, None]
            return np.where(is_own[..., None, None], [np.roll(x, -at, 0) for at in starts[:-1]], 0).astype(x.dtype)

        call = self.model | {"query": padded(query), "d_output": np.zeros_like(padded(query))}
        call |= {"query_seq_lengths": rows, "key_value_seq_lengths": self.lengths, "causal_alignment": "bottom_right"}
        harness.assert_matches_reference(
            backend, {"output": padded(output)}, call | {"local_window_size": (self.window, 0)}
        )
