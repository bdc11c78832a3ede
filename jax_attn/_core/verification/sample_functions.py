"""Made-up operands for a user's function. The real ones are traced, and so unknown while the kernel is compiled.

No one way suits every function: one takes logarithms, another powers, a third compares positions. So each attempt
draws in another style, and the caller keeps the first for which the reference is sound.
"""

import math

import numpy as np

from jax_attn._backends import ragged_functions
from jax_attn._core.verification.sample_calls import SampleSizes
from jax_attn._core.verification.sample_masks import HostArrays
from jax_attn._mods.options import Function
from jax_attn._mods.program.steps import READS, Step, dtype_of
from jax_attn._problem.operands import Operand

_MOST_ENTRIES = 37  # Of a table. Kernels clamp an index to its end.


def function_operands(sizes: SampleSizes, rng: np.random.Generator, attempt: int) -> HostArrays:
    found = {}
    for function in sizes.use.problem.config.find_all(Function):
        found[function.origin] = np.full(sizes.batch, sizes.queries - 1)
        for step in (step for step in function.program.steps if step.operation in READS):
            operand = function.operand_named(step.detail)
            shape = _shape_of(sizes, operand, step)
            draw = {"float": _floats, "bool": _booleans}.get(step.kind, _integers)
            found[operand] = draw(sizes, rng, step, shape, attempt).astype(dtype_of(step.kind))
    return found


def _shape_of(sizes: SampleSizes, operand: Operand, step: Step) -> tuple[int, ...]:
    """Whether it has a value for each head is part of the cubin."""
    problem = sizes.use.problem
    given = problem.config.sizes_of(operand, problem.shapes[operand].shape)
    own = [size for label, size in given.items() if label.isdigit()]
    along = {
        "per_head": (),
        "per_query": (sizes.queries,),
        "per_key": (sizes.keys,),
        "per_diagonal": (sizes.queries + sizes.keys,),
        "entry": (*[1] * (len(own) - 1), min(math.prod(own), _MOST_ENTRIES)),
    }
    examples = 1 if ragged_functions.is_shared(problem, step.operation) else sizes.batch
    return (examples, sizes.heads if given["n"] > 1 else 1, *along[step.operation])


def _floats(
    sizes: SampleSizes, rng: np.random.Generator, step: Step, shape: tuple[int, ...], attempt: int
) -> np.ndarray:
    style = attempt if attempt < 4 else rng.integers(4)
    if style == 3 and step.operation in ("per_query", "per_key"):  # Like times, with every query after every key.
        return rng.uniform(0, 1 / shape[-1], shape).cumsum(-1) + (2 if step.operation == "per_query" else 0.5)
    if style == 0 and step.operation != "per_head":
        return rng.standard_normal(shape)
    return rng.integers(1, 3, shape) if style == 2 else rng.uniform(0.5, 1, shape)


def _booleans(
    sizes: SampleSizes, rng: np.random.Generator, step: Step, shape: tuple[int, ...], attempt: int
) -> np.ndarray:
    """In the first example they come in long runs, which make whole tiles full and empty."""
    found = rng.random(shape) < rng.choice([0.3, 0.5, 0.8])
    if step.operation in ("per_query", "per_key", "per_diagonal"):
        run = max(2, min(shape[-1] // 2, sizes.use.tile.queries + sizes.use.tile.keys))
        found[0] = (np.arange(shape[-1]) // run + rng.integers(2)) % 2
    return found


def _integers(
    sizes: SampleSizes, rng: np.random.Generator, step: Step, shape: tuple[int, ...], attempt: int
) -> np.ndarray:
    """In the first example they are like positions, documents and lengths. In the others they are small."""
    found = rng.integers(1, 6, shape)
    if step.operation == "per_head":
        found[0] = rng.integers(1, rng.choice([6, max(sizes.queries, sizes.keys)]), shape[1:])
    elif step.operation != "entry":
        found[0] = 1 + np.arange(shape[-1]) // (50 if attempt % 2 else 1)
    return found
