"""Compile a call's CUDA kernels, with or without a GPU, and print their registers, spills and shared memory.

The C++ that a score_mod or a mask_mod becomes is printed too.
"""

import argparse
import time
from pathlib import Path

from jax_attn._backends.cuda import mods, nvrtc
from jax_attn._mods.options import Mod, ScoreMod
from jax_attn._mods.program import lowering
from jax_attn._tools.cli import flags as shared
from jax_attn._tools.cli.kernels import launches_of, problem_of
from jax_attn._tools.text_table import text_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        required=True,
        type=shared.architecture,
        help="such as sm_86; sm_90a gets the wgmma kernels, and all others, sm_90 too, the mma.sync ones",
    )
    parser.add_argument(
        "--implementation",
        choices=("cuda", "cuda_sm80", "cuda_sm90"),
        help="overrides the family; cuda is whichever would run on that GPU",
    )
    parser.add_argument("--forward-mode", action="store_true", help="the tangent kernel, in place of the backward ones")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write each kernel's .ptx and .cubin")
    shared.add_call_flags(parser)


def run(flags: argparse.Namespace) -> int:
    call = shared.call_from(flags)
    if flags.forward_mode and flags.indices:
        raise shared.CommandError("sparse attention has no tangent kernel. Leave out --forward-mode or --indices.")
    if reason := nvrtc.unavailable():
        raise shared.CommandError(reason)
    start = time.perf_counter()
    with shared.command_errors(TypeError, RuntimeError):  # A user's function may raise TypeError.
        launches = launches_of(call, flags.arch, flags.implementation, flags.forward_mode)
    launches = list({launch.kernel.digest: launch for launch in launches}.values())  # A kernel may run twice.
    seconds = time.perf_counter() - start

    problem = problem_of(call, flags.arch)
    if problem.config.find(Mod):
        print(mods.source(problem), end="\n\n")
    for function in problem.config.find_all(ScoreMod):
        if (backward := lowering.backward(function.program, tuple(function.program.reads()))).accumulated_operands():
            print(mods.gradient_source(problem, backward), end="\n\n")

    header = ("kernel", "arch", "threads", "registers", "spill bytes", "stack bytes", "shared memory bytes")
    rows = []
    for launch in launches:
        kernel = launch.kernel
        resources = (launch.threads, kernel.registers, kernel.spill_bytes, kernel.stack_bytes, launch.shared_bytes)
        rows.append((kernel.name, kernel.arch, *resources))
    print(text_table(header, rows, left=2))
    for launch in launches:
        for advisory in launch.kernel.advisories:
            print(f"{launch.kernel.name}: {advisory}")
    print(f"\nNVRTC {nvrtc.version_text()}, {seconds:.1f} s")

    if flags.out:
        try:
            flags.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            reason = f"--out cannot make the folder {flags.out}: {error.strerror}."
            raise shared.CommandError(f"{reason} Name one that is writable.") from None
        for launch in launches:
            (flags.out / f"{launch.kernel.name}.ptx").write_text(launch.kernel.ptx)
            (flags.out / f"{launch.kernel.name}.cubin").write_bytes(launch.kernel.cubin)
        print(f"Wrote {2 * len(launches)} files to {flags.out}")
    return 0
