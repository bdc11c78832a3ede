"""One benchmark case: its sizes, which keys each query sees, and how much work that is."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem import Layout
from jax_attn._tools.bench.derivatives import DERIVATIVES, DerivativeTask

DTYPES = ("bfloat16", "float16", "float32")
SPANS_PER_SEQUENCE = 16  # A window, and by default a packed document, is the key length divided by this.
LAYERS, VOCABULARY, EXPANSION = 2, 256, 4  # The model of the "training step" task.
RADIUS = 3  # In pixels, for neighbourhood attention over a square image.
BUCKETS = 32  # The number of distance buckets in T5's relative bias.

Tensor = TypeVar("Tensor", np.ndarray, Array)  # PyTorch's tensors work too.
Task = Literal["forward", "forward+backward", "training step", "top keys", DerivativeTask]
Mask = Literal["padding", "window", "packed", "packed-dense", "part-filled", "prefix", "neighbourhood", "uneven"]


@dataclass(frozen=True)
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
    _: KW_ONLY
    causal: bool = False
    mask: Mask | None = None  # The first four kinds are used together with `causal`.
    layout: Layout = Layout.BATCH_MAJOR
    data_shards: int = 1
    model_shards: int = 1
    soft_cap: int | None = None
    as_function: bool = False  # Whether the mask is given as a `mask_mod`, or densely to peers without one.
    relative_bias: bool = False  # T5's learned relative bias, with the gradient of its table.
    page_size: int | None = None
    cache_dtype: str | None = None  # The dtype of quantised pages, which have a scale for each token and head.
    latent: bool = False  # Whether the values are part of the keys, as in MLA.
    layers: int | None = None  # Times a decoding step of this many modules, each with its own KV cache.
    scanned: bool = False  # Whether those layers run under a `scan`.
    shared_bias: bool = False  # A [1,N,T,S] bias, with its gradient.
    document: int | None = None  # The length of packed documents, if not the default.
    chosen: int | None = None  # How many keys each query's list has room for, in sparse attention and "top keys".
    block_size: int = 1  # How many keys an entry of that list names.

    def words(self) -> list[str]:
        """Describes the case as a list of words, so that a table can leave out those that all its cases share."""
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
            f"chosen={self.chosen}": self.chosen is not None,
            f"blocks={self.block_size}": self.block_size > 1,
            f"pages={self.page_size}": self.page_size is not None,
            f"{self.cache_dtype}-cache": self.cache_dtype is not None,
            "latent": self.latent,
            f"layers={self.layers}": self.layers is not None,
            "scanned": self.scanned,
            self.layout.name.lower().replace("_", "-"): self.layout is not Layout.BATCH_MAJOR,
            f"mesh={self.data_shards}x{self.model_shards}": self.task == "training step",
        }
        return [word for word, applies in words.items() if applies]

    @property
    def span(self) -> int:
        """The number of keys in a window or a document."""
        return self.document or self.keys // SPANS_PER_SEQUENCE

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's query and key length. Padded examples range from the full length down to a quarter."""
        shares = np.linspace(1, 0.25, self.batch) if self.mask == "padding" else np.ones(self.batch)
        keys = np.full(self.batch, self.keys // 8 if self.mask == "part-filled" else self.keys)
        if self.mask == "uneven":  # One long KV cache among short ones.
            keys[1:] //= 32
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
        """Returns the boolean [rows, S] mask, by default for all queries."""
        rows, keys = np.arange(self.queries) if rows is None else rows, np.arange(self.keys)
        if self.mask == "neighbourhood":
            return self._is_neighbour(rows[:, None], keys)
        first, end = self.key_range(example, rows)
        return (first[:, None] <= keys) & (keys < end[:, None])

    def keys_seen(self, example: int) -> np.ndarray:
        """How many keys each query attends to. A list always has its query's last block, which may be partial."""
        first, end = self.key_range(example, np.arange(self.lengths()[0][example]))
        if self.chosen is None or self.task == "top keys":
            return end - first
        return np.minimum(end, self.chosen - (-end) % self.block_size)

    def documents(self) -> np.ndarray:
        """Returns the [B,T] segment ids of packed documents."""
        return np.tile(np.arange(self.queries, dtype=np.int32) // self.span, (self.batch, 1))

    def mask_mod(self, documents: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The mask as a `mask_mod`, in operations that JAX, PyTorch and NumPy all have."""
        match self.mask:
            case "window":
                return (key <= query) & (query - key < self.span)
            case "packed":
                return (key <= query) & (documents[batch, query] == documents[batch, key])
            case "prefix":
                return (key <= query) | (key < self.keys // 4)
            case "neighbourhood":
                return self._is_neighbour(query, key)
        return key <= query

    def _is_neighbour(self, query: Tensor, key: Tensor) -> Tensor:
        side = math.isqrt(self.keys)
        down, across = (part.clip(RADIUS, side - 1 - RADIUS) for part in (query // side, query % side))
        return (abs(down - key // side) <= RADIUS) & (abs(across - key % side) <= RADIUS)

    def buckets(self) -> np.ndarray:
        """Returns T5's bucket for each value of key - query, from 1 - T up."""
        distances = np.arange(1 - self.queries, self.keys)
        far = np.minimum(8 + 2 * np.log2(np.maximum(abs(distances), 8) / 8), 15)
        return (np.minimum(abs(distances), far) + 16 * (distances > 0)).astype(np.int32)

    def relative_biases(self, table: Tensor, buckets: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Looks the biases up in a [heads, BUCKETS] table."""
        return table[head, buckets[key - query + (self.queries - 1)]]

    def flop(self) -> int:
        """Counts the matrix products over visible scores only: two forward, five backward, and one to rank keys."""
        pairs = self.heads * sum(int(self.keys_seen(example).sum()) for example in range(self.batch))
        if self.task == "top keys":
            return 2 * pairs * self.head_dim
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
        """The least memory traffic of a forward pass: each input once, within its length, and the output."""
        queries, keys = (int(lengths.sum()) for lengths in self.lengths())
        per_query = (self.head_dim + self.value_head_dim) * jnp.dtype(self.dtype).itemsize
        dims = [self.head_dim] if self.latent else [self.head_dim, self.value_head_dim]
        scale_bytes = 4 * len(dims) if self.cache_dtype else 0
        per_key = sum(dims) * jnp.dtype(self.cache_dtype or self.dtype).itemsize + scale_bytes
        return (queries * self.heads * per_query + keys * self.key_heads * per_key) * (self.layers or 1)

    def query_bytes(self) -> int:
        return self.batch * self.queries * self.heads * self.head_dim * jnp.dtype(self.dtype).itemsize
