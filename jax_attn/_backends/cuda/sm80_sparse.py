"""The launches of sparse attention, which only the mma.sync family has. A block takes some heads of one query."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.backend import query_and_scale_gradients
from jax_attn._backends.cuda import chosen_keys, fixed_point, kv_cache, schedule, sm80_sparse_tiles
from jax_attn._backends.cuda.launches import DerivativeLaunch, GradientLaunch, LaunchBuilder
from jax_attn._backends.cuda.parameters import null_tensor
from jax_attn._backends.cuda.source import Source, padded_dim
from jax_attn._backends.cuda.tiles import Tiles, has_latent_values
from jax_attn._problem import Arrays, Operand, Pass, Problem
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.passes import BACKWARD, FORWARD
from jax_attn._problem.scores import Scale
from jax_attn._problem.sparse import INDICES


def entry_weights(problem: Problem, arrays: Arrays, forward_tiles: Tiles) -> Array:
    """`arrays` also hold the forward kernel's results."""
    tiles, layout = sm80_sparse_tiles.entry_weights(problem, forward_tiles), problem.config.layout
    launch = DerivativeLaunch(problem, arrays, tiles)
    launch.costs_as = FORWARD
    head_tiles, entries = problem.heads // tiles.packed_heads, arrays[INDICES].shape[-1]
    sums = launch.plan.output(layout.shape([problem.batch], problem.query_length, head_tiles, entries), zeroed=True)
    launch.parameters["entry_weights"] = launch.strided(sums)
    by_tile = launch.run(Source("sm80", "entry_weights"), _add_lists(launch))["entry_weights"]
    return launch.sum_over_group(by_tile)


def backward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    largest_terms = None
    if problem.config.reproducible:
        largest_terms = _BackwardLaunch(problem, arrays, tiles, finds_largest_terms=True).largest_terms()
    return _BackwardLaunch(problem, arrays, tiles, largest_terms=largest_terms).gradients()


def _add_lists(launch: LaunchBuilder) -> int:
    """Adds the parameters for gathering keys, and the schedule. Returns the grid's size."""
    problem, tiles = launch.problem, launch.tiles
    launch.parameters |= kv_cache.parameters(problem, launch.arrays, tiles, launch.plan)
    launch.parameters |= chosen_keys.parameters(problem, launch.arrays, launch.plan)
    section_heads = schedule.forward(problem, tiles).section_heads
    return launch.set_schedule(problem.heads // tiles.packed_heads, problem.query_length, section_heads)


class _BackwardLaunch(GradientLaunch):
    """A launch of sm80/sparse_backward.cu, with the accumulators that attention/key_gradient_sums.cuh describes.

    A reproducible pass takes two launches of one cubin. The first `finds_largest_terms`, and writes nothing else.
    """

    costs_as: Pass = BACKWARD

    def __init__(
        self,
        problem: Problem,
        arrays: Arrays,
        tiles: Tiles,
        *,
        finds_largest_terms: bool = False,
        largest_terms: Arrays | None = None,
    ) -> None:
        super().__init__(problem, arrays, tiles)
        # Every place of every block's list may name the same key. That many terms, each below 2**(bits + 1), must fit.
        most_terms = problem.batch * problem.query_length * chosen_keys.places(problem)
        self.fraction_bits = 61 - (most_terms * (problem.heads // problem.key_heads // tiles.packed_heads)).bit_length()
        self.summed = (KEY,) if has_latent_values(problem) else (KEY, VALUE)
        self.largest = largest_terms

        dtype = problem.dtype if problem.config.find(Scale) else np.float32
        d_query = null_tensor(dtype)
        if not finds_largest_terms:
            d_query = self.output_tensor(problem.batch, problem.query_length, problem.heads, problem.head_dim, dtype)
        self.parameters |= {
            "d_query": d_query,
            "finds_largest_terms": np.bool_(finds_largest_terms),
            "fraction_bits": np.int32(self.fraction_bits),
        }
        for operand in (KEY, VALUE):
            self._add_accumulator(operand, finds_largest_terms)
        self.found = self.run(Source("sm80", "sparse_backward"), _add_lists(self))

    def largest_terms(self) -> Arrays:
        return {operand: self.found[f"largest_d_{operand.name}"] for operand in self.summed}

    def gradients(self) -> Arrays:
        problem, d_query = self.problem, self.found["d_query"][..., : self.problem.head_dim]
        found = {QUERY.gradient: d_query}
        if not problem.config.find(Scale):
            found = query_and_scale_gradients(problem, self.arrays, d_query)
        found[VALUE.gradient] = jnp.zeros(self.arrays[VALUE].shape, problem.dtype)  # If it is part of dK.
        for operand in self.summed:
            sums = self.found[operand.gradient.name]
            if self.largest:
                sums = _from_fixed_point(sums, self.largest[operand], self.fraction_bits)
            found[operand.gradient] = sums[..., : self.arrays[operand].shape[-1]]
        return found

    def _add_accumulator(self, operand: Operand, finds_largest_terms: bool) -> None:
        """Examples that share their keys add to the same rows. In fixed point, an element takes two words."""
        *rows, dim = self.arrays[operand].shape
        is_fixed_point = self.problem.config.reproducible
        dtype = np.uint32 if is_fixed_point else np.float32
        sums, largest = null_tensor(dtype), null_tensor(np.uint32)
        if operand in self.summed and finds_largest_terms:
            largest = self.strided(self.plan.output((*rows, 1), np.uint32, zeroed=True))
        elif operand in self.summed:
            sums = self.strided(self.plan.output((*rows, padded_dim(dim) * (1 + is_fixed_point)), dtype, zeroed=True))
            if self.largest:  # As an output, it has the type that it had in the first launch.
                largest = self.strided(self.plan.output_from(self.largest[operand]))
        self.parameters |= {operand.gradient.name: sums, f"largest_d_{operand.name}": largest}


def _from_fixed_point(words: Array, largest_term: Array, fraction_bits: int) -> Array:
    """A row that has an infinite or NaN term is all NaN."""
    exponent = (largest_term >> 23).astype(np.int32)
    unit = (jnp.maximum(exponent - fraction_bits, 1) << 23).view(np.float32)
    sums = fixed_point.to_float(words.reshape(*words.shape[:-1], -1, 2))
    return sums * jnp.where(exponent == 255, jnp.nan, unit)
