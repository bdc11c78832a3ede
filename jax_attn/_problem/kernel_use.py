"""What a backend says of each GPU kernel before it launches it, so that the kernel can be verified first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jax_attn._problem.operands import Arrays, Shapes
from jax_attn._problem.passes import Pass

if TYPE_CHECKING:
    from jax_attn._problem.problem import Problem


class TileShape(NamedTuple):
    """What a sample must know of a kernel's tiles: where their corners are, and which sizes the cubin can take."""

    queries: int  # For each head in the tile.
    keys: int
    least_group: int = 1  # The query heads of a key head must be a multiple of this.
    splits_keys: bool = False
    most_queries: int | None = None


@dataclass(frozen=True)
class KernelUse:
    """One launch of a GPU kernel, as verification needs to know it."""

    name: str
    digest: str  # The hash of the cubin; or for cuDNN, of all that selects its kernel.
    problem: "Problem"
    inputs: Shapes
    pass_: Pass  # A backward pass names the gradients that this kernel writes.
    tile: TileShape
    run: Callable[["Problem", Arrays], Arrays]  # Runs the same cubin on a problem of other sizes.
    is_cudnn: bool = False  # XLA builds cuDNN's kernels for the call's shapes, while it compiles.


# A backend calls this before each launch. It raises if the kernel must not run.
Gate = Callable[[KernelUse], None]
