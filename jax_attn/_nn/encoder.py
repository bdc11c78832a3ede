"""The wiring of a transformer encoder layer, for both flavours."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

Step = Callable[[Array], Array]


class Parts(NamedTuple):
    attention_norm: Step
    attention: Step
    mlp_norm: Step
    mlp_in: Step
    activation: Step
    mlp_out: Step
    dropout: Step


def encode(x: Array, parts: Parts, norm_first: bool) -> Array:
    """As `torch.nn.TransformerEncoderLayer` does, with dropout in the same places."""

    def mlp(x: Array) -> Array:
        return parts.mlp_out(parts.dropout(parts.activation(parts.mlp_in(x))))

    for norm, branch in ((parts.attention_norm, parts.attention), (parts.mlp_norm, mlp)):
        x = x + parts.dropout(branch(norm(x))) if norm_first else norm(x + parts.dropout(branch(x)))
    return x


def check_options(options: dict[str, Any]) -> None:
    """Refuses the attention layer's arguments that make no sense for an encoder."""
    if options.get("return_residual"):
        raise TypeError("An encoder has no log-sum-exp for `return_residual`. Call `MultiHeadAttention` for one.")
    if options.get("return_max_logit"):
        raise TypeError("An encoder returns no scores for `return_max_logit`. Call `MultiHeadAttention` for them.")
    if options.get("dropout_rng") is not None:
        raise TypeError("One `dropout_rng` would give every layer the same pattern. Supply the 'dropout' stream.")
