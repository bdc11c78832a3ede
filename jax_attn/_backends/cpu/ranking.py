"""`top_keys` on the CPU: each pass is one FFI call, into csrc/cpu/kernels/top_keys.h or top_keys_derivative.h."""

import jax
from jax import ShapeDtypeStruct

from jax_attn._backends.cpu import sparse
from jax_attn._backends.cpu.backend import call_kernels
from jax_attn._backends.cpu.programs import PassPrograms
from jax_attn._extension import native
from jax_attn._problem import Arrays, Problem
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.passes import FACTOR, RANKING, TopKeysPass

for _pass, _handler in ((RANKING, native.cpu.ranking), (FACTOR, native.cpu.ranking_derivative)):
    jax.ffi.register_ffi_target(f"jax_attn_cpu_{_pass.name}", _handler, platform="cpu")


def run(problem: Problem, pass_: TopKeysPass, arrays: Arrays) -> Arrays:
    config, programs = problem.config, PassPrograms(problem)
    if KEY.gradient in pass_.results(config):
        sums = {KEY.gradient: sparse.key_sums(config, KEY.gradient, arrays[KEY].shape)}
        found = call_kernels(pass_, problem, programs, arrays, sums, [(KEY.gradient, KEY)] * problem.is_shared(KEY))
        return {KEY.gradient: sparse.from_key_sums(config, found[KEY.gradient], problem.head_dim)}
    results = {
        result: ShapeDtypeStruct(config.full_shape(result, arrays), config.result_dtype(result, problem.dtype))
        for result in pass_.results(config)
    }
    arrays = arrays | {each: problem.as_pages(each, arrays[each]) for each in (KEY, VALUE)}
    return call_kernels(pass_, problem, programs, arrays, results)
