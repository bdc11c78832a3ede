"""The definition of the `Storage` options in plain JAX: one example at a time becomes a call that has none."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._problem.operands import Arrays, accumulation_dtype
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Layers, Pages, Ragged, Storage


def forward(inner: Callable[[Problem, Arrays], Arrays], problem: Problem, arrays: Arrays) -> Arrays:
    """The results of `inner`, a backend's forward pass."""
    config = problem.config
    plain = config.keeping(lambda option: not isinstance(option, Storage))

    def one_example(example: Array, totals: Arrays) -> Arrays:
        def own(name: str) -> Array:
            axis = config.axis_of(name, "b")
            number = example if arrays[name].shape[axis] == problem.batch else problem.examples_of(name)[example]
            return lax.dynamic_slice_in_dim(arrays[name], number, 1, axis)

        call = {name: own(name) for name, *_ in plain.operands[3:]}
        call |= {name: _read(problem, arrays, name, example) for name in ("key", "value")}
        start = own("query_starts")[0] if config.find(Ragged) else 0
        call["query"] = jnp.roll(own("query"), -start, config.axis_of("query", "t"))
        results = inner(Problem.of(plain, problem.target, call), call)

        def pasted(name: str, total: Array) -> Array:
            number, batch, rows = problem.examples_of("query")[example], *(config.axis_of(name, x) for x in "bt")
            found = jnp.roll(results[name], start, rows)
            if config.find(Ragged):
                row = lax.broadcasted_iota(np.int32, found.shape, rows % found.ndim) - start
                is_own = (row >= 0) & (row < call["query_lengths"][0])
                found = jnp.where(is_own, found, lax.dynamic_slice_in_dim(total, number, 1, batch))
            return lax.dynamic_update_slice_in_dim(total, found, number, batch)

        return {name: pasted(name, total) for name, total in totals.items()}

    return lax.fori_loop(
        0, problem.batch, one_example, {name: jnp.zeros_like(x) for name, x in problem.results().items()}
    )


def _read(problem: Problem, arrays: Arrays, name: str, example: Array) -> Array:
    """An example's keys or values, in order and in the query's dtype."""
    config, slots = problem.config, jnp.arange(problem.key_length, dtype=np.int32)
    if pages := config.find(Pages):
        slots = arrays["page_table"][example, slots // pages.size] * pages.size + slots % pages.size
    places = {"l": arrays["layers"][example] if config.find(Layers) else 0, "s": slots, "p": slots}

    def rows(name: str) -> Array:
        indices = places | {"b": problem.examples_of(name)[example]}
        index = tuple(indices[axis] for axis in config.axes_of(name)[:-2])
        return arrays[name].at[index].get(mode="clip").astype(accumulation_dtype(problem.dtype))

    found = rows(name)[..., : problem.head_dim if name == "key" else problem.value_dim]
    if f"{name}_scales" in arrays:
        found *= rows(f"{name}_scales")
    return jnp.expand_dims(found.astype(problem.dtype), int(config.time_major))
