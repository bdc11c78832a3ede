"""Which arrays a pass takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays

# From a call's arrays to the results that are named. A forward pass takes the operands and gives `Config.results`. A
# backward pass takes the operands, `output`, `row_max`, `row_sum`, `d_output` and perhaps `d_log_sum_exp`, and gives
# gradients. A caller that makes many passes for the same rows leaves `output` out, and puts its part in the last.
Pass = Callable[[Config, Arrays, tuple[str, ...]], Arrays]


def is_forward(outputs: tuple[str, ...]) -> bool:
    return "output" in outputs


def forward(run: Pass, config: Config, arrays: Arrays) -> Arrays:
    return run(config, arrays, tuple(result.name for result in config.results))


@dataclass(frozen=True)
class Signature:
    """The one parameter of the attention primitives. `config` knows each name's axes, and whether it has a gradient."""

    config: Config
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    composite: Pass | None = None  # What runs in place of one implementation: a ring.

    def positional(self, run: Pass) -> Callable[..., list[Array]]:
        """`run` as a function of the inputs in order, which gives the outputs in order."""

        def in_order(*arrays: Array) -> list[Array]:
            results = run(self.config, dict(zip(self.inputs, arrays, strict=True)), self.outputs)
            return [results[name] for name in self.outputs]

        return in_order
