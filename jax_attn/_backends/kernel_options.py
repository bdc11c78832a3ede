"""The options that this library's own kernels apply. A new option is refused by them until it is listed here."""

from jax_attn._mods.options import MaskMod, ScoreMod
from jax_attn._problem import Config, Option, dropout, masks, packed, positions, scores, softmax, sparse, storage
from jax_attn._problem.derivatives import Tangents

# Those that change what attention computes. The CUDA backend binds them all in one way.
ATTENTION_OPTIONS: tuple[type[Option], ...] = (
    *(scores.Scale, scores.TracedScale, scores.SoftCap, scores.Bias, scores.Alibi, ScoreMod),
    *(masks.QueryLengths, masks.KeyLengths, masks.Segments, masks.DenseMask, MaskMod),
    *(masks.Left, masks.Right, masks.TracedLeft, masks.TracedRight, positions.Offsets, positions.Positions),
    *(softmax.Sinks, softmax.MaxLogit, softmax.OutputRemainder, softmax.BatchInvariant, dropout.Dropout),
)
KERNEL_OPTIONS: tuple[type[Option], ...] = (
    *ATTENTION_OPTIONS,
    *(storage.Stored, storage.Pages, storage.Layers, storage.KeyScales, storage.ValueScales),
    *(storage.Latent, storage.Ragged, packed.SequenceBounds, Tangents),
)

SPARSE_OPTIONS: tuple[type[Option], ...] = (sparse.ChosenKeys, sparse.EntryWeights, sparse.ValuesInKeys)
# What the sparse kernels apply beside those.
_WITH_CHOSEN_KEYS = (
    *(scores.Scale, scores.TracedScale, scores.SoftCap, softmax.Sinks, softmax.OutputRemainder, positions.Offsets),
    *(masks.QueryLengths, masks.KeyLengths, masks.Segments, masks.Left, masks.Right, Tangents),
    *(storage.Stored, storage.Pages, storage.Layers, storage.KeyScales, storage.ValueScales, storage.Latent),
)


def sparse_refusals(config: Config) -> list[str]:
    """For a backend's `limits`: the options that its dense kernels take, but not its sparse ones."""
    others = (each for each in config.options if not isinstance(each, SPARSE_OPTIONS + _WITH_CHOSEN_KEYS))
    return [f"it does not take {each.argument} with `indices`" for each in others if config.find(sparse.ChosenKeys)]
