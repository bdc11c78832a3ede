"""Compiles CUDA source text to cubins with NVRTC, which needs neither a GPU nor a toolkit."""

import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import hashlib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from jax_attn._backends.cuda import cache, driver

# CUDA 12.9.1, which ended a ptxas miscompilation of attention kernels that began in 12.8.
_OLDEST_VERSION = (12, 9, 86)
_RECOMMENDED_VERSION = (13, 3)  # See `known_faults`.
_REMEDY = (
    "With jax[cuda13], run `pip install --upgrade nvidia-cuda-nvrtc`; "
    "with jax[cuda12], run `pip install --upgrade nvidia-cuda-nvrtc-cu12`."
)
# ptxas reports registers and spills only when it runs, so NVRTC's own cache is off.
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v", "--no-cache")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)

_Headers = tuple[tuple[str, str], ...]  # (file name, text)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A compiled kernel, and ptxas's report on it. Comparing and hashing use only the digest, never the code."""

    name: str
    arch: str
    digest: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False, compare=False)
    ptx: str = dataclasses.field(repr=False, compare=False)
    log: str = dataclasses.field(repr=False, compare=False)
    nvrtc_version: tuple[int, ...]
    #: The size of the struct that is the kernel's one argument, or None if it takes anything else.
    parameter_bytes: int | None
    registers: int
    spill_bytes: int
    stack_bytes: int
    #: ptxas's C75xx lines. Each says that it repaired or serialised wgmma or ignored setmaxnreg: a slow kernel.
    advisories: tuple[str, ...]


def unavailable(capability: int | None = None) -> str | None:
    """Why NVRTC cannot be used, at all or for one architecture, and the remedy; or None if it can."""
    try:
        found = version()
    except (pathfinder.DynamicLibNotFoundError, OSError, RuntimeError) as error:
        return f"NVRTC, which compiles the CUDA kernels, could not be loaded ({str(error).splitlines()[0]}). {_REMEDY}"
    if found < _OLDEST_VERSION:
        return (
            f"NVRTC {version_text()} at {path()} is too old: the CUDA kernels need "
            f"{'.'.join(map(str, _OLDEST_VERSION))} (CUDA 12.9.1) or newer. {_REMEDY}"
        )
    if capability is not None and capability not in _supported_capabilities():
        return f"NVRTC {version_text()} does not know sm_{capability}. {_REMEDY}"
    return None


def path() -> str:
    """The path of the NVRTC library in use."""
    return _library()._name


@functools.cache
def version() -> tuple[int, ...]:
    """NVRTC's (major, minor, build), such as (13, 0, 88). For releases before 12.9, only (major, minor)."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    release = (major.value, minor.value)
    if release < _OLDEST_VERSION[:2]:
        return release
    # No function gives the build number, which tells 12.9.0 from 12.9.1, but every PTX file begins with it.
    ptx = _run_nvrtc("", "version", (), ("--gpu-architecture=compute_80", "--no-cache")).ptx.decode()
    return (*release, _parse_int(r"\bV\d+\.\d+\.(\d+)", ptx))


def version_text() -> str:
    return ".".join(map(str, version()))


def known_faults() -> str | None:
    """A warning if CUDA's release notes list miscompilations in this NVRTC. None is known to affect these kernels."""
    if version() >= _RECOMMENDED_VERSION:
        return None
    return (
        "NVRTC before 13.3 can miscompile registers after nested divergence, and those of wgmma. "
        "With a driver for CUDA 13, run `pip install 'nvidia-cuda-nvrtc>=13.3'`."
    )


class NotCompiled(LookupError):
    """Within `only_from_the_cache`, a kernel was not in the cache."""


_may_compile = contextvars.ContextVar("may_compile", default=True)


@contextlib.contextmanager
def only_from_the_cache() -> Iterator[None]:
    """Within this context, a kernel that is not cached raises `NotCompiled` instead of being compiled."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def _supported_capabilities() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return list(capabilities)


def compile_kernel(source: str, name: str, arch: str, *more_options: str) -> Kernel:
    """Compiles `source`, whose `extern "C"` entry is `name`, for an architecture such as "sm_86" or "sm_90a".

    `#include "ptx/base.cuh"` finds the files of `sources`. Results are cached in memory and on disk. Threads may
    compile at once: NVRTC runs without the GIL.
    """
    if reason := unavailable():
        raise RuntimeError(reason)
    return _compile_kernel(source, name, arch, _included_headers(source), *more_options)


@functools.cache
def _compile_kernel(source: str, name: str, arch: str, headers: _Headers, *more_options: str) -> Kernel:
    options = (f"--gpu-architecture={arch}", *_OPTIONS, *more_options)
    inputs = hashlib.sha256(json.dumps([source, headers, options, version()]).encode()).hexdigest()
    key = f"{name}-{arch}-{inputs}"
    if payload := cache.load(key):
        output = _Output(*payload.split(b"\0", 2))
    elif not _may_compile.get():
        raise NotCompiled(name)
    else:
        output = _run_nvrtc(source, name, headers, options)
        cache.store(key, b"\0".join(output))
    return _parse_output(name, arch, output)


def sources() -> dict[str, str]:
    """The text of each file of csrc/cuda/kernels, by its path in that folder."""
    root = Path(str(importlib.import_module("jax_attn._backends.cuda.kernels").__file__)).parent
    paths = sorted(root.rglob("*.cu*"))
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _included_headers(source: str) -> _Headers:
    """The files of `sources` that `source` includes, directly or not. NVRTC reports any that is missing."""
    files, headers = sources(), {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in headers and name in files:
            headers[name] = files[name]
            pending += _INCLUDE.findall(headers[name])
    return tuple(sorted(headers.items()))


class _Output(NamedTuple):
    log: bytes
    ptx: bytes
    cubin: bytes  # Last, since the cache joins the fields with zero bytes, which only the cubin contains.


def _parse_output(name: str, arch: str, output: _Output) -> Kernel:
    log = output.log.decode(errors="replace")
    _, found, rest = log.partition(f"Compiling entry function '{name}'")
    if not found:
        raise ValueError(f'The source has no `extern "C" __global__` function named {name!r}.\n{log}')
    report = rest.partition("Compiling entry function")[0]
    ptx = output.ptx.decode()
    parameter = re.search(rf"\.entry {name}\(\s*\.param [^,)]*\[(\d+)\]\s*\)", ptx)
    return Kernel(
        name=name,
        arch=arch,
        digest=hashlib.sha256(b"\0".join([name.encode(), output.ptx, output.cubin])).hexdigest(),
        cubin=output.cubin,
        ptx=ptx,
        log=log,
        nvrtc_version=version(),
        parameter_bytes=int(parameter[1]) if parameter else None,
        registers=_parse_int(r"Used (\d+) registers", report),
        spill_bytes=_parse_int(r"(\d+) bytes spill stores", report),
        stack_bytes=_parse_int(r"(\d+) bytes stack frame", report),
        advisories=tuple(line for line in log.splitlines() if re.search(r"\bC75\d\d\b", line)),
    )


def _parse_int(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"NVRTC's output has nothing like {pattern!r}:\n{text}")
    return int(match[1])


def _run_nvrtc(source: str, name: str, headers: _Headers, options: tuple[str, ...]) -> _Output:
    program = ctypes.c_void_p()
    names, texts = _c_strings(*(name for name, _ in headers)), _c_strings(*(text for _, text in headers))
    _call(
        "nvrtcCreateProgram", ctypes.byref(program), source.encode(), f"{name}.cu".encode(), len(headers), texts, names
    )

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        _call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            _call(f"nvrtcGet{part}", program, buffer)
        return buffer.raw

    try:
        status = _library().nvrtcCompileProgram(program, len(options), _c_strings(*options))
        log = fetch("ProgramLog").replace(b"\0", b"")
        if status:
            raise RuntimeError(
                f"NVRTC could not compile {name} with {' '.join(options)}: {_error_name(status)}\n"
                f"{log.decode(errors='replace')}"
            )
        return _Output(log, fetch("PTX").rstrip(b"\0"), fetch("CUBIN"))
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


@functools.cache
def _library() -> ctypes.CDLL:
    # The search takes the newest NVRTC that is installed, whose code a driver of CUDA 12 could not load.
    if (supported := driver.cuda_version()) and supported[0] == 12:
        name = Path("libnvrtc.so.12")
        in_wheels = (Path(folder, "nvidia/cuda_nvrtc/lib", name) for folder in sys.path)
        with contextlib.suppress(OSError):
            return _open(next(filter(Path.exists, in_wheels), name))
    return _open(Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)))


def _open(file: Path) -> ctypes.CDLL:
    """Loads an NVRTC library. A name without a folder is looked up by the system's loader."""
    # NVRTC opens its builtins by bare name, which finds a wheel's copy only if that is already loaded.
    for builtins in file.parent.glob("libnvrtc-builtins.so.*") if file.parent.name else ():
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(file))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with {_error_name(status)}")


def _error_name(status: int) -> str:
    return _library().nvrtcGetErrorString(status).decode()


def _c_strings(*strings: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))
