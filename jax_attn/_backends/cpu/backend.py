"""The CPU implementation: each pass is one XLA FFI call into csrc/cpu, which finds every buffer and number by name."""

import ctypes
import functools
import math
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_attn._backends import mod_operands, packed_sequences
from jax_attn._backends.backend import Backend, query_and_scale_gradients
from jax_attn._backends.cpu import sparse
from jax_attn._backends.cpu.programs import PassPrograms
from jax_attn._backends.custom_call import ffi_call
from jax_attn._backends.kernel_options import KERNEL_OPTIONS, SPARSE_OPTIONS, sparse_refusals
from jax_attn._extension import native
from jax_attn._problem import Arrays, Operand, Pass, Problem, Settings
from jax_attn._problem.derivatives import TANGENT_RESULTS
from jax_attn._problem.operands import INPUTS, KEY, OUTPUT, QUERY, VALUE
from jax_attn._problem.packed import SequenceBounds
from jax_attn._problem.passes import BACKWARD, FORWARD, TANGENT, BackwardPass, ForwardPass, TangentPass
from jax_attn._problem.scores import BIAS, SLOPES, TracedScale
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.sparse import ChosenKeys, ValuesInKeys
from jax_attn._problem.storage import STORED_DTYPES, Latent, Pages, Ragged, Stored

for _pass, _handler in ((FORWARD, native.cpu.forward), (TANGENT, native.cpu.tangent), (BACKWARD, native.cpu.backward)):
    jax.ffi.register_ffi_target(f"jax_attn_cpu_{_pass.name}", _handler, platform="cpu")

# Results that only these kernels have.
_D_SCALED_QUERY = Operand("d_scaled_query", "btnd")
_D_SLOPES_BY_KEY = Operand("d_slopes_by_key", "bns")
_WORKSPACE = Operand("workspace", "bntd")  # The float32 sums of a 16-bit dQ.

_LONGEST_AXIS = 2**31 - 1  # Lengths and example numbers are int32.
_WIDEST_HEAD = 2**14  # Each thread keeps a few hundred rows of scratch.
_WORTH_DISPATCHING = 2**24  # Multiply-adds in q.k: about a millisecond in all.

# The sizes of the block that a work item keeps in the cache. The first is the kernels' own choice.
_BLOCK_KIB = (native.cpu.RESIDENT_BYTES // 1024, 320, 640, 2560)


@functools.cache
def processor() -> str:
    """Returns the model name of this machine's processor."""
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
    options = KERNEL_OPTIONS + SPARSE_OPTIONS
    highest_order = 2
    is_batch_invariant = True

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        reasons = sparse_refusals(problem.config)
        if problem.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            reasons.append(f"it takes float32, bfloat16 and float16, not {problem.dtype}")
        elif any(problem.shapes[each].dtype not in STORED_DTYPES for each in (KEY, VALUE)):
            reasons.append("it reads no float64 cache")
        limits = {
            "batch size": (problem.batch, _LONGEST_AXIS),
            "query length": (problem.query_length, _LONGEST_AXIS),
            "key length": (problem.key_length, _LONGEST_AXIS),
            "head dim": (problem.head_dim, _WIDEST_HEAD),
            "value head dim": (problem.value_dim, _WIDEST_HEAD),
        }
        # The symbolic sizes of `jax.export` need no check: JAX evaluates them in 32 bits.
        too_large = {name: limit for name, limit in limits.items() if isinstance(limit[0], int) and limit[0] > limit[1]}
        return reasons + [f"its largest {name} is {most}, not {size}" for name, (size, most) in too_large.items()]

    def candidates(self, problem: Problem, pass_: Pass) -> list[Settings]:
        """The portable build is a candidate only where there is no other. Each build rounds in its own way, so a
        batch-invariant call keeps the default."""
        names = [None, *(native.cpu.runnable_variants()[:-1] or ["portable"])]
        names = names[:1] if problem.config.find(BatchInvariant) else names
        instruction_sets = dict.fromkeys(_instruction_set(problem, name) for name in names)
        is_decoding = isinstance(pass_, ForwardPass) and (_is_short(problem) or problem.config.find(ChosenKeys))
        if _is_tiny(problem) or is_decoding:
            return [Settings.create(instruction_set=name) for name in instruction_sets]
        return [Settings.create(instruction_set=name, block_kib=kib) for name in instruction_sets for kib in _BLOCK_KIB]

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        if isinstance(pass_, TangentPass):
            return ["fused for `jvp`, and for every second derivative"]
        settings = dict(problem.settings)
        size = f" of up to {settings['block_kib']} KiB" if "block_kib" in settings else ""
        if problem.config.find(ChosenKeys):
            work = f"each query's chosen keys, for groups of {problem.heads // problem.key_heads} heads"
            work += ", summed in a fixed order" * isinstance(pass_, BackwardPass)
        elif problem.config.find(SequenceBounds):
            work = "as for a padded batch of the sequences, but with no padding"
        elif _is_tiny(problem) and (isinstance(pass_, ForwardPass) or not self._sums_over_examples(problem)):
            work = "the kernel for tiny sequences, which takes one in each lane of a vector"
        elif isinstance(pass_, BackwardPass):
            work = f"blocks of keys{size} across threads, summed in a fixed order"
        elif _is_short(problem):
            work = "the decode kernel, which splits the keys across threads"
        else:
            work = f"blocks of queries{size} across threads"
            if problem.config.find(Ragged):
                work += f", and the decode kernel for sequences of up to {native.cpu.SHORT_QUERY}"
        instruction_set = _instruction_set(problem, settings.get("instruction_set"))
        return [f"instruction set: {instruction_set}", f"{pass_.name}: {work}"]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        arrays = arrays | {each: problem.as_pages(each, arrays[each]) for each in (KEY, VALUE)}
        shared = [(OUTPUT, QUERY)] * problem.is_shared(QUERY)
        return call_kernels(FORWARD, problem, PassPrograms(problem), arrays, problem.results(), shared)

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        shapes = {each: problem.config.full_shape(each, arrays) for each in TANGENT_RESULTS}
        results = {each: ShapeDtypeStruct(shape, np.float32) for each, shape in shapes.items()}
        return call_kernels(TANGENT, problem, PassPrograms(problem), arrays, results)

    def sums_shared_keys(self, problem: Problem) -> bool:
        batches = {problem.batch_shape(each) for each in problem.shapes if each.primal in (KEY, VALUE)}
        return len(batches) == 1 and not problem.config.find(SequenceBounds)

    def _sums_over_examples(self, problem: Problem) -> bool:
        return problem.is_shared(KEY) and self.sums_shared_keys(problem)

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        config, batch, heads = problem.config, problem.batch, problem.heads
        programs, shared = PassPrograms(problem, wrt), []
        results = {
            each: ShapeDtypeStruct(config.full_shape(each, arrays), problem.dtype)
            for each in (QUERY.gradient, KEY.gradient, VALUE.gradient)
        }
        if self._sums_over_examples(problem):
            results |= {each.gradient: ShapeDtypeStruct(arrays[each].shape, problem.dtype) for each in (KEY, VALUE)}
            shared += [(KEY.gradient, KEY), (VALUE.gradient, VALUE)]
        if is_sparse := config.find(ChosenKeys):
            results = sparse.with_key_sums(config, results)
            shared = [(result, model) for result, model in shared if result in results]
        if config.find(TracedScale) and not config.directions:
            results[_D_SCALED_QUERY] = results.pop(QUERY.gradient).update(dtype=np.float32)
        elif problem.dtype != np.float32 and not is_sparse:
            results[_WORKSPACE] = ShapeDtypeStruct((batch, heads, problem.query_length, problem.head_dim), np.float32)
        if BIAS in wrt:
            shape = arrays[BIAS].shape
            if shape[2] == 1:  # With a row for each example and head, those need not wait for each other.
                shape = (batch, heads, *shape[2:])
            elif problem.is_shared(BIAS):
                shared.append((BIAS.gradient, BIAS))
            results[BIAS.gradient] = ShapeDtypeStruct(shape, np.float32)
        if SLOPES in wrt:
            results[_D_SLOPES_BY_KEY] = ShapeDtypeStruct((batch, heads, problem.key_length), np.float32)

        gradients = call_kernels(BACKWARD, problem, programs, arrays, results, shared)
        if is_sparse:
            gradients |= sparse.key_gradients(problem, gradients)
        if SLOPES in wrt:
            gradients[SLOPES.gradient] = gradients[_D_SLOPES_BY_KEY].sum(axis=-1)
        sums = {each: gradients[each.gradient] for each in programs.learned}
        gradients |= mod_operands.gradients(problem, arrays, wrt, sums)
        if _D_SCALED_QUERY in gradients:
            gradients |= query_and_scale_gradients(problem, arrays, gradients[_D_SCALED_QUERY])
        return gradients


def _is_short(problem: Problem) -> bool:
    """A symbolic length is described as a long one."""
    return not jax.export.is_symbolic_dim(problem.query_length) and problem.query_length <= native.cpu.SHORT_QUERY


def _is_tiny(problem: Problem) -> bool:
    sizes = (problem.query_length, problem.key_length, problem.head_dim, problem.value_dim)
    if problem.config.find(Stored) or problem.config.find(ChosenKeys) or any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    return native.cpu.is_tiny(*sizes[:2], max(sizes[2:]))


def _instruction_set(problem: Problem, wish: int | str | None) -> str:
    number = native.cpu.VARIANTS.index(wish) if wish else -1
    dtypes = (problem.shapes[each].dtype for each in INPUTS)
    fits_bfloat16 = all(dtype == jnp.bfloat16 or dtype.itemsize == 1 for dtype in dtypes)
    return native.cpu.chosen_variant(
        fits_bfloat16, _is_tiny(problem), bool(problem.config.find(BatchInvariant)), number
    )


def call_kernels(
    pass_: Pass,
    problem: Problem,
    programs: PassPrograms,
    arrays: Arrays,
    results: dict[Operand, ShapeDtypeStruct],
    shared_results: Sequence[tuple[Operand, Operand]] = (),
) -> Arrays:
    """`shared_results` pairs each result that has fewer examples than the call with the operand that it follows."""
    if problem.config.find(SequenceBounds):
        problem, arrays = packed_sequences.by_bounds(problem, arrays)
    config = problem.config
    shared = [*shared_results, *((x, x) for x in config.operands if x.is_large and problem.is_shared(x))]
    inputs = programs.inputs(arrays) | {f"{x.name}_examples": problem.examples_of(model) for x, model in shared}
    result_names = [result.name for result in results] + [f"d_{programs.argument(x)}" for x in programs.learned]
    learned = {x.gradient: inputs[programs.argument(x)] for x in programs.learned}
    results = results | {gradient: ShapeDtypeStruct(x.shape, np.float32) for gradient, x in learned.items()}
    work = problem.batch * problem.heads * problem.query_length * problem.key_length * problem.head_dim
    if not isinstance(work, int) or work >= _WORTH_DISPATCHING:
        # XLA runs a program of under 1,000 FLOP on the calling thread, where Ctrl-C must wait for it, and cannot be
        # told what a custom call costs. Making this operand counts as more.
        inputs["ballast"] = jax.lax.iota(np.int32, 2048) + 1
    constants: dict[str, np.generic] = {}
    if config.find(ValuesInKeys):  # XLA then drops the slice that made the values.
        inputs[VALUE.name] = inputs[KEY.name]
        constants |= Latent(problem.value_dim).constants()
    for operand, length in ((QUERY, "t"), (KEY, "p" if config.find(Pages) else "s")):
        axes = config.axes_of(operand)[-4:]
        constants[f"{operand.name}_batch_axis"] = np.int32(axes.index("b"))
        constants[f"{operand.name}_length_axis"] = np.int32(axes.index(length))
    if config.find(Pages):
        constants |= {f"{x.name}_is_pages": np.bool_(math.prod(problem.batch_shape(x)) == 1) for x in (KEY, VALUE)}
    if config.directions:
        constants["directions"] = np.int32(len(config.directions))
        constants["programs_have_scale"] = np.bool_(programs.has_scale)
    if config.find(BatchInvariant):
        constants["batch_invariant"] = np.bool_(True)
    settings = dict(problem.settings)
    if "instruction_set" in settings:
        constants["variant"] = np.int32(native.cpu.VARIANTS.index(settings["instruction_set"]))
    if "block_kib" in settings:
        constants["resident_bytes"] = np.int32(int(settings["block_kib"]) * 1024)
    for option in config.options:
        constants |= option.constants()
    names, numbers = " ".join([*inputs, *result_names, *constants]), np.array(list(constants.values()), np.float64)
    found = ffi_call(f"jax_attn_cpu_{pass_.name}", list(results.values()))(
        *inputs.values(), names=names, constants=numbers
    )
    return dict(zip(results, found, strict=True))
