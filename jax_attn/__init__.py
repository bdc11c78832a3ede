"""Fused attention for JAX and Flax, on CUDA and CPU."""

import importlib as _importlib
from typing import TYPE_CHECKING

from jax_attn import _extension  # noqa: F401  First: it settles which copy of the package runs.
from jax_attn._api.alibi import alibi_slopes
from jax_attn._api.attention import dot_product_attention
from jax_attn._api.defaults import use_implementation
from jax_attn._api.explanation import Explanation
from jax_attn._api.merge import merge_attention
from jax_attn._api.running import AttentionResult
from jax_attn._api.sparse import sparse_attention
from jax_attn._api.top_keys import top_keys
from jax_attn._api.varlen import varlen_attention
from jax_attn._core.autodiff import remat_policy
from jax_attn._integrations.fuse.fuse import Fused, fuse
from jax_attn._integrations.fuse.report import FusedSite, FuseReport
from jax_attn._integrations.patch.patch import Patch, patch
from jax_attn._integrations.patch.routing import PatchedCall
from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.paged import append_to_pages, paged_attention
from jax_attn._kv_cache.spec import CacheSpec
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.rope import apply_rope
from jax_attn._parallel.ring.attention import ring_attention
from jax_attn._parallel.ring.zigzag import from_zigzag, to_zigzag
from jax_attn._problem.cost import PassCost
from jax_attn._tools.explain import explain
from jax_attn._tools.tuner.tune import tune
from jax_attn._version import __version__ as __version__

__all__ = [
    "AttentionResult",
    "CacheSpec",
    "Explanation",
    "FuseReport",
    "Fused",
    "FusedSite",
    "KVCache",
    "PassCost",
    "Patch",
    "PatchedCall",
    "alibi_slopes",
    "append_to_pages",
    "apply_rope",
    "dot_product_attention",
    "explain",
    "flax_attention_fn",
    "from_zigzag",
    "fuse",
    "merge_attention",
    "paged_attention",
    "patch",
    "remat_policy",
    "ring_attention",
    "sparse_attention",
    "to_zigzag",
    "top_keys",
    "tune",
    "use_implementation",
    "varlen_attention",
]

if TYPE_CHECKING:
    from jax_attn import linen as linen
    from jax_attn import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        """Imports the Flax modules at first use, so that users of the function do not wait for Flax."""
        if name in ("linen", "nnx"):
            return _importlib.import_module(f"jax_attn.{name}")
        raise AttributeError(f"module 'jax_attn' has no attribute {name!r}")


del TYPE_CHECKING
