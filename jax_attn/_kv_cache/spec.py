"""The public description of a KV cache."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._problem.storage import STORED_DTYPES

CacheKind = Literal["dense", "rolling", "paged", "cross"]


@dataclass(frozen=True)
class CacheSpec:
    """Which kind of KV cache to keep. Pass it as the `spec` of `KVCache.create`, or as a module's `cache_spec`.

    Attributes:
        kind: "dense" has a slot for each token. "rolling" keeps only the latest, for a layer with a window. "paged" has
            a pool of pages, and each call brings a `page_table`. "cross" keeps the last keys that each example got.
        dtype: of the stored keys and values; in a module by default its own. int8 and float8_e4m3fn get a scale for
            each token and head.
        slots: how many tokens it holds for each example, or if paged for all together. By default the length that it is
            initialised for. A rolling cache needs it: the window's left side, plus the most tokens in one call.
        page_size: of a paged cache, by default 16.
    """

    kind: CacheKind = "dense"
    dtype: DTypeLike | None = None
    slots: int | None = None
    page_size: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("kind", self.kind, get_args(CacheKind))
        for name in ("slots", "page_size"):
            if (size := getattr(self, name)) is not None and checks.integer(name, size) < 1:
                raise ValueError(f"`{name}` must be at least 1, got {size}.")
        if self.kind == "rolling" and self.slots is None:
            raise ValueError("A rolling cache needs `slots`: the window's left side, plus the most tokens in one call.")
        if self.kind != "paged" and self.page_size is not None:
            raise ValueError(f"`page_size` is for `kind='paged'`, and this is {self.kind!r}. Leave it out.")
        if self.dtype is not None:
            checked_dtype(self.dtype)


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    if (dtype := jnp.dtype(dtype)) not in (*STORED_DTYPES, np.float64):
        raise TypeError(f"A cache's `dtype` cannot be {dtype}. Use one of {', '.join(map(str, STORED_DTYPES))}.")
    return dtype


def checked_spec(name: str, spec: object) -> CacheSpec:
    """None stands for a dense cache."""
    if not isinstance(spec, CacheSpec | None):
        raise TypeError(f"`{name}` must be a `jax_attn.CacheSpec`, got {spec!r}.")
    return spec or CacheSpec()
