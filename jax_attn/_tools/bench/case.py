"""One thing to time: its sizes, which keys each query sees, and how much work that is."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np

DTYPES = ("bfloat16", "float16", "float32")
PARTS = 16  # A window, and a packed document, is this part of the length.
LAYERS, VOCABULARY, EXPANSION = 2, 256, 4  # Of the model that is trained.

Task = Literal["forward", "forward+backward", "training step"]
Mask = Literal["padding", "window", "packed", "packed-dense", "part-filled"]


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
            "time-major": self.time_major,
            f"mesh={self.data_shards}x{self.model_shards}": self.task == "training step",
        }
        return [word for word, applies in words.items() if applies]

    @property
    def span(self) -> int:
        """The keys in a window or a document."""
        return self.keys // PARTS

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's queries and keys. Padded examples have from all their length down to a quarter."""
        shares = np.linspace(1, 0.25, self.batch) if self.mask == "padding" else np.ones(self.batch)
        keys = self.keys // 8 if self.mask == "part-filled" else self.keys
        return (shares * self.queries).astype(np.int32), (shares * keys).astype(np.int32)

    def key_range(self, example: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first key that each of these queries sees, and the one after its last."""
        end = rows + 1 if self.causal else np.full_like(rows, self.lengths()[1][example])
        if self.mask == "window":
            return np.maximum(end - self.span, 0), end
        if self.mask in ("packed", "packed-dense"):
            return rows - rows % self.span, end
        return np.zeros_like(rows), end

    def visible(self, example: int = 0, rows: np.ndarray | None = None) -> np.ndarray:
        """Boolean [rows, S]; by default for all queries."""
        first, end = self.key_range(example, np.arange(self.queries) if rows is None else rows)
        keys = np.arange(self.keys)
        return (first[:, None] <= keys) & (keys < end[:, None])

    def flop(self) -> int:
        """Of the matrix products, for visible pairs alone: two products forward and five backward."""
        ranges = (self.key_range(example, np.arange(length)) for example, length in enumerate(self.lengths()[0]))
        pairs = self.heads * sum(int((end - first).sum()) for first, end in ranges)
        forward = 2 * pairs * (self.head_dim + self.value_head_dim)
        if self.task == "forward":
            return forward
        both = forward + 2 * pairs * (3 * self.head_dim + 2 * self.value_head_dim)
        if self.task == "forward+backward":
            return both
        width = self.heads * self.head_dim
        weights = LAYERS * (4 + 2 * EXPANSION) * width**2 + VOCABULARY * width
        return LAYERS * both + 6 * weights * self.batch * self.queries

    def forward_bytes(self) -> int:
        """The least that a forward pass moves: each input within its length once, and the output."""
        queries, keys = (int(lengths.sum()) for lengths in self.lengths())
        rows = queries * self.heads + keys * self.key_heads
        return rows * (self.head_dim + self.value_head_dim) * jnp.dtype(self.dtype).itemsize

    def query_bytes(self) -> int:
        return self.batch * self.queries * self.heads * self.head_dim * jnp.dtype(self.dtype).itemsize
