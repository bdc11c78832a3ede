"""The CPU implementation: each pass is one XLA FFI call into csrc/cpu, which finds every buffer and number by name."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_attn._backends.backend import Backend, through_the_scale
from jax_attn._extension import native
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import TracedScale

FORWARD, BACKWARD = "jax_attn_cpu_forward", "jax_attn_cpu_backward"
jax.ffi.register_ffi_target(FORWARD, native.cpu.forward, platform="cpu")
jax.ffi.register_ffi_target(BACKWARD, native.cpu.backward, platform="cpu")

_LONGEST_AXIS = 2**31 - 1  # Lengths and example numbers are int32.
_WIDEST_HEAD = 2**14  # Each thread keeps a few hundred rows of scratch.
_WORTH_DISPATCHING = 2**24  # Multiply-adds in q.k: about a millisecond in all.


class Cpu(Backend):
    name = platform = "cpu"

    def refusals(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            reasons.append(f"it takes float32, bfloat16 and float16, not {problem.dtype}")
        limits = {
            "batch size": (problem.batch, _LONGEST_AXIS),
            "query length": (problem.query_length, _LONGEST_AXIS),
            "key length": (problem.key_length, _LONGEST_AXIS),
            "head dim": (problem.head_dim, _WIDEST_HEAD),
            "value head dim": (problem.value_dim, _WIDEST_HEAD),
        }
        # The symbolic sizes of `jax.export` need no check: JAX evaluates them in 32 bits.
        known = {name: limit for name, limit in limits.items() if isinstance(limit[0], int)}
        return reasons + [
            f"its largest {name} is {most}, not {size}" for name, (size, most) in known.items() if size > most
        ]

    def describe(self, problem: Problem) -> list[str]:
        is_short = problem.query_length <= native.cpu.SHORT_QUERY
        forward = "the decode kernel, which splits the keys" if is_short else "blocks of queries"
        return [
            f"instruction set: {native.cpu.chosen_variant(problem.dtype == jnp.bfloat16, is_short)}",
            f"forward: {forward} across threads",
            "backward: blocks of keys across threads, summed in a fixed order",
        ]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        config = problem.config
        results = {
            name: ShapeDtypeStruct(config.full_shape(name, arrays), config.result_dtype(name, problem.dtype))
            for name, *_ in config.results
        }
        return _call(FORWARD, problem, arrays, results)

    def sums_shared_keys(self, problem: Problem) -> bool:
        return problem.batch_shape("key") == problem.batch_shape("value")

    def backward(self, problem: Problem, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        config, batch, heads = problem.config, problem.batch, problem.heads
        results = {
            name: ShapeDtypeStruct(config.full_shape(name, arrays), problem.dtype)
            for name in ("d_query", "d_key", "d_value")
        }
        if problem.is_shared("key") and self.sums_shared_keys(problem):
            results |= {f"d_{name}": ShapeDtypeStruct(arrays[name].shape, problem.dtype) for name in ("key", "value")}
            arrays = arrays | {f"d_{name}_examples": problem.examples_of(name) for name in ("key", "value")}
        if config.find(TracedScale):
            results["d_scaled_query"] = results.pop("d_query").update(dtype=np.float32)
        elif problem.dtype != np.float32:
            results["workspace"] = ShapeDtypeStruct((batch, heads, problem.query_length, problem.head_dim), np.float32)
        if "d_bias" in wanted:
            shape = arrays["bias"].shape
            if shape[2] == 1:  # With a row for each example and head, those need not wait for each other.
                shape = (batch, heads, *shape[2:])
            elif problem.is_shared("bias"):
                arrays = arrays | {"d_bias_examples": problem.examples_of("bias")}
            results["d_bias"] = ShapeDtypeStruct(shape, np.float32)

        gradients = _call(BACKWARD, problem, arrays, results)
        if "d_scaled_query" in gradients:
            gradients |= through_the_scale(problem, arrays, gradients["d_scaled_query"])
        return gradients


def _call(target: str, problem: Problem, arrays: Arrays, results: dict[str, ShapeDtypeStruct]) -> Arrays:
    config = problem.config
    shared = (operand.name for operand in config.operands if operand.is_large and problem.is_shared(operand.name))
    inputs = arrays | {f"{name}_examples": problem.examples_of(name) for name in shared}
    work = problem.batch * problem.heads * problem.query_length * problem.key_length * problem.head_dim
    if not isinstance(work, int) or work >= _WORTH_DISPATCHING:
        # XLA runs a program of under 1,000 FLOP on the calling thread, where Ctrl-C must wait for it, and cannot be
        # told what a custom call costs. Making this operand counts as more.
        inputs["ballast"] = jax.lax.iota(np.int32, 2048) + 1
    constants: dict[str, np.generic] = {"time_major": np.bool_(config.time_major)}
    for option in config.options:
        constants |= option.constants()
    found = jax.ffi.ffi_call(target, list(results.values()))(
        *inputs.values(),
        names=" ".join([*inputs, *results, *constants]),
        constants=np.array(list(constants.values()), np.float64),
    )
    return dict(zip(results, found, strict=True))
