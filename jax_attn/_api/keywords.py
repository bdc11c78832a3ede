"""The types of the keyword arguments, for the functions and modules that pass them on."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from jax import Array
from jax.typing import ArrayLike

from jax_attn._api.defaults import Name

Integers = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
Window = int | Array | tuple[int | Array | None, int | Array | None]
Alignment = Literal["top_left", "bottom_right"]
ScoreFunction = Callable[[Array, Array, Array, Array, Array], ArrayLike]
MaskFunction = Callable[[Array, Array, Array, Array], ArrayLike]

# The keywords, beside `is_causal`, that make the results depend on where the queries are in the sequence.
POSITIONAL_OPTIONS = frozenset({"local_window_size", "alibi_slopes", "score_mod", "mask_mod"})


class CommonOptions(TypedDict, total=False):
    """The keywords of `dot_product_attention` that `ring_attention` and each call of a module pass on unchanged."""

    scale: ArrayLike | None
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    local_window_size: Window | None
    implementation: Name | None
    query_offset: Integers | None
    query_positions: Integers | None
    key_value_positions: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    reproducible: bool
    batch_invariant: bool
    precise_gradients: bool
    score_mod: ScoreFunction | None
    mask_mod: MaskFunction | None


class AttentionOptions(CommonOptions, total=False):
    """Every keyword of `dot_product_attention` that does not change its return type."""

    is_causal: bool
    time_major: bool
    heads_first: bool
    causal_alignment: Alignment
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool


class Arguments(AttentionOptions, total=False):
    """Every argument of `dot_product_attention`, as the checks read them."""

    query: ArrayLike
    key: ArrayLike
    value: ArrayLike
    bias: ArrayLike | None
    mask: ArrayLike | None
    return_residual: bool
    return_max_logit: bool
