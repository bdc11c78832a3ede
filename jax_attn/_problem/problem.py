"""What an implementation is asked to serve."""

import functools
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.config import Config, batch_labels
from jax_attn._problem.derivatives import D_LOG_SUM_EXP
from jax_attn._problem.kernel_use import Gate
from jax_attn._problem.operands import QUERY, Operand, Shaped, Shapes
from jax_attn._problem.storage import Pages
from jax_attn._problem.tuning import Settings

# The values of `jax.default_matmul_precision` that TF32 meets or exceeds.
_MET_BY_TF32 = (
    *(None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"),
    *("BF16_BF16_F32", "BF16_BF16_BF16", "F16_F16_F32", "F16_F16_F16"),
    *("ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM", "ANY_F8_ANY_F8_ANY", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"),
)


@dataclass(frozen=True)
class Target:
    """What a call is compiled for."""

    platform: str  # "cpu", "cuda", "tpu", ...
    capability: int | None = None  # On CUDA: 90 for sm_90.
    multiprocessors: int | None = None  # Known only for a GPU that is present. A MIG slice counts only its own.
    device_kind: str = ""  # The model of the processor or the GPU; or the architecture, where only that was named.

    def __str__(self) -> str:
        return self.platform if self.capability is None else f"{self.platform} (sm_{self.capability})"


@dataclass(frozen=True)
class Problem:
    """One device's shard of a call, without its data. Choosing and planning a kernel may depend on nothing else."""

    config: Config
    target: Target
    shapes: dict[Operand, jax.ShapeDtypeStruct]  # The operands', with all of the caller's batch axes.
    has_lse_cotangent: bool = False  # Whether it is a backward pass that is given the log-sum-exp's gradient.
    settings: Settings = field(default_factory=Settings)  # For the pass at hand. If empty, the backend decides.
    gate: Gate | None = None  # Verifies each GPU kernel before it is launched. If None, kernels run unchecked.

    @classmethod
    def create(cls, config: Config, target: Target, arrays: Shapes) -> "Problem":
        shapes = {each: jax.ShapeDtypeStruct(arrays[each].shape, arrays[each].dtype) for each in config.operands}
        return cls(config, target, shapes, D_LOG_SUM_EXP in arrays)

    @property
    def tuning_key(self) -> str:
        """All that a kernel's speed depends on, but for the data. Tuning files store it, so it must never change."""
        config = self.config
        large = {operand.name: self.shapes[operand] for operand in config.operands if operand.is_large}
        words = [f"{name} {x.dtype}{list(x.shape)}".replace(", ", ",") for name, x in large.items()]
        options = [option.tuning_key for option in config.options] + ["precise-gradients"] * config.precise_gradients
        words += sorted(filter(None, options))
        words += [flag.replace("_", "-") for flag, is_set in config.layout.keywords.items() if is_set]
        words += ["reproducible"] * config.reproducible + ["split-tf32"] * self.needs_split_tf32
        return ", ".join(words + [f"on {config.implementation}"] * bool(config.implementation))

    @staticmethod
    def may_have_tuning_key(tuning_key: str, query: Shaped) -> bool:
        """Whether some shard of a call with this query could have that key. Sharding keeps the dtype and head dim."""
        first = tuning_key.partition(", ")[0]
        return first.startswith(f"query {query.dtype}[") and first.endswith(f",{query.shape[-1]}]")

    @property
    def dtype(self) -> np.dtype:
        return self.shapes[QUERY].dtype

    @property
    def needs_split_tf32(self) -> bool:
        """Whether the matmul precision asks more of a GPU's float32 products than the 11 bits of one in TF32."""
        return self.target.platform == "cuda" and self.dtype == np.float32 and self.config.precision not in _MET_BY_TF32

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

    def batch_shape(self, operand: Operand | None = None) -> tuple[int, ...]:
        """The batch axes of one operand, or by default of the call."""
        sizes = self.config.sizes_of(operand, self.shapes[operand].shape) if operand else self._sizes
        return tuple(sizes[label] for label in batch_labels(self.shapes[QUERY].ndim - 3))

    def results(self) -> dict[Operand, jax.ShapeDtypeStruct]:
        """The shapes of the forward pass's results, with the batch axes flattened into one."""
        config, sizes = self.config, self._sizes | {"b": math.prod(self.batch_shape(QUERY))}
        shapes = {result: tuple(sizes[axis] for axis in config.axes_of(result)) for result in config.results}
        return {each: jax.ShapeDtypeStruct(shapes[each], config.result_dtype(each, self.dtype)) for each in shapes}

    def is_shared(self, operand: Operand) -> bool:
        """Whether an operand has fewer examples than the call."""
        return self.batch_shape(operand) != self.batch_shape()

    def examples_of(self, operand: Operand) -> Array:
        """int32 [B]: for each of the call's examples, the index of the one that it reads in a flattened operand.

        Some batch axes may be shared and others not, which no single stride could express.
        """
        shape = self.batch_shape(operand)
        own = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return jnp.broadcast_to(own, self.batch_shape()).reshape(-1)

    def as_pages(self, operand: Operand, x: Array) -> Array:
        """Reshapes a flattened pool of keys or values back to the caller's shape, unless `vmap` has made several pools.

        The two reshapes then cancel. Otherwise XLA may give the batch axis another layout, and copy the pool for that.
        """
        pages = self.config.find(Pages)
        if pages is None or math.prod(self.batch_shape(operand)) != 1:
            return x
        return x.reshape(*x.shape[:-4], -1, pages.size, *x.shape[-2:])

    def for_each_example(self, operand: Operand, x: Array) -> Array:
        """Gives a flattened operand either one example or all of the call's, by gathering one that is partly shared."""
        axis = self.config.axis_of(operand, "b")
        return x if x.shape[axis] in (1, self.batch) else x.take(self.examples_of(operand), axis, mode="clip")

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return self.config.sizes(self.shapes)
