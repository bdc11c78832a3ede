"""Which arrays a pass takes and returns, and what each of their axes means."""

from dataclasses import dataclass

from jax_attn._problem.problem import Config, Forward, axes_of


@dataclass(frozen=True)
class Signature:
    """The one parameter of the attention primitives. Names are those of `AXES`, with `d_` before a gradient's."""

    config: Config
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def is_forward(self) -> bool:
        return self.outputs == Forward._fields


def labels_of(name: str, config: Config, ndim: int) -> tuple[str, ...]:
    """One label an axis: the letters of `axes_of`, with the batch axes spelled out as "b0", "b1" and so on."""
    before, after = axes_of(name, config).split("b")
    return (*before, *(f"b{axis}" for axis in range(ndim - len(before) - len(after))), *after)
