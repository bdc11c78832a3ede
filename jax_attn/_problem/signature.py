"""Which arrays a pass takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jax import Array

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays

# From a call's arrays to the results that are named. A forward pass takes the operands and gives `Config.results`.
#
# The others also take `output`, perhaps with its remainder, `row_max` and `row_sum`. A tangent pass has `Tangents`
# among its options, and gives `TANGENT_RESULTS`. A backward pass takes `d_output` and perhaps `d_log_sum_exp`, and
# gives gradients. Where `output` is left out its part is the caller's, and what remains is a plain sum over the keys,
# with any number of `Tangents`.
Pass = Callable[[Config, Arrays, tuple[str, ...]], Arrays]


class Composite(Protocol):
    """A `Pass` over one shard of the sequence, which is built from other passes: a ring."""

    def __call__(self, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays: ...

    def own_lengths(self, query_lengths: Array) -> Array:
        """How many of this shard's queries lie within the whole sequence's lengths. They are its first."""
        ...


def is_forward(outputs: tuple[str, ...]) -> bool:
    return "output" in outputs


def is_tangent(outputs: tuple[str, ...]) -> bool:
    return "t_output" in outputs


def forward(run: Pass, config: Config, arrays: Arrays) -> Arrays:
    return run(config, arrays, tuple(result.name for result in config.results))


@dataclass(frozen=True)
class Signature:
    """The one parameter of the attention primitives. `config` knows each name's axes, and whether it has a gradient."""

    config: Config
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    composite: Composite | None = None  # What runs in place of one implementation.

    def positional(self, run: Pass) -> Callable[..., list[Array]]:
        """`run` as a function of the inputs in order, which gives the outputs in order."""

        def in_order(*arrays: Array) -> list[Array]:
            results = run(self.config, dict(zip(self.inputs, arrays, strict=True)), self.outputs)
            return [results[name] for name in self.outputs]

        return in_order
