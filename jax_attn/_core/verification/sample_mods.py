"""Made-up operands for a `score_mod` or `mask_mod`. The real ones are traced, and so unknown at compile time.

No one distribution suits every function: one takes logarithms, another powers, a third compares positions. So each
attempt draws in another style, and the caller keeps the first on which the reference is well-conditioned.
"""

import math

import numpy as np

from jax_attn._backends import mod_operands
from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec
from jax_attn._mods.options import Mod
from jax_attn._mods.program.ir import READS, Step, dtype_of
from jax_attn._problem import Operand

_MAX_TABLE_ENTRIES = 37  # Kernels clamp an index to the table's end.


def draw_mod_operands(spec: SampleSpec, rng: np.random.Generator, attempt: int) -> HostArrays:
    arrays = {}
    for mod in spec.kernel.problem.config.find_all(Mod):
        arrays[mod.origin] = np.full(spec.batch, spec.queries - 1)
        for step in (step for step in mod.program.steps if step.operation in READS):
            operand = mod.operands_by_name[step.detail]
            arrays[operand] = _draw(spec, rng, step, _shape(spec, operand, step), attempt).astype(dtype_of(step.type))
    return arrays


def _shape(spec: SampleSpec, operand: Operand, step: Step) -> tuple[int, ...]:
    """It varies across heads only if the real operand does, since that is part of the cubin."""
    problem = spec.kernel.problem
    real = problem.config.sizes_of(operand, problem.shapes[operand].shape)
    table = [size for label, size in real.items() if label.isdigit()]
    trailing = {
        "per_head": (),
        "per_query": (spec.queries,),
        "per_key": (spec.keys,),
        "per_diagonal": (spec.queries + spec.keys,),
        "entry": (*[1] * (len(table) - 1), min(math.prod(table), _MAX_TABLE_ENTRIES)),
    }
    examples = 1 if mod_operands.shares_one_row(problem, step.operation) else spec.batch
    return (examples, spec.heads if real["n"] > 1 else 1, *trailing[step.operation])


def _draw(spec: SampleSpec, rng: np.random.Generator, step: Step, shape: tuple[int, ...], attempt: int) -> np.ndarray:
    read, length = step.operation, shape[-1]
    if step.type == "float":
        style = attempt if attempt < 4 else rng.integers(4)
        if style == 3 and read in ("per_query", "per_key"):  # Like timestamps, with every query after every key.
            return rng.uniform(0, 1 / length, shape).cumsum(-1) + (2 if read == "per_query" else 0.5)
        if style == 0 and read != "per_head":
            return rng.standard_normal(shape)
        return rng.integers(1, 3, shape) if style == 2 else rng.uniform(0.5, 1, shape)

    x = rng.random(shape) < rng.choice([0.3, 0.5, 0.8]) if step.type == "bool" else rng.integers(1, 6, shape)
    # In the first example, booleans come in long runs, which make whole tiles full or empty. Integers there are like
    # lengths, positions or document ids.
    if step.type == "bool" and read not in ("per_head", "entry"):
        run = max(2, min(length // 2, spec.kernel.tile.queries + spec.kernel.tile.keys))
        x[0] = (np.arange(length) // run + rng.integers(2)) % 2
    elif step.type != "bool" and read == "per_head":
        x[0] = rng.integers(1, rng.choice([6, max(spec.queries, spec.keys)]), shape[1:])
    elif step.type != "bool" and read != "entry":
        x[0] = 1 + np.arange(length) // (50 if attempt % 2 else 1)
    return x
