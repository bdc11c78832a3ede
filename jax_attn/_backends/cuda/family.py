"""The backend of a family of CUDA kernels. Each kernel is a `KernelSpec`: its candidate tiles and its launch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from jax_attn._backends import packed_sequences
from jax_attn._backends.backend import Backend
from jax_attn._backends.cuda import binding, gpus, kv_cache, mods, schedule
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._backends.cuda.sm80_tiles import ScoreGradientTiles
from jax_attn._backends.cuda.tiles import Tiles, dq_block_rows
from jax_attn._backends.kernel_options import KERNEL_OPTIONS
from jax_attn._mods.options import ScoreMod
from jax_attn._problem import Arrays, Operand, Pass, Problem, Settings
from jax_attn._problem.kernel_use import KernelUse, TileShape
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.passes import BACKWARD, FORWARD, TANGENT, BackwardPass, ForwardPass, TangentPass
from jax_attn._problem.scores import BIAS, SCALES, SLOPES
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.sparse import ChosenKeys

T = TypeVar("T", bound=Tiles)


@dataclass(frozen=True)
class KernelSpec(Generic[T]):
    instruction: str  # The tensor-core instruction, as `explain` prints it.
    launch: Callable[..., Arrays]  # Takes the problem, the arrays, the tiles, and any further arguments of `run`.
    candidates: Callable[[Problem], Iterable[T]]  # In order of preference.
    fits_registers: Callable[[Problem, T], bool] = lambda problem, tiles: True
    divides_groups: bool = False  # Whether several blocks can divide a GQA group, by `Tiles.heads_per_block`.

    def is_valid(self, problem: Problem, tiles: T) -> bool:
        return tiles.shared_bytes <= gpus.gpu_of(problem).shared_bytes and self.fits_registers(problem, tiles)

    def valid_tiles(self, problem: Problem) -> Iterator[T]:
        """The tiles that fit the GPU, in order of preference."""
        valid = (tiles for tiles in self.candidates(problem) if self.is_valid(problem, tiles))
        yield (preferred := next(valid))
        yield from valid
        if self.divides_groups and problem.heads > problem.key_heads:
            for heads in schedule.group_divisors(problem, preferred):
                yield replace(preferred, heads_per_block=heads)

    def tiles_for(self, problem: Problem) -> T:
        return next(tiles for tiles in self.valid_tiles(problem) if problem.settings in ((), tiles.settings()))

    def describe(self, problem: Problem) -> str:
        return f"{self.instruction}, {self.tiles_for(problem)}"

    def run(self, problem: Problem, pass_: Pass, arrays: Arrays, *more: object) -> Arrays:
        tiles = self.tiles_for(problem)
        if problem.gate is None:
            return self.launch(problem, arrays, tiles, *more)

        # The launch is traced separately, so that its kernel can be verified before it enters the program.
        launch = jax.jit(lambda arrays: self.launch(problem, arrays, tiles, *more), inline=True)
        traced = launch.trace(arrays)
        if isinstance(pass_, BackwardPass):  # The scale's gradient is left out: XLA computes it, and it may cancel.
            pass_ = BackwardPass(tuple(gradient.wrt for gradient in traced.out_info if gradient.wrt != SCALES))
        group_size = problem.heads // problem.key_heads
        divides_group = self.divides_groups and schedule.heads_per_block(problem, tiles) < group_size

        def launch_on_sample(sample: Problem, arrays: Arrays) -> Arrays:
            return self.launch(sample, arrays, _tiles_for_sample(sample, tiles, divides_group), *more)

        block_rows = dq_block_rows(problem) if self.divides_groups else 16
        tile = TileShape(
            tiles.positions,
            tiles.keys,
            least_group=2 if divides_group else tiles.packed_heads,
            splits_keys=tiles.splits > 1,
            most_queries=block_rows if block_rows < 16 else None,
        )
        for kernel in (each.kernel for each in find_launches(traced.jaxpr)):
            problem.gate(KernelUse(kernel.name, kernel.digest, problem, arrays, pass_, tile, launch_on_sample))
        return launch(arrays)


def _tiles_for_sample(sample: Problem, tiles: T, divides_group: bool) -> T:
    """Tiles that run the same cubin on a small verification sample, but divide its work as for a large call."""
    # Ten splits exercise the merge across several lanes. Long rows get two, so that each split still has many tiles.
    splits = 10 if 2 < tiles.key_tiles(sample) <= 64 else 2
    return replace(
        tiles,
        splits=splits if tiles.splits > 1 else 1,
        heads_per_block=sample.heads // sample.key_heads // (1 + divides_group),
        section_heads=4,  # With the samples' numbers of heads, the last section is then incomplete.
    )


class Family(Backend):
    platform = group = "cuda"
    options = KERNEL_OPTIONS
    highest_order = 1
    widest: tuple[int, int]  # The largest D and Dv. In the dense backward pass, that Dv limits D too.
    forward_kernel: KernelSpec[Any]
    backward_kernel: KernelSpec[Any]
    tangent_kernel: KernelSpec[Tiles]
    bias_gradient_kernel: KernelSpec[ScoreGradientTiles]
    function_gradient_kernel: KernelSpec[ScoreGradientTiles]

    def kernel_for(self, problem: Problem, pass_: Pass) -> KernelSpec[Tiles]:
        """The main kernel of a forward or a backward pass."""
        return self.forward_kernel if isinstance(pass_, ForwardPass) else self.backward_kernel

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        forward_kernel = self.kernel_for(problem, FORWARD)
        reasons = (
            gpus.refusals(problem)
            or mods.refusals(problem)
            or kv_cache.refusals(problem) + self._head_dim_refusals(problem, self.widest, forward_kernel)
        )
        if reasons or isinstance(pass_, ForwardPass):
            return reasons
        if reasons := mods.refusals(problem, is_derivative=True):
            return reasons
        if problem.config.find(ChosenKeys):  # It has no tangent kernel to refuse anything: see `has_kernel_for`.
            kernels = [self.kernel_for(problem, pass_)] * isinstance(pass_, BackwardPass)
            return self._head_dim_refusals(problem, self.widest, *kernels)
        if isinstance(pass_, TangentPass):
            return self._head_dim_refusals(_with_tangents(problem), self.widest, self.tangent_kernel)
        kernels = [self.backward_kernel, *[self.function_gradient_kernel] * binding.is_additive(problem)]
        return self._head_dim_refusals(problem, (self.widest[1],) * 2, *kernels)

    def _head_dim_refusals(self, problem: Problem, widest: tuple[int, int], *kernels: KernelSpec[Any]) -> list[str]:
        dims = f"{problem.head_dim} and {problem.value_dim}"
        if problem.head_dim > widest[0] or problem.value_dim > widest[1]:
            return [f"for this pass, head dims go up to {widest[0]} and {widest[1]}, and these are {dims}"]
        if all(any(each.is_valid(problem, tiles) for tiles in each.candidates(problem)) for each in kernels):
            return []
        return [f"for this pass, no tile of head dims {dims} in {problem.dtype} fits this GPU's shared memory"]

    def candidates(self, problem: Problem, pass_: Pass) -> list[Settings]:
        kernel = self.kernel_for(problem, pass_)
        return list(dict.fromkeys(tiles.settings() for tiles in kernel.valid_tiles(problem)))

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        if isinstance(pass_, ForwardPass):
            return [f"forward: {self.kernel_for(problem, pass_).describe(problem)}"]
        if isinstance(pass_, TangentPass):
            return [self.tangent_kernel.describe(_with_tangents(problem))]
        lines = [f"backward: {self.kernel_for(problem, pass_).describe(problem)}"]
        untuned = _untuned(problem)
        if BIAS in problem.shapes and BIAS not in problem.config.gradients_from_rows(problem.shapes):
            lines.append(f"bias gradient, if wanted: {self.bias_gradient_kernel.describe(untuned)}")
        if SLOPES in problem.shapes:
            lines.append(f"gradient of ALiBi's slopes, if wanted: {self.bias_gradient_kernel.describe(untuned)}")
        if any(operand.has_gradient for each in problem.config.find_all(ScoreMod) for operand in each.operands):
            lines.append(f"gradients within score_mod, if wanted: {self.function_gradient_kernel.describe(untuned)}")
        if problem.head_dim % 8 or problem.value_dim % 8:
            lines.append("inputs are first copied, to pad their head dims to multiples of 8")
        if problem.needs_split_tf32:
            lines.append("float32 products run in split TF32: three products each, for float32's accuracy")
        elif problem.dtype == jnp.float32:
            lines.append("float32 products run in TF32")
        return lines

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        kernel = self.kernel_for(problem, FORWARD)
        problem, arrays = packed_sequences.by_aligned_segments(problem, arrays, kernel.tiles_for(problem).keys)
        return kernel.run(_without_reproducible(problem), FORWARD, arrays)

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        problem, arrays = _for_derivatives(problem, arrays)
        return self.tangent_kernel.run(_without_reproducible(problem), TANGENT, arrays)

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        problem, arrays = _for_derivatives(problem, arrays)
        gradients = self.kernel_for(problem, BACKWARD).run(problem, BACKWARD, arrays)
        for operand in (each for each in wrt if each in (BIAS, SLOPES)):
            gradients |= self.bias_gradient_kernel.run(_untuned(problem), BACKWARD, arrays, operand)
        # This launches nothing unless a `score_mod` reads an array that is in `wrt`.
        return gradients | self.function_gradient_kernel.run(_untuned(problem), BACKWARD, arrays, wrt)


def _with_tangents(problem: Problem) -> Problem:
    return replace(problem, shapes=problem.shapes | {each.tangent(): problem.shapes[each] for each in INPUTS})


def _for_derivatives(problem: Problem, arrays: Arrays) -> tuple[Problem, Arrays]:
    """Batch invariance changes only the forward kernel."""
    return packed_sequences.by_segments(replace(problem, config=problem.config.without(BatchInvariant)), arrays)


def _without_reproducible(problem: Problem) -> Problem:
    """Forward and tangent kernels are always reproducible, so both values of the option share one cubin."""
    return replace(problem, config=replace(problem.config, reproducible=False))


def _untuned(problem: Problem) -> Problem:
    return replace(problem, settings=Settings())
