"""The wiring of a transformer encoder layer, for linen and NNX."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax import Array

Sublayer = Callable[[Array], Array]


class EncoderSublayers(NamedTuple):
    attention_norm: Sublayer
    attention: Sublayer
    mlp_norm: Sublayer
    mlp_in: Sublayer
    activation: Sublayer
    mlp_out: Sublayer
    dropout: Sublayer


def run_encoder_layer(x: Array, sublayers: EncoderSublayers, norm_first: bool) -> Array:
    """Computes what `torch.nn.TransformerEncoderLayer` does, with dropout in the same places."""

    def mlp(x: Array) -> Array:
        return sublayers.mlp_out(sublayers.dropout(sublayers.activation(sublayers.mlp_in(x))))

    for norm, branch in ((sublayers.attention_norm, sublayers.attention), (sublayers.mlp_norm, mlp)):
        x = x + sublayers.dropout(branch(norm(x))) if norm_first else norm(x + sublayers.dropout(branch(x)))
    return x


def check_options(options: Mapping[str, object]) -> None:
    """Refuses the attention layer's arguments that make no sense for an encoder."""
    if options.get("return_residual"):
        raise TypeError("An encoder has no log-sum-exp for `return_residual`. Call `MultiHeadAttention` for one.")
    if options.get("return_max_logit"):
        raise TypeError("An encoder returns no scores for `return_max_logit`. Call `MultiHeadAttention` for them.")
    if options.get("dropout_rng") is not None:
        raise TypeError("One `dropout_rng` would give every layer the same pattern. Supply the 'dropout' stream.")
