"""The vocabulary that every layer shares: a call's static options, its arrays, and what their axes mean.

Letters: B batch, T query length, S key length, N query heads, K key/value heads, D head dim, Dv value head dim.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class Config:
    """Everything about a call that is known while tracing, apart from shapes."""

    scale: float | None = None  # Positive. None when the scale is an operand.
    left: int | None = None  # Query i sees key j when i + offset - left <= j <= i + offset + right.
    right: int | None = None  # A causal mask is right = 0. None is unlimited; a side is below 2**33.
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    time_major: bool = False
    reproducible: bool = False
    precision: str | None = None  # `jax.default_matmul_precision` where the call was traced.
    implementation: str | None = None
    arch: str | None = None  # The GPU to compile for, when it is not the one present.


class Operands(NamedTuple):
    """A call's arrays, in canonical form. `AXES` gives their shapes; an unused option's are None."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None  # float32, bfloat16 or float16 (or float64, with a float64 query)
    mask: Array | None = None  # bool
    query_lengths: Array | None = None  # int32, from 0 to T
    key_lengths: Array | None = None  # int32, from 0 to S
    offsets: Array | None = None  # int32, any value: the position of query 0 among the keys
    query_segments: Array | None = None  # int32; both or neither
    key_segments: Array | None = None
    slopes: Array | None = None  # These three have the accumulation dtype.
    sinks: Array | None = None
    scale: Array | None = None  # Any sign.
    query_noise: Array | None = None  # uint32 words from which `_dropout.keep` derives the pattern; both or neither
    key_noise: Array | None = None


class Forward(NamedTuple):
    """What a forward pass returns, and its backward pass is given.

    A weight is `exp(score - row_max - log_sum)`. The two statistics stay apart because their sum, the log-sum-exp,
    rounds `log_sum` away when a row's bias is huge. Both count the sink. A row with no visible key and no sink has
    `row_max` 0 and `log_sum` -inf.
    """

    output: Array
    row_max: Array
    log_sum: Array


class RowSources(NamedTuple):
    """What the per-row arrays of `Upstream` are made from. An absent array counts as zeros."""

    output: Array | None
    row_max: Array
    log_sum: Array
    d_log_sum_exp: Array | None


class Upstream(NamedTuple):
    """What an implementation's backward pass needs beside the operands.

    A score's gradient is `weight * (d_output . value - delta)`, with dropout applied to the product. Rows with
    nothing to attend to, those beyond a length among them, have `row_max` 0, `log_sum` +inf and `delta` 0, so that
    their weights and gradients vanish by themselves. `d_output` may hold anything beyond a length.

    An implementation may work from `sources` instead, and XLA then drops the operations that made those three.
    """

    d_output: Array
    row_max: Array
    log_sum: Array
    delta: Array
    sources: RowSources


class Gradients(NamedTuple):
    """What an implementation's backward pass returns. The caller casts each to its operand's dtype."""

    query: Array  # When the scale is an operand: in the accumulation dtype, and not yet multiplied by the scale.
    key: Array
    value: Array
    bias: Array | None = None  # Only when asked for, and never for a bias that is constant along the keys.


# One letter an axis: "b" stands for all the batch axes, of which there is at least one, and "v" for Dv. Only the bias
# and the mask may have size 1 in place of an axis. A gradient has the axes of the array that it belongs to.
AXES = {
    "query": "btnd",
    "key": "bskd",
    "value": "bskv",
    "output": "btnv",
    "bias": "bnts",
    "mask": "bnts",
    "query_lengths": "b",
    "key_lengths": "b",
    "offsets": "b",
    "query_segments": "bt",
    "key_segments": "bs",
    "slopes": "bn",
    "sinks": "bn",
    "scale": "bn",
    "query_noise": "bnt",
    "key_noise": "bns",
    "row_max": "bnt",
    "log_sum": "bnt",
    "log_sum_exp": "bnt",
}
DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale")


def axes_of(name: str, config: Config) -> str:
    """The axes of the array `name`, or of the gradient `d_name`. Only the four large arrays are ever time-major."""
    axes = AXES[name.removeprefix("d_")]
    return axes[1] + "b" + axes[2:] if config.time_major and axes[-1] in "dv" else axes


def accumulation_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@dataclass(frozen=True)
class Target:
    """What a call is compiled for."""

    platform: str  # "cpu", "cuda", "tpu", ...
    capability: int | None = None  # On CUDA: 90 for sm_90.
    multiprocessors: int | None = None  # Of a GPU that is present. A MIG slice has only its own.

    def __str__(self) -> str:
        return self.platform if self.capability is None else f"{self.platform} (sm_{self.capability})"


@dataclass(frozen=True)
class Problem:
    """One device's share of a call, without its data: all that choosing and planning may depend on."""

    config: Config
    target: Target
    shapes: Operands  # Of `jax.ShapeDtypeStruct`s, with the caller's batch axes.

    @classmethod
    def of(cls, config: Config, target: Target, operands: Operands) -> "Problem":
        return cls(config, target, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands))

    @property
    def dtype(self) -> np.dtype:
        return self.shapes.query.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shape = self.shapes.query.shape
        return shape[1:-2] if self.config.time_major else shape[:-3]

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def query_length(self) -> int:
        return self.shapes.query.shape[0 if self.config.time_major else -3]

    @property
    def key_length(self) -> int:
        return self.shapes.key.shape[0 if self.config.time_major else -3]

    @property
    def heads(self) -> int:
        return self.shapes.query.shape[-2]

    @property
    def key_heads(self) -> int:
        return self.shapes.key.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.shapes.query.shape[-1]

    @property
    def value_dim(self) -> int:
        return self.shapes.value.shape[-1]

    def examples_of(self, name: str) -> Array:
        """int32 [B]: for each example, which of the flattened bias's or mask's examples it reads.

        Some batch axes may be broadcast and others not, which no single stride could express.
        """
        shape = getattr(self.shapes, name).shape[:-3]
        own = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return jnp.broadcast_to(own, self.batch_shape).reshape(-1)

    def sum_to_bias(self, x: Array) -> Array:
        """Sums `x`, which has the axes "bnts", over those along which the bias is broadcast."""
        assert self.shapes.bias is not None
        x = x.reshape(*self.batch_shape, *x.shape[1:])
        return x.sum([axis for axis, size in enumerate(self.shapes.bias.shape) if size == 1], keepdims=True)
