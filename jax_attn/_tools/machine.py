"""What the commands report about the machine and its software."""

import collections
import importlib.metadata
import os
import platform

import jax
from jax.extend import backend

from jax_attn._backends.cpu import backend as cpu
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.gpus import capability_of_device


def versions(*more: str) -> dict[str, str]:
    """The versions of Python, of a usable NVRTC, and of the installed dependencies and `more` packages."""
    found = {"python": platform.python_version()}
    for name in ("jax-attn", "jax", "jaxlib", "flax", *more):
        if package := next(iter(importlib.metadata.distributions(name=name)), None):
            found[name] = package.version
    if not nvrtc.unavailable():
        found["nvrtc"] = nvrtc.version_text()
    return found


def devices() -> dict[str, list[jax.Device]]:
    """This process's devices on each platform that JAX has started: "cpu", "cuda" and so on. The default is first."""
    found = {name: jax.local_devices(backend=name) for name in backend.backends()}
    return dict(sorted(found.items(), key=lambda item: item[1][0] != jax.local_devices()[0]))


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(name: str) -> str:
    """Describes the hardware of one platform of `devices()`."""
    if name == "cpu":
        return f"{cpu.processor()}, {cores()} cores"
    kinds = collections.Counter(
        device.device_kind + (f" (sm_{capability_of_device(device)})" if name == "cuda" else "")
        for device in devices()[name]
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
