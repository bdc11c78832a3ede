"""The options that this library's own kernels apply. A new option is refused by them until it is listed here."""

from jax_attn._mods.options import MaskMod, ScoreMod
from jax_attn._problem import Option, dropout, masks, packed, positions, scores, softmax, storage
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
