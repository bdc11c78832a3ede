"""Calls of attention, described by sizes and option names, for commands that have no arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import attention, sparse
from jax_attn._api.alibi import alibi_slopes
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.keywords import MaskFunction, ScoreFunction
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.paged import append_to_pages, paged_attention
from jax_attn._problem import Layout

KeywordArguments = dict[str, Any]

_PAGE_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class SampleCall:
    """The default sizes are typical of training, so they select the kernels that training uses."""

    batch: int = 4
    query_length: int = 4096
    key_length: int | None = None  # Each size that is None defaults to the query's.
    heads: int = 16
    key_heads: int | None = None
    head_dim: int = 128
    value_head_dim: int | None = None
    dtype: str = "bfloat16"
    precision: str | None = None  # A value of `jax.default_matmul_precision`. None leaves the ambient one.
    options: tuple[str, ...] = ()  # Keys of `OPTIONS`.
    layout: Layout = Layout.BATCH_MAJOR
    score_mod: ScoreFunction | None = None
    mask_mod: MaskFunction | None = None

    def __str__(self) -> str:
        sizes = (
            f"B={self.batch} T={self.query_length} S={self.keys} N={self.heads} K={self.key_heads or self.heads} "
            f"D={self.head_dim} Dv={self.value_head_dim or self.head_dim}"
        )
        layout = [] if self.layout is Layout.BATCH_MAJOR else [self.layout.name.lower().replace("_", "-")]
        precision = [f"{self.precision} precision"] if self.precision else []
        return ", ".join([sizes, self.dtype, *precision, *self.options, *layout])

    @property
    def keys(self) -> int:
        return self.key_length or self.query_length

    def arguments(self) -> KeywordArguments:
        """Keyword arguments, with fixed random data. While JAX is tracing, they take no memory."""
        key_heads = self.key_heads or self.heads
        arguments: dict[str, object] = {
            **self.layout.keywords,
            "query": self.random_tensor(0, self.query_length, self.heads, self.head_dim),
            "key": self.random_tensor(1, self.keys, key_heads, self.head_dim),
            "value": self.random_tensor(2, self.keys, key_heads, self.value_head_dim or self.head_dim),
        }
        for name in self.options:
            arguments |= OPTIONS[name].arguments(self)
        return arguments | {name: own for name in ("score_mod", "mask_mod") if (own := getattr(self, name))}

    @property
    def function(self) -> Callable[..., AttentionResult]:
        """The public function that takes `arguments`."""
        return attention.dot_product_attention

    def prepare(self, **more: object) -> PreparedCall:
        return attention.prepare_call(**self.arguments(), **more)

    def random_tensor(self, seed: int, length: int, heads: int, dim: int) -> Array:
        return self.layout.from_batch_major(_noise(seed, self.batch, length, heads, dim).astype(self.dtype))


@dataclass(frozen=True, kw_only=True)
class PagedCall(SampleCall):
    """A ragged `paged_attention` call on int8 pages. The first sequence is prefilled, and the others decode."""

    def __str__(self) -> str:
        return f"{super().__str__()}, ragged, int8 pages of {_PAGE_SIZE}"

    @property
    def function(self) -> Callable[..., AttentionResult]:
        return paged_attention

    def arguments(self) -> KeywordArguments:
        dense, pages = super().arguments(), -(-self.keys // _PAGE_SIZE)
        table = jnp.arange(self.batch * pages)[::-1].reshape(self.batch, pages)
        paging = {"page_table": table, "key_value_seq_lengths": jnp.full(self.batch, self.keys)}
        starts = jnp.array([0, *range(self.query_length - self.batch + 1, self.query_length + 1)])
        arguments = paging | {"query": dense["query"][0], "query_starts": starts}
        for name in ("key", "value"):
            empty = jnp.zeros((table.size, _PAGE_SIZE, *dense[name].shape[2:]), jnp.int8)
            stored = append_to_pages(empty, dense[name], scales=jnp.zeros(empty.shape[:-1], jnp.float32), **paging)
            arguments |= dict(zip((f"{name}_pages", f"{name}_scales"), stored, strict=True))
        return arguments | {"key_value_seq_lengths": self.keys - 7 * jnp.arange(self.batch)}


@dataclass(frozen=True, kw_only=True)
class SparseCall(SampleCall):
    """A `sparse_attention` call with a random list for each query and key head. Some entries are empty."""

    indices: int = 1024  # The entries in a list.
    block_size: int = 1
    latent: bool = False
    return_weights: bool = False

    def __str__(self) -> str:
        flags = ["latent"] * self.latent + ["weights"] * self.return_weights
        return ", ".join([super().__str__(), f"{self.indices} chosen blocks of {self.block_size}", *flags])

    def arguments(self) -> KeywordArguments:
        shape = (self.batch, self.query_length, self.key_heads or self.heads, self.indices)
        entries = jax.random.randint(
            jax.random.key(8, impl="rbg"), shape, -1, -(-self.keys // self.block_size), jnp.int32
        )
        arguments = super().arguments() | {"indices": self.layout.from_batch_major(entries)}
        if self.latent:
            arguments |= {"value": None, "value_head_dim": self.value_head_dim or self.head_dim}
        return arguments | {"block_size": self.block_size, "return_weights": self.return_weights}

    @property
    def function(self) -> Callable[..., AttentionResult]:
        return sparse.sparse_attention

    def prepare(self, **more: object) -> PreparedCall:
        return sparse.prepare_call(**self.arguments(), **more)


def reasons_in(refusal: Exception) -> str:
    """Returns a refusal's reasons on one line, without its advice about Python arguments."""
    lines = str(refusal).splitlines()
    return " ".join(line.strip() for line in lines if line.startswith(" ")) or " ".join(lines)


class OptionFlag(NamedTuple):
    help: str
    arguments: Callable[[SampleCall], Mapping[str, object]]


def _noise(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.float32)


def _lengths(call: SampleCall) -> dict[str, object]:
    shares = 1 - jnp.arange(call.batch) / (call.batch + 1)
    return {
        "query_seq_lengths": jnp.ceil(shares * call.query_length).astype(jnp.int32),
        "key_value_seq_lengths": jnp.ceil(shares * call.keys).astype(jnp.int32),
    }


def _segments(call: SampleCall) -> dict[str, object]:
    def thirds(length: int) -> Array:
        ids = jnp.broadcast_to(jnp.arange(length) // -(-length // 3), (call.batch, length))
        return jnp.moveaxis(ids, -1, call.layout.token_axis)

    return {"query_segment_ids": thirds(call.query_length), "key_value_segment_ids": thirds(call.keys)}


def _positions(call: SampleCall) -> dict[str, object]:
    """The keys are rotated, as in a rolling KV cache."""
    keys = jnp.roll(jnp.arange(call.keys), call.keys // 3)
    return {"query_positions": jnp.arange(call.keys - call.query_length, call.keys), "key_value_positions": keys}


def _shared_keys(call: SampleCall) -> dict[str, object]:
    one = dataclasses.replace(call, batch=1, options=()).arguments()
    return {"key": one["key"], "value": one["value"]}


def _relative_bias(call: SampleCall) -> dict[str, object]:
    table = _noise(7, call.heads, 33)
    return {"score_mod": lambda score, _, h, q, k: score + table[h, (k - q).clip(-16, 16) + 16].astype(score.dtype)}


def _prefix_mask(call: SampleCall) -> dict[str, object]:
    return {"mask_mod": lambda batch, _, query, key: (key <= query) | (key < call.keys // (batch + 2))}


OPTIONS = {
    "causal": OptionFlag("is_causal", lambda call: {"is_causal": True}),
    "window": OptionFlag("local_window_size", lambda call: {"local_window_size": call.keys // 3}),
    "traced-window": OptionFlag("a traced window", lambda call: {"local_window_size": jnp.full((), call.keys // 3)}),
    "positions": OptionFlag("query_positions and key_value_positions", _positions),
    "shared-keys": OptionFlag("keys and values of batch size 1", _shared_keys),
    "lengths": OptionFlag("query and key lengths", _lengths),
    "offset": OptionFlag(
        "query_offset, which bottom-right alignment also uses", lambda call: {"query_offset": call.keys // 2}
    ),
    "segments": OptionFlag("segment ids", _segments),
    "mask": OptionFlag("a dense [T,S] mask", lambda call: {"mask": _noise(3, call.query_length, call.keys) < 1}),
    "bias": OptionFlag(
        "an [N,T,S] bias, and its gradient",
        lambda call: {"bias": _noise(4, call.heads, call.query_length, call.keys).astype(call.dtype)},
    ),
    "alibi": OptionFlag("alibi_slopes", lambda call: {"alibi_slopes": alibi_slopes(call.heads)}),
    "soft-cap": OptionFlag("logits_soft_cap", lambda call: {"logits_soft_cap": 5.0}),
    "sinks": OptionFlag("sinks", lambda call: {"sinks": _noise(5, call.heads)}),
    "traced-scale": OptionFlag("a scale that is an array", lambda call: {"scale": jnp.float32(0.1)}),
    "dropout": OptionFlag("dropout", lambda call: {"dropout_rate": 0.1, "dropout_rng": jax.random.PRNGKey(6)}),
    "relative-bias": OptionFlag("a score_mod that adds a learned bias for each distance", _relative_bias),
    "prefix-mask": OptionFlag("the mask_mod of a prefix language model", _prefix_mask),
    "max-logit": OptionFlag("return_max_logit", lambda call: {"return_max_logit": True}),
    "no-precise-gradients": OptionFlag("precise_gradients=False", lambda call: {"precise_gradients": False}),
    "reproducible": OptionFlag("reproducible", lambda call: {"reproducible": True}),
    "batch-invariant": OptionFlag("batch_invariant", lambda call: {"batch_invariant": True}),
}
