"""One thing to time: its sizes, which keys each query sees, and how much work that is."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jax_attn._tools.bench.derivatives import DERIVATIVES

DTYPES = ("bfloat16", "float16", "float32")
PARTS = 16  # A window, and a packed document, is this part of the length.
LAYERS, VOCABULARY, EXPANSION = 2, 256, 4  # Of the model that is trained.
RADIUS = 3  # Of a neighbourhood in a square image.
BUCKETS = 32  # Of a relative bias.

Task = Literal[
    "forward",
    "forward+backward",
    "training step",
    "jvp",
    "jvp-of-jvp",
    "jvp-of-grad",
    "grad-of-grad",
    "grad-of-jvp",
    "jvp-of-jvp-of-grad",
]
Mask = Literal["padding", "window", "packed", "packed-dense", "part-filled", "prefix", "neighbourhood", "uneven"]


@dataclass(frozen=True, kw_only=True)
class Case:
    """Its fields are stored in saved reports, so a new one needs a default."""

    task: Task
    dtype: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int
    value_head_dim: int
    causal: bool = False
    mask: Mask | None = None  # The first four are causal too.
    time_major: bool = False
    data_shards: int = 1
    model_shards: int = 1
    soft_cap: int | None = None
    as_function: bool = False  # Whether the mask is a `mask_mod`, and dense for the peers that have no such thing.
    relative_bias: bool = False  # T5's, with the gradient of its table.
    page_size: int | None = None
    cache_dtype: str | None = None  # Of quantised pages, which have a scale for each token and head.
    latent: bool = False  # Whether the values are part of the keys, in pages.
    layers: int | None = None  # A decoding step of so many modules, each with a cache of its own.
    scanned: bool = False  # Whether those run under a `scan`.
    shared_bias: bool = False  # Of [1,N,T,S], with its gradient.
    document: int | None = None  # The length of packed documents, unless it is a part of the whole.

    def words(self) -> list[str]:
        """A description, in parts that tables can leave out where all their cases agree."""
        dims = dict.fromkeys((self.head_dim, self.value_head_dim))
        words = {
            self.task: True,
            self.dtype: True,
            f"B={self.batch}": True,
            f"T={self.queries}": True,
            f"S={self.keys}": self.keys != self.queries,
            f"N={self.heads}": True,
            f"K={self.key_heads}": self.key_heads != self.heads,
            f"D={'/'.join(map(str, dims))}": True,
            "causal": self.causal,
            str(self.mask): self.mask is not None,
            "soft-cap": self.soft_cap is not None,
            "as-function": self.as_function,
            "relative-bias": self.relative_bias,
            "shared-bias": self.shared_bias,
            f"document={self.document}": self.document is not None,
            f"pages={self.page_size}": self.page_size is not None,
            f"{self.cache_dtype}-cache": self.cache_dtype is not None,
            "latent": self.latent,
            f"layers={self.layers}": self.layers is not None,
            "scanned": self.scanned,
            "time-major": self.time_major,
            f"mesh={self.data_shards}x{self.model_shards}": self.task == "training step",
        }
        return [word for word, applies in words.items() if applies]

    @property
    def span(self) -> int:
        """The keys in a window or a document."""
        return self.document or self.keys // PARTS

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's queries and keys. Padded examples have from all their length down to a quarter."""
        shares = np.linspace(1, 0.25, self.batch) if self.mask == "padding" else np.ones(self.batch)
        if self.mask == "uneven":  # One long cache among short ones.
            return np.full(self.batch, self.queries, np.int32), np.where(
                np.arange(self.batch), self.keys // 32, self.keys
            ).astype(np.int32)
        keys = self.keys // 8 if self.mask == "part-filled" else self.keys
        return (shares * self.queries).astype(np.int32), (shares * keys).astype(np.int32)

    def key_range(self, example: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first key that each of these queries sees, and the one after its last."""
        end = rows + 1 if self.causal else np.full_like(rows, self.lengths()[1][example])
        if self.mask == "window":
            return np.maximum(end - self.span, 0), end
        if self.mask in ("packed", "packed-dense"):
            return rows - rows % self.span, end
        if self.mask == "prefix":
            return np.zeros_like(rows), np.maximum(rows + 1, self.keys // 4)
        return np.zeros_like(rows), end

    def visible(self, example: int = 0, rows: np.ndarray | None = None) -> np.ndarray:
        """Boolean [rows, S]; by default for all queries."""
        rows, keys = np.arange(self.queries) if rows is None else rows, np.arange(self.keys)
        if self.mask == "neighbourhood":
            return self.mask_mod(None, example, 0, rows[:, None], keys)
        first, end = self.key_range(example, rows)
        return (first[:, None] <= keys) & (keys < end[:, None])

    def documents(self) -> np.ndarray:
        """[B,T]."""
        return np.tile(np.arange(self.queries, dtype=np.int32) // self.span, (self.batch, 1))

    def mask_mod(self, documents: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        """In what JAX, PyTorch and NumPy have in common."""
        match self.mask:
            case "window":
                return (key <= query) & (query - key < self.span)
            case "packed":
                return (key <= query) & (documents[batch, query] == documents[batch, key])
            case "prefix":
                return (key <= query) | (key < self.keys // 4)
            case "neighbourhood":
                side = math.isqrt(self.keys)
                down, across = (part.clip(RADIUS, side - 1 - RADIUS) for part in (query // side, query % side))
                return (abs(down - key // side) <= RADIUS) & (abs(across - key % side) <= RADIUS)
        return key <= query

    def buckets(self) -> np.ndarray:
        """T5's, for each key - query from 1 - T on."""
        distances = np.arange(1 - self.queries, self.keys)
        far = np.minimum(8 + 2 * np.log2(np.maximum(abs(distances), 8) / 8), 15)
        return (np.minimum(abs(distances), far) + 16 * (distances > 0)).astype(np.int32)

    def relative_biases(self, table: Any, buckets: Any, head: Any, query: Any, key: Any) -> Any:
        """From a table of [heads, buckets]."""
        return table[head, buckets[key - query + (self.queries - 1)]]

    def flop(self) -> int:
        """Of the matrix products, for visible pairs alone: two products forward and five backward."""
        ranges = (self.key_range(example, np.arange(length)) for example, length in enumerate(self.lengths()[0]))
        pairs = self.heads * sum(int((end - first).sum()) for first, end in ranges)
        if self.mask == "neighbourhood":
            pairs = self.batch * self.heads * self.queries * (2 * RADIUS + 1) ** 2
        forward = 2 * pairs * (self.head_dim + self.value_head_dim)
        if self.task == "forward":
            return forward * (self.layers or 1)
        if self.task in DERIVATIVES:
            return forward * DERIVATIVES[self.task].products // 2
        both = forward + 2 * pairs * (3 * self.head_dim + 2 * self.value_head_dim)
        if self.task == "forward+backward":
            return both
        width = self.heads * self.head_dim
        weights = LAYERS * (4 + 2 * EXPANSION) * width**2 + VOCABULARY * width
        return LAYERS * both + 6 * weights * self.batch * self.queries

    def forward_bytes(self) -> int:
        """The least that a forward pass moves: each input within its length once, and the output."""
        queries, keys = (int(lengths.sum()) for lengths in self.lengths())
        per_query = (self.head_dim + self.value_head_dim) * jnp.dtype(self.dtype).itemsize
        stored = (self.head_dim, self.value_head_dim)[: 2 - self.latent]
        per_key = sum(
            dim * jnp.dtype(self.cache_dtype or self.dtype).itemsize + 4 * bool(self.cache_dtype) for dim in stored
        )
        return (queries * self.heads * per_query + keys * self.key_heads * per_key) * (self.layers or 1)

    def query_bytes(self) -> int:
        return self.batch * self.queries * self.heads * self.head_dim * jnp.dtype(self.dtype).itemsize
