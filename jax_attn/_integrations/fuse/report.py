"""What `Fused.explain` returns, and the warnings of `fuse`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_attn._integrations.fuse.indices import extent
from jax_attn._integrations.fuse.search import SoftmaxCandidate

_DIFFERENTIATED = (
    "it has already been differentiated. Put `fuse` inside the derivative: `jax.grad(jax_attn.fuse(f))`, not "
    "`jax_attn.fuse(jax.grad(f))`"
)


class FusedSite(NamedTuple):
    """One softmax between two matrix products.

    Attributes:
        source: The file, line and function of the softmax.
        implementation: The implementation that runs the attention, or None if it stays as it was written.
        shape: The dtype and the sizes of a fused call, as text.
        options: The arguments of `dot_product_attention` that its masks, biases and so on have become.
        reason: Why it stays as it was written.
    """

    source: str
    implementation: str | None
    shape: str = ""
    options: tuple[str, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        if not self.implementation:
            return f"{self.source}: not fused, because {self.reason}"
        options = f", with {', '.join(self.options)}" if self.options else ""
        return f"{self.source}: runs on {self.implementation}, as {self.shape}{options}"


@dataclass(frozen=True)
class FuseReport:
    """What `Fused.explain` returns. Printing it gives a line for each site, and counts those that are alike.

    Attributes:
        sites: Each softmax between two matrix products, in the order of the program. A loop's body counts once.
    """

    sites: tuple[FusedSite, ...]

    def __str__(self) -> str:
        fused = sum(site.implementation is not None for site in self.sites)
        counts = Counter(self.sites)
        lines = (f"  {site}" + f" ({count} times)" * (count > 1) for site, count in counts.items())
        return "\n".join(
            [f"{fused} of {len(self.sites)} fused" if self.sites else "No softmax reaches a matrix product.", *lines]
        )

    __repr__ = __str__


def describe(softmax: SoftmaxCandidate) -> FusedSite:
    if (site := softmax.site) is None:
        return FusedSite(
            _source(softmax), None, reason=_DIFFERENTIATED if softmax.is_differentiated else softmax.reason
        )
    axes = site.attention.axes
    sizes = {
        "batch": axes.mapped + axes.batch,
        "heads": axes.heads,
        "kv_heads": axes.kv_heads,
        "q_len": axes.query,
        "kv_len": axes.key,
    }
    shape = f"{site.attention.dtype} [{', '.join(f'{name}={extent(axis)}' for name, axis in sizes.items())}]"
    return FusedSite(_source(softmax), site.summary.implementation, shape, site.summary.options)


def warning(name: str, softmaxes: list[SoftmaxCandidate]) -> str | None:
    missed = [each for each in softmaxes if not each.site]
    if differentiated := [each for each in missed if each.product and each.is_differentiated]:
        return f"jax_attn.fuse leaves attention in `{name}` as it was. At {describe(differentiated[0])}."
    if len(missed) < len(softmaxes):
        return None
    if not missed:
        return f"jax_attn.fuse found no softmax in `{name}`, and changes nothing."
    nearest = next((each for each in missed if each.product), missed[0])
    return f"jax_attn.fuse changes nothing in `{name}`. The nearest miss is at {describe(nearest)}."


def _source(softmax: SoftmaxCandidate) -> str:
    """The softmax's line in the innermost function that also has the product. That skips helpers, such as Keras's."""
    exponential = (softmax.scope, softmax.equation)
    product = softmax.product or exponential
    shared = next(each for each in softmax.scope.lineage() if each in product[0].lineage())
    frames, others = (_frames(shared.equation_leading_to(*each)) for each in (exponential, product))
    if not frames:
        return "an unknown line"
    return next((own for own, other in zip(frames, others, strict=False) if own != other), frames[-1])


def _frames(equation: JaxprEqn) -> list[str]:
    """The calls that made an equation, from the outermost on, without JAX's own."""
    traceback, inside_jax = equation.source_info.traceback, Path(jax.__file__).parent
    frames: list = traceback.frames if traceback else []
    own = (each for each in reversed(frames) if not Path(each.file_name).is_relative_to(inside_jax))
    return [f"{each.file_name}:{each.line_num} ({each.function_name})" for each in own]
