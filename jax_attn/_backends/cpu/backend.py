"""The CPU implementation: each pass is one XLA FFI call into csrc/cpu, which finds every buffer and number by name."""

import ctypes
import functools
import math
import platform
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_attn._backends import functions
from jax_attn._backends.backend import Backend, through_the_scale
from jax_attn._backends.cpu.programs import Programs
from jax_attn._extension import native
from jax_attn._problem.operands import INPUTS, TANGENT_RESULTS, Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import TracedScale
from jax_attn._problem.storage import STORED_DTYPES, KeyScales, Pages, Ragged, Stored, ValueScales
from jax_attn._problem.tangents import primal_of
from jax_attn._problem.tuning import Direction, Settings

FORWARD, TANGENT, BACKWARD = "jax_attn_cpu_forward", "jax_attn_cpu_tangent", "jax_attn_cpu_backward"
jax.ffi.register_ffi_target(FORWARD, native.cpu.forward, platform="cpu")
jax.ffi.register_ffi_target(TANGENT, native.cpu.tangent, platform="cpu")
jax.ffi.register_ffi_target(BACKWARD, native.cpu.backward, platform="cpu")

_LONGEST_AXIS = 2**31 - 1  # Lengths and example numbers are int32.
_WIDEST_HEAD = 2**14  # Each thread keeps a few hundred rows of scratch.
_WORTH_DISPATCHING = 2**24  # Multiply-adds in q.k: about a millisecond in all.

# What a work item may keep while the other side streams past. The first is the kernels' own choice.
_BLOCK_KIB = (native.cpu.RESIDENT_BYTES // 1024, 320, 640, 2560)


@functools.cache
def processor() -> str:
    """Its model."""
    if sys.platform == "darwin":
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
        return name.value.decode() or platform.machine()
    table = Path("/proc/cpuinfo")
    return _model_in(table.read_text() if table.exists() else "") or platform.machine()


def _model_in(cpuinfo: str) -> str:
    """On Arm, Linux gives no name, but numbers for the maker and the part of each core."""
    if model := re.search(r"model name\s*: (.*)", cpuinfo):
        return model[1]
    cores = re.findall(r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", cpuinfo, re.DOTALL)
    return " and ".join(f"Arm {maker}:{part}" for maker, part in sorted(set(cores)))


class Cpu(Backend):
    name = platform = "cpu"
    common_settings = ("instruction_set",)
    highest_order = 2

    def refusals(self, problem: Problem) -> list[str]:
        reasons = []
        if problem.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            reasons.append(f"it takes float32, bfloat16 and float16, not {problem.dtype}")
        elif any(problem.shapes[name].dtype not in STORED_DTYPES for name in ("key", "value")):
            reasons.append("it reads no float64 cache")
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

    def candidates(self, problem: Problem, direction: Direction) -> list[Settings]:
        """The portable build is one only where there is no other."""
        names = [None, *(native.cpu.runnable_variants()[:-1] or ["portable"])]
        instruction_sets = dict.fromkeys(_instruction_set(problem, name) for name in names)
        if _is_tiny(problem) or (direction == "forward" and _is_short(problem)):
            return [Settings.of(instruction_set=name) for name in instruction_sets]
        return [Settings.of(instruction_set=name, block_kib=kib) for name in instruction_sets for kib in _BLOCK_KIB]

    def describe(self, problem: Problem, direction: Direction) -> list[str]:
        settings = dict(problem.settings)
        size = f" of up to {settings['block_kib']} KiB" if "block_kib" in settings else ""
        if _is_tiny(problem) and (direction == "forward" or not self._sums_over_examples(problem)):
            work = "the kernel for tiny sequences, which takes one in each lane of a vector"
        elif direction == "backward":
            work = f"blocks of keys{size} across threads, summed in a fixed order"
        elif _is_short(problem):
            work = "the decode kernel, which splits the keys across threads"
        else:
            work = f"blocks of queries{size} across threads"
            work += f", and the decode kernel for sequences of up to {native.cpu.SHORT_QUERY}" * bool(
                problem.config.find(Ragged)
            )
        return [
            f"instruction set: {_instruction_set(problem, settings.get('instruction_set'))}",
            f"{direction}: {work}",
        ]

    def describe_tangents(self, problem: Problem) -> str:
        return "kernels for the forward pass's, to second order, and for the backward pass's"

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        arrays = arrays | {name: problem.as_pages(name, arrays[name]) for name in ("key", "value")}
        if problem.is_shared("query"):
            arrays = arrays | {"output_examples": problem.examples_of("query")}
        return _call(FORWARD, problem, Programs(problem), arrays, problem.results())

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        shapes = {name: problem.config.full_shape(name, arrays) for name, *_ in TANGENT_RESULTS}
        results = {name: ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        return _call(TANGENT, problem, Programs(problem), arrays, results)

    def sums_shared_keys(self, problem: Problem) -> bool:
        return len({problem.batch_shape(name) for name in problem.shapes if primal_of(name) in ("key", "value")}) == 1

    def _sums_over_examples(self, problem: Problem) -> bool:
        return problem.is_shared("key") and self.sums_shared_keys(problem)

    def backward(self, problem: Problem, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        config, batch, heads = problem.config, problem.batch, problem.heads
        programs, inputs = Programs(problem, wanted), dict(arrays)
        results = {
            name: ShapeDtypeStruct(config.full_shape(name, arrays), problem.dtype)
            for name in ("d_query", "d_key", "d_value")
        }
        if self._sums_over_examples(problem):
            results |= {f"d_{name}": ShapeDtypeStruct(arrays[name].shape, problem.dtype) for name in ("key", "value")}
            inputs |= {f"d_{name}_examples": problem.examples_of(name) for name in ("key", "value")}
        if config.find(TracedScale) and not config.directions:
            results["d_scaled_query"] = results.pop("d_query").update(dtype=np.float32)
        elif problem.dtype != np.float32:
            results["workspace"] = ShapeDtypeStruct((batch, heads, problem.query_length, problem.head_dim), np.float32)
        if "d_bias" in wanted:
            shape = arrays["bias"].shape
            if shape[2] == 1:  # With a row for each example and head, those need not wait for each other.
                shape = (batch, heads, *shape[2:])
            elif problem.is_shared("bias"):
                inputs["d_bias_examples"] = problem.examples_of("bias")
            results["d_bias"] = ShapeDtypeStruct(shape, np.float32)
        if "d_slopes" in wanted:
            results["d_slopes_by_key"] = ShapeDtypeStruct((batch, heads, problem.key_length), np.float32)

        gradients = _call(BACKWARD, problem, programs, inputs, results)
        if "d_slopes" in wanted:
            gradients["d_slopes"] = gradients["d_slopes_by_key"].sum(axis=-1)
        sums = {name: gradients[f"d_{programs.argument(name)}"] for name in programs.learned}
        gradients |= functions.gradients(problem, arrays, wanted, sums)
        if "d_scaled_query" in gradients:
            gradients |= through_the_scale(problem, arrays, gradients["d_scaled_query"])
        return gradients


def _is_short(problem: Problem) -> bool:
    """A symbolic length is described as a long one."""
    return not jax.export.is_symbolic_dim(problem.query_length) and problem.query_length <= native.cpu.SHORT_QUERY


def _is_tiny(problem: Problem) -> bool:
    sizes = (problem.query_length, problem.key_length, problem.head_dim, problem.value_dim)
    if problem.config.find(Stored) or any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    return native.cpu.is_tiny(*sizes[:2], max(sizes[2:]))


def _instruction_set(problem: Problem, wish: str | None) -> str:
    number = native.cpu.VARIANTS.index(wish) if wish else -1
    is_scaled = problem.config.find(KeyScales) or problem.config.find(ValueScales)
    is_bfloat16 = not is_scaled and all(problem.shapes[name].dtype == jnp.bfloat16 for name, *_ in INPUTS)
    return native.cpu.chosen_variant(is_bfloat16, _is_short(problem) or _is_tiny(problem), number)


def _call(
    target: str, problem: Problem, programs: Programs, arrays: Arrays, results: dict[str, ShapeDtypeStruct]
) -> Arrays:
    config = problem.config
    shared = (operand.name for operand in config.operands if operand.is_large and problem.is_shared(operand.name))
    inputs = programs.inputs(arrays) | {f"{name}_examples": problem.examples_of(name) for name in shared}
    learned = map(programs.argument, programs.learned)
    results = results | {f"d_{name}": ShapeDtypeStruct(inputs[name].shape, np.float32) for name in learned}
    work = problem.batch * problem.heads * problem.query_length * problem.key_length * problem.head_dim
    if not isinstance(work, int) or work >= _WORTH_DISPATCHING:
        # XLA runs a program of under 1,000 FLOP on the calling thread, where Ctrl-C must wait for it, and cannot be
        # told what a custom call costs. Making this operand counts as more.
        inputs["ballast"] = jax.lax.iota(np.int32, 2048) + 1
    constants: dict[str, np.generic] = {}
    for name in ("query", "key"):
        constants |= {
            f"{name}_batch_axis": np.int32(config.time_major),
            f"{name}_length_axis": np.int32(not config.time_major),
        }
    if config.find(Pages):
        constants |= {
            f"{name}_is_pages": np.bool_(math.prod(problem.batch_shape(name)) == 1) for name in ("key", "value")
        }
    if config.directions:
        constants |= {"directions": np.int32(config.directions), "programs_have_scale": np.bool_(programs.has_scale)}
    settings = dict(problem.settings)
    if "instruction_set" in settings:
        constants["variant"] = np.int32(native.cpu.VARIANTS.index(settings["instruction_set"]))
    if "block_kib" in settings:
        constants["resident_bytes"] = np.int32(settings["block_kib"] * 1024)
    for option in config.options:
        constants |= option.constants()
    found = jax.ffi.ffi_call(target, list(results.values()))(
        *inputs.values(),
        names=" ".join([*inputs, *results, *constants]),
        constants=np.array(list(constants.values()), np.float64),
    )
    return dict(zip(results, found, strict=True))
