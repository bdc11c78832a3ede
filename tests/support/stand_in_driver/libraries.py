"""Shared libraries whose functions are the methods of a Python object, and the C++ compiler that makes them."""

import atexit
import ctypes
import functools
import inspect
import re
import subprocess

from support.ptx_simulator import build

_MOST_ARGUMENTS = 12
_HOOK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_EXPORTED = re.compile(r"(cu|cuda|cudnn|nccl|nvml)[A-Z]")
_hooks = []  # A library is never unloaded, so its hook must never be collected.


def compile_cpp(source, *options):
    subprocess.run([*build.COMPILER, "-std=c++20", str(source), *map(str, options)], check=True)


def functions_of(kind):
    """The methods that are named as NVIDIA's functions are."""
    return [name for name in dir(kind) if _EXPORTED.match(name)]


def forwarding(names, hook, soname=None):
    """A library in which each of `names`, in any of its numbered versions, returns `hook(name, arguments)`.

    Whoever asks `dlopen` for `soname` afterwards gets this library. Every function reads as many integer
    arguments as the longest has. `call` drops those that are not its own.
    """
    parameters = ", ".join(f"Word a{n}" for n in range(_MOST_ARGUMENTS))
    words = parameters.replace("Word ", "")
    lines = ["using Word = unsigned long long;", 'extern "C" {', "Word (*hook)(const char*, Word*);"]
    lines.append("static Word ask(const char* name, Word* words) { return hook ? hook(name, words) : 0; }")
    for name in names:
        lines.append(f'Word {name}({parameters}) {{ Word words[] = {{{words}}}; return ask("{name}", words); }}')
        lines += [f'[[gnu::alias("{name}")]] Word {name}_v{version}({parameters});' for version in (2, 3)]
        lines += [f'[[gnu::alias("{name}")]] Word __{name}({parameters});']
    library = build.library("\n".join([*lines, "}"]), "-Wl,-Bsymbolic", *[f"-Wl,-soname,{soname}"] * bool(soname))
    _hooks.append(_HOOK(lambda name, words: hook(name.decode(), words[:_MOST_ARGUMENTS])))
    ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(_hooks[-1], ctypes.c_void_p).value
    # XLA frees its memory after Python has ended.
    atexit.register(setattr, ctypes.c_void_p.in_dll(library, "hook"), "value", None)
    return library


def call(method, words):
    """Passes 64-bit words, but narrows one whose parameter is annotated with a C type: its upper bits are junk."""
    types = _types(getattr(method, "__func__", method))[inspect.ismethod(method) :]
    return method(*(word if kind is None else kind(word).value for kind, word in zip(types, words, strict=False)))


@functools.cache
def _types(function):
    types = []
    for parameter in inspect.signature(function).parameters.values():
        kind = None if parameter.annotation is parameter.empty else parameter.annotation
        types += [kind] * (_MOST_ARGUMENTS if parameter.kind is parameter.VAR_POSITIONAL else 1)
    return types


def read(kind, address, count=None):
    return kind.from_address(address).value if count is None else tuple((kind * count).from_address(address))


def write(kind, address, value):
    """Through a pointer that a caller passed for a result, unless it passed none."""
    if address:
        kind.from_address(address).value = value
