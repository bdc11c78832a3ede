"""Print versions, devices, NVRTC, the kernel cache, the verdicts on its kernels, and what would run for a call."""

import argparse
from pathlib import Path

import jax

from jax_attn._backends.cuda import cache, driver, nvrtc, verdicts
from jax_attn._backends.cudnn import jax_primitives
from jax_attn._extension import native
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._tools import machine
from jax_attn._tools.cli import flags as shared
from jax_attn._tools.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=shared.architecture, help="a GPU to ask about, such as sm_86, present or not")
    shared.add_call_flags(parser)


def run(flags: argparse.Namespace) -> int:
    call = shared.call_from(flags)
    shared.start_jax()
    facts = machine.versions()
    facts["jaxlib"] += f" (built against {native.jaxlib_version})"
    facts["nvrtc"] = nvrtc.unavailable() or f"{facts['nvrtc']} at {nvrtc.path()}"
    facts |= {"driver": _driver_status(), "package": str(Path(__file__).parents[2]), "kernel cache": _cache_status()}
    facts |= {f"{name} devices": machine.describe(name) for name in machine.devices()}
    facts["cpu kernels"] = ", ".join(native.cpu.runnable_variants())
    if not nvrtc.unavailable() and (faults := nvrtc.known_faults()):
        facts["nvrtc advice"] = faults
    if gpu := verdicts.gpu_to_verify_on():
        facts |= {"cudnn": str(jax_primitives.version() or "none"), "verification": _verification_status(gpu)}
    for name, fact in facts.items():
        print(f"{name:14}{fact}")

    print(f"\nFor {call}:")
    with shared.command_errors(), matmul_precision(call.precision):
        jax.eval_shape(lambda: print(explain(**call.arguments(), arch=flags.arch)))
    return 0


def _driver_status() -> str:
    if (supported := driver.cuda_version()) is None:
        return "no NVIDIA driver"
    major, minor = supported
    text = f"supports CUDA {major}.{minor}"
    if "cuda" not in machine.devices():
        return f"{text}, but JAX has no GPU. Unset JAX_PLATFORMS, or run `pip install 'jax[cuda{min(major, 13)}]'`."
    if not nvrtc.unavailable() and major < nvrtc.version()[0]:
        return f"{text}, too old for this NVRTC. Update the driver, or install the NVRTC of CUDA {major}."
    return text


def _verification_status(gpu: jax.Device) -> str:
    """Counts the kernels that passed verification, and gives a line to each that did not."""
    store = verdicts.VerdictStore(gpu)
    found = store.all()
    others = [f"{digest[:16]} {each}" for digest, each in found.items() if each.outcome is not verdicts.Outcome.PASSED]
    switch = "" if verdicts.is_enabled() else "off, since JAX_ATTN_VERIFY is 0; "
    return f"\n{'':14}".join([f"{switch}{len(found) - len(others)} kernels have passed on {store.machine}", *others])


def _cache_status() -> str:
    try:
        folder = cache.folder()
    except RuntimeError as error:
        return f"none: {error} Set JAX_ATTN_CACHE_DIR."
    sizes = [file.stat().st_size for file in folder.glob("jax_attn_*") if file.suffix != ".tmp"]
    return f"{folder} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB)"
