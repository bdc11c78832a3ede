"""`top_keys` on the CPU: each pass is one FFI call, into csrc/cpu/kernels/top_keys.h or top_keys_derivative.h."""

import jax
from jax import ShapeDtypeStruct

from jax_attn._backends.cpu import sparse
from jax_attn._backends.cpu.backend import call_kernels
from jax_attn._backends.cpu.programs import PassPrograms
from jax_attn._extension import native
from jax_attn._problem import Arrays, Problem
from jax_attn._problem.passes import FACTOR, RANKING, TopKeysPass
from jax_attn._problem.ranking import KEY_FACTOR

for _pass, _handler in ((RANKING, native.cpu.ranking), (FACTOR, native.cpu.ranking_derivative)):
    jax.ffi.register_ffi_target(f"jax_attn_cpu_{_pass.name}", _handler, platform="cpu")


def run(problem: Problem, pass_: TopKeysPass, arrays: Arrays) -> Arrays:
    config = problem.config
    results = {
        result: ShapeDtypeStruct(config.full_shape(result, arrays), config.result_dtype(result, problem.dtype))
        for result in pass_.results(config)
    }
    if KEY_FACTOR not in results:
        return call_kernels(pass_, problem, PassPrograms(problem), arrays, results)
    results = {KEY_FACTOR: sparse.key_sums(config, KEY_FACTOR, results[KEY_FACTOR].shape)}
    sums = call_kernels(pass_, problem, PassPrograms(problem), arrays, results)[KEY_FACTOR]
    return {KEY_FACTOR: sparse.from_key_sums(config, sums, problem.head_dim)}
