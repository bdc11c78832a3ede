"""No order holds the scores."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._tools.bench.derivatives import DERIVATIVES, results_of

X = jax.ShapeDtypeStruct((1, 8192, 4, 64), np.float32)


@pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")
@pytest.mark.parametrize("task", DERIVATIVES)
@pytest.mark.parametrize("implementation", [None, pytest.param("blockwise", marks=pytest.mark.sweep)])
@pytest.mark.slow
def test_temporaries_are_under_32_queries(task, implementation):
    attend = functools.partial(jax_attn.dot_product_attention, implementation=implementation)
    program = jax.jit(functools.partial(results_of, task, attend)).lower((X,) * 3, (X,) * 3, X).compile()
    assert program.memory_analysis().temp_size_in_bytes < 32 * 4 * X.size
