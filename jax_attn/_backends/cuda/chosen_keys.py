"""The constants and parameters by which kernels read the lists of sparse attention: see attention/chosen_keys.cuh."""

import numpy as np

from jax_attn._backends.cuda.parameters import Arguments, NullPointer, SmallArray, Strided, null_tensor
from jax_attn._backends.cuda.plan import Plan
from jax_attn._problem import Arrays, Problem
from jax_attn._problem.sparse import INDICES, ChosenKeys, ValuesInKeys


def places(problem: Problem) -> int:
    """How many keys a query's list has room for. Without lists, the number of keys."""
    chosen = problem.config.find(ChosenKeys)
    return chosen.keys_per_query(problem.shapes) if chosen else problem.key_length


def flags(problem: Problem) -> dict[str, object]:
    """Members of the kernel's `Options`."""
    return {kind.__name__: problem.config.find(kind) is not None for kind in (ChosenKeys, ValuesInKeys)}


def parameters(problem: Problem, arrays: Arrays, plan: Plan) -> Arguments:
    chosen = problem.config.find(ChosenKeys)
    found: Arguments = {**(chosen or ChosenKeys()).constants(), "places": np.int32(places(problem))}
    if chosen is None:
        return found | {"indices": null_tensor(np.int32), "indices_examples": NullPointer(np.int32)}
    layout, shape = problem.config.layout, arrays[INDICES].shape
    batch, row, head = layout.strides(shape)
    indices = Strided(plan.input(arrays[INDICES]), batch=batch, row=row, head=head * (shape[layout.head_axis] > 1))
    return found | {"indices": indices, "indices_examples": SmallArray(problem.examples_of(INDICES))}
