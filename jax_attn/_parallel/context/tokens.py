"""Which of a call's arrays are split with its sequence."""

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Operand

TokenAxes = dict[Operand, int | None]  # For each array, its `token_axis`.


def token_axis(config: Config, name: Operand, shape: tuple[int, ...]) -> int | None:
    """Where an array has one entry for each query, or for each key. A bias and a mask stay whole."""
    letters = set("ts") & set(config.axes_of(name))
    if len(letters) != 1:
        return None
    axis = config.axis_of(name, letters.pop()) % len(shape)
    return axis if shape[axis] > 1 else None
