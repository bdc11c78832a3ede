"""Compiles the C++ executor, and the stand-ins around it, on first use, into a cache outside the source tree."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "executor"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "jax_attn_simulator"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
FLAGS = [
    "-std=c++20",
    "-O2",
    "-ftree-vectorize",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # PTX says which products are fused.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    "-Wall",
]


def _digest(*parts):
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:20]


def _make(target, arguments, text=None):
    """Runs the compiler unless `target` exists. Of the processes that want one target, one builds and the rest wait."""
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = target.with_suffix(".partial")
            subprocess.run([*COMPILER, *arguments, "-o", partial], check=True, input=text, text=True)
            partial.rename(target)
    return target


def library(text, *options):
    """Loads a library that is built from C++ source text, and cached like the executor."""
    CACHE.mkdir(parents=True, exist_ok=True)
    target = CACHE / f"library-{_digest(text, *COMPILER, *options)}.so"
    return ctypes.CDLL(str(_make(target, ["-std=c++20", "-shared", "-fPIC", *options, "-xc++", "-"], text)))


@functools.cache
def executor():
    """The executor's library. Each object file is cached by itself, so that adding an instruction rebuilds one."""
    CACHE.mkdir(parents=True, exist_ok=True)
    # The predefined macros name the compiler's version and whatever -march=native means on this host.
    macros = subprocess.check_output([*COMPILER, *FLAGS, "-dM", "-E", "-xc++", os.devnull], text=True)
    common = _digest(macros, *FLAGS, *(header.read_text() for header in sorted(SOURCES.glob("*.h"))))

    def compile_object(source):
        return _make(CACHE / f"{source.stem}-{_digest(common, source.read_text())}.o", [*FLAGS, "-c", source])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_object, sorted(SOURCES.glob("*.cc"))))
    library = _make(CACHE / f"executor-{_digest(*(path.name for path in objects))}.so", ["-shared", *objects])
    return ctypes.CDLL(str(library))
