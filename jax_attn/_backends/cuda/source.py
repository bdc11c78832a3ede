"""Specialises a kernel: writes the constants that its source file reads, and compiles the two together.

Only what changes the instructions is a constant. Lengths, strides, head counts, window sizes and the scale are not.
"""

import functools
import logging
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_attn._backends.cuda import binding, chosen_keys, gpus, kv_cache, mods, nvrtc
from jax_attn._backends.cuda.parameters import Parameters, declare
from jax_attn._backends.cuda.tiles import Tiles, round_up
from jax_attn._mods.options import Mod
from jax_attn._problem import Problem
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.sparse import ChosenKeys

_ELEMENTS = {np.dtype(jnp.bfloat16): "BFloat16", np.dtype(jnp.float16): "Float16", np.dtype(jnp.float32): "float"}

# ptxas fills the registers to hide latencies, and sometimes overshoots by a few, differently in each release. So a
# kernel that spills is compiled again with each of these options in turn.
_FEWER_REGISTERS, _RECOMPUTE = "--ptxas-options=--register-usage-level=2", "--define-macro=RECOMPUTE_THREAD_INDEX"
_ATTEMPTS = ((), (_RECOMPUTE,), (_RECOMPUTE, _FEWER_REGISTERS), (_FEWER_REGISTERS,))
_LONG_PROGRAM = 48  # Mods with more steps get one attempt: each takes a minute, and beside their cost spills are small.

# Up to this row maximum, one FMA scales a score and subtracts the maximum. A weight is then off by under 2**-13.
LARGEST_FUSED_SHIFT = 512


def padded_dim(dim: int) -> int:
    """A head dim as it is in global memory: padded, since the kernels move rows 16 bytes at a time."""
    return round_up(dim, 8)


class Source(NamedTuple):
    """A kernel's source file, csrc/cuda/kernels/`folder`/`stem`.cu."""

    folder: str
    stem: str
    arch: str | None = None  # The architecture to compile for. By default, the GPU's own.
    prelude: str = ""  # Generated C++ that must precede the file.


def specialise(source: Source, problem: Problem, tiles: Tiles, parameters: Parameters) -> nvrtc.Kernel:
    """Compiles a kernel for one call. In profiles its name is like jax_attn_sm80_forward_bfloat16_d128."""
    head_dim, value_dim = padded_dim(problem.head_dim), padded_dim(problem.value_dim)
    dims = "_".join(map(str, dict.fromkeys((head_dim, value_dim))))
    name = f"jax_attn_{source.folder}_{source.stem}_{problem.dtype.name}_d{dims}"
    name += "_split_tf32" if problem.needs_split_tf32 else ""
    name += "_with_indices" if problem.config.find(ChosenKeys) else ""
    name += "_with_remainder" if problem.config.find(OutputRemainder) else ""
    options = binding.flags(problem) | {
        **chosen_keys.flags(problem),
        "storage": kv_cache.flags(problem),
        "head_dim": head_dim,
        "value_dim": value_dim,
        "shared_key": problem.is_shared(KEY),
        "shared_value": problem.is_shared(VALUE),
        "reproducible": problem.config.reproducible,
        "split_tf32": problem.needs_split_tf32,
        "has_vector_atomics": gpus.has_vector_atomics(problem),
        "largest_fused_shift": LARGEST_FUSED_SHIFT,
    }
    text = [
        declare(parameters),
        f"using Element = {_ELEMENTS[problem.dtype]};",
        constants("options", options),
        constants("tiles", tiles.constants()),
        mods.source(problem),
        source.prelude,
        f"#define KERNEL_NAME {name}",
        f'#include "{source.folder}/{source.stem}.cu"\n',
    ]
    arch = source.arch or f"sm_{problem.target.capability}"
    kernels = []
    steps = sum(len(function.program.steps) for function in problem.config.find_all(Mod))
    for flags in _ATTEMPTS[: 1 if steps > _LONG_PROGRAM else None]:
        kernels.append(nvrtc.compile_kernel("\n".join(text), name, arch, *flags))
        if not kernels[-1].spill_bytes:
            break
    kernel = min(kernels, key=lambda kernel: (len(kernel.advisories), kernel.spill_bytes))
    if kernel.advisories:
        _log_advisories(kernel.name, kernel.advisories)
    return kernel


@functools.cache
def _log_advisories(name: str, advisories: tuple[str, ...]) -> None:
    logging.getLogger("jax_attn").warning(
        "NVRTC %s has made %s slower than it should be. Another version may not, and `jax_attn.tune` may find tiles "
        "that are spared. It says: %s",
        nvrtc.version_text(),
        name,
        " ".join(advisories),
    )


def constants(name: str, value: object) -> str:
    """C++ for a constant (`head_dim` becomes `kHeadDim`), or for a dictionary a struct of constants."""
    title = "".join(word[0].upper() + word[1:] for word in name.split("_"))
    if isinstance(value, int):
        return f"static constexpr {type(value).__name__} k{title} = {str(value).lower()};"
    assert isinstance(value, dict)
    return "\n".join([f"struct {title} {{", *(constants(*member) for member in value.items()), "};"])
