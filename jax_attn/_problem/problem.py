"""What an implementation is asked to serve."""

import functools
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.config import Config
from jax_attn._problem.kernel_use import Gate
from jax_attn._problem.operands import Types
from jax_attn._problem.storage import Pages
from jax_attn._problem.tuning import Settings


@dataclass(frozen=True)
class Target:
    """What a call is compiled for."""

    platform: str  # "cpu", "cuda", "tpu", ...
    capability: int | None = None  # On CUDA: 90 for sm_90.
    multiprocessors: int | None = None  # Of a GPU that is present. A MIG slice has only its own.
    kind: str = ""  # The model of the processor or the GPU; or the architecture, where only that was named.

    def __str__(self) -> str:
        return self.platform if self.capability is None else f"{self.platform} (sm_{self.capability})"


@dataclass(frozen=True)
class Problem:
    """One device's shard of a call, without its data: all that choosing and planning may depend on."""

    config: Config
    target: Target
    shapes: dict[str, jax.ShapeDtypeStruct]  # Of the operands, with the caller's batch axes.
    has_row_gradient: bool = False  # Whether it is a backward pass that is given the log-sum-exp's gradient.
    settings: Settings = field(default_factory=Settings)  # For the pass at hand. With none, the backend decides.
    gate: Gate | None = None  # With none, kernels run unchecked.

    @classmethod
    def of(cls, config: Config, target: Target, types: Types) -> "Problem":
        operands = {operand.name: types[operand.name] for operand in config.operands}
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
        return cls(config, target, shapes, "d_log_sum_exp" in types)

    @property
    def label(self) -> str:
        """All that a kernel's speed depends on, but for the data. Tuning files hold it, so it must never change."""
        config = self.config
        large = (operand.name for operand in config.operands if operand.is_large)
        words = [
            f"{name} {self.shapes[name].dtype}{list(self.shapes[name].shape)}".replace(", ", ",") for name in large
        ]
        labels = [option.label for option in config.options] + ["precise-gradients"] * config.precise_gradients
        words += sorted(filter(None, labels))
        words += ["time-major"] * config.time_major + ["reproducible"] * config.reproducible
        return ", ".join(words + [f"on {config.implementation}"] * bool(config.implementation))

    @staticmethod
    def may_have(label: str, query: Array) -> bool:
        """Whether a shard of a call with this query could have that label."""
        first = label.partition(", ")[0]
        return first.startswith(f"query {query.dtype}[") and first.endswith(f",{query.shape[-1]}]")

    @property
    def dtype(self) -> np.dtype:
        return self.shapes["query"].dtype

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape())

    @property
    def query_length(self) -> int:
        return self._sizes["t"]

    @property
    def key_length(self) -> int:
        return self._sizes["s"]

    @property
    def heads(self) -> int:
        return self._sizes["n"]

    @property
    def key_heads(self) -> int:
        return self._sizes["k"]

    @property
    def head_dim(self) -> int:
        return self._sizes["d"]

    @property
    def value_dim(self) -> int:
        return self._sizes["v"]

    def batch_shape(self, name: str | None = None) -> tuple[int, ...]:
        """An operand's, or the call's."""
        sizes = self.config.sizes_in(name, self.shapes[name].shape) if name else self._sizes
        return tuple(size for label, size in sizes.items() if label.startswith("b"))

    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of the forward pass, with one batch axis."""
        config, examples = self.config, math.prod(self.batch_shape("query"))

        def one(name: str) -> jax.ShapeDtypeStruct:
            shape = tuple(examples if axis == "b" else self._sizes[axis] for axis in config.axes_of(name))
            return jax.ShapeDtypeStruct(shape, config.result_dtype(name, self.dtype))

        return {name: one(name) for name, *_ in config.results}

    def is_shared(self, name: str) -> bool:
        """Whether an operand has fewer examples than the call."""
        return self.batch_shape(name) != self.batch_shape()

    def examples_of(self, name: str) -> Array:
        """int32 [B]: for each example, which of a large operand's flattened examples it reads.

        Some batch axes may be shared and others not, which no single stride could express.
        """
        shape = self.batch_shape(name)
        own = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return jnp.broadcast_to(own, self.batch_shape()).reshape(-1)

    def as_pages(self, name: str, x: Array) -> Array:
        """A flattened pool of keys or values, in the shape that the caller has; unless `vmap` has made several.

        The two reshapes then cancel. Otherwise XLA may give the batch axis another layout, and copy the pool for that.
        """
        pages = self.config.find(Pages)
        if pages is None or math.prod(self.batch_shape(name)) != 1:
            return x
        return x.reshape(*x.shape[:-4], -1, pages.size, *x.shape[-2:])

    def for_each_example(self, name: str, x: Array) -> Array:
        """A flattened operand with one example or all: flattening loses how a partly shared one lines up with them."""
        axis = self.config.axis_of(name, "b")
        return x if x.shape[axis] in (1, self.batch) else x.take(self.examples_of(name), axis, mode="clip")

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return self.config.sizes(self.shapes)
