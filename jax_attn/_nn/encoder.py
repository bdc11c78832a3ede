"""What linen's and NNX's transformer encoder layers share."""

from collections.abc import Callable, Mapping, Sequence

from jax import Array

Sublayer = Callable[[Array], Array]


def add_branch(x: Array, norm: Sublayer, branch: Sequence[Sublayer], norm_first: bool) -> Array:
    """A residual connection around the sublayers of `branch`, with a layer norm before them or after the sum."""
    y = norm(x) if norm_first else x
    for sublayer in branch:
        y = sublayer(y)
    return x + y if norm_first else norm(x + y)


def check_encoder_options(options: Mapping[str, object]) -> None:
    """Refuses the attention layer's arguments that make no sense for an encoder."""
    if options.get("return_residual"):
        raise TypeError("An encoder has no log-sum-exp for `return_residual`. Call `MultiHeadAttention` for one.")
    if options.get("return_max_logit"):
        raise TypeError("An encoder returns no scores for `return_max_logit`. Call `MultiHeadAttention` for them.")
    if options.get("return_kv"):
        raise TypeError("An encoder returns no keys for `return_kv`. Call `MultiHeadAttention` for them.")
    if options.get("dropout_rng") is not None:
        raise TypeError("One `dropout_rng` would give every layer the same pattern. Supply the 'dropout' stream.")
