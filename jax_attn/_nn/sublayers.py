"""A module's dense layers and norms, described once. Linen and NNX each make their own layers from the descriptions."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._api import checks
from jax_attn._nn.settings import AttentionModule, ProjectionAttributes, layout_of
from jax_attn._problem import Layout

_DEFAULT_EPSILON = 1e-6


class Dense(NamedTuple):
    """A dense layer, whose kernel has the shape `(*in_features, *features)`."""

    role: Literal["heads", "down", "out"]  # It projects to heads, to a low-rank vector, or from heads to the output.
    in_features: tuple[int, ...]
    features: tuple[int, ...]
    use_bias: bool
    is_bare_kernel: bool = False  # MLA contracts some kernels along either end, so it uses them without their layer.

    def axes(self, layout: Layout) -> tuple[int, ...]:
        """The axes of the input that it contracts."""
        return (layout.head_axis, -1) if self.role == "out" else (-1,)

    def keywords(self, arguments: Mapping[str, object]) -> dict[str, Any]:
        """The keywords for Flax's dense layer that follow from the `arguments` of a module's constructor."""
        own, products = {"heads": ("", "qkv_"), "down": ("down_", "qkv_"), "out": ("out_", "out_")}[self.role]
        # As in Flax, the output's settings default to those of the heads. A down projection's kernel has fewer axes,
        # which their metadata would not fit.
        inherited = ("kernel_init", "bias_init", *("kernel_metadata", "bias_metadata") * (self.role != "down"))
        keywords = {name: x for name in inherited if (x := arguments.get(name))}
        for prefix, names in (
            (own, ("kernel_init", "bias_init", "kernel_metadata", "bias_metadata")),
            (products, ("dot_general", "dot_general_cls", "promote_dtype")),
        ):
            keywords |= {name: x for name in names if (x := arguments.get(prefix + name))}
        return keywords | {"use_bias": self.use_bias}


class Norm(NamedTuple):
    """A norm over the last axis, without a bias."""

    kind: Literal["layer", "rms"]
    features: int
    epsilon: float
    use_scale: bool = True


Sublayers = dict[str, Dense | Norm]  # By their names in the tree of parameters.


class FrameworkLayers(Protocol):
    """Gives one call of a linen or an NNX module access to its sublayers."""

    def dense(self, name: str, description: Dense, x: Array) -> Array: ...
    def kernel(self, name: str, description: Dense) -> Array: ...
    def norm(self, name: str, description: Norm, x: Array) -> Array: ...


class Projector:
    """Applies a module's sublayers during one call. Every product with a kernel goes through `dense`."""

    def __init__(self, module: AttentionModule, sublayers: Sublayers, framework: FrameworkLayers) -> None:
        self.module, self.framework, self.layout = module, framework, layout_of(module)
        self.dense_layers = {name: x for name, x in sublayers.items() if isinstance(x, Dense)}
        self.norms = {name: x for name, x in sublayers.items() if isinstance(x, Norm)}
        # They are fetched now, because linen cannot do that twice, nor inside a loop.
        self.bare_kernels = {
            name: framework.kernel(name, x) for name, x in self.dense_layers.items() if x.is_bare_kernel
        }

    def dense(self, name: str, x: Array, subscripts: str | None = None, sharding: NamedSharding | None = None) -> Array:
        """Applies a dense layer. A bare kernel is applied as `einsum(subscripts, x, kernel, out_sharding=sharding)`."""
        if subscripts is None:
            return self.framework.dense(name, self.dense_layers[name], x)
        kernel = self.bare_kernels[name].astype(x.dtype)
        return jnp.einsum(subscripts, x, kernel, precision=self.module.precision, out_sharding=sharding)

    def norm(self, name: str, x: Array) -> Array:
        """Applies a norm, if the module has it."""
        return self.framework.norm(name, self.norms[name], x) if name in self.norms else x

    def in_layout(self, heads: Array) -> Array:
        """A dense layer can only put the heads after its input's other axes, so `heads_first` moves them."""
        return heads.swapaxes(-3, -2) if self.layout is Layout.HEADS_FIRST else heads

    def output(self, heads: Array, inputs: Array) -> Array:
        """Projects attention's output, after the gate that the `inputs` open, if the module has one."""
        if "gate" in self.dense_layers:
            heads = heads * jax.nn.sigmoid(self.in_layout(self.dense("gate", inputs))).astype(heads.dtype)
        return self.dense("out", heads)


def describe_output(
    module: ProjectionAttributes,
    heads: tuple[int, int],
    features: int,
    out_features: int,
    use_bias: bool,
    gate_bias: bool,
) -> Sublayers:
    """The sublayers after attention, for values of so many `heads` and that head dim, and inputs of `features`."""
    out = Dense("out", heads, (out_features,), use_bias if module.use_out_bias is None else module.use_out_bias)
    return {"out": out, "gate": Dense("heads", (features,), heads, gate_bias)} if module.output_gate else {"out": out}


def checked_epsilon(module: ProjectionAttributes) -> float:
    epsilon = _DEFAULT_EPSILON if module.norm_epsilon is None else checks.number("norm_epsilon", module.norm_epsilon)
    if epsilon < 0:
        raise ValueError(f"`norm_epsilon` cannot be negative, got {epsilon}. The default is {_DEFAULT_EPSILON}.")
    return epsilon


def require_features(name: str, x: Array, features: int) -> None:
    if x.shape[-1] != features:
        raise ValueError(f"`{name}` has shape {x.shape}, but the layer was built for {features} features.")
