"""The stand-in for XLA's GPU runtime: it takes a custom call on a CPU device through both stages of the launcher."""

import ctypes
import functools
import mmap
from pathlib import Path

import jax
import numpy as np

from jax_attn import _native
from support.ptx_simulator import build
from support.stand_in_driver import libraries
from support.stand_in_driver.driver import FIRST_CONTEXT, Driver

TARGET = "jax_attn_simulated_launch"
ALIGNMENT = 256
GAP_BYTES = 1 << 20


class Gpu:
    """The real C++ launcher over a stand-in driver. Each CPU device has a context and a stream of its own."""

    def __init__(self, driver, launcher=None):
        library()
        self.driver = driver
        self.launcher = launcher or _native.cuda.Launcher(_driver_library()._name)

    def custom_call(self, prepare_frame, execute_frame, device, memory):
        """Returns the address of the launcher's error, or 0."""
        thread = self.driver.thread
        thread.stage, thread.context, thread.memory = "prepare", self.context(device), []
        if error := self.launcher.prepare(prepare_frame):
            return error
        thread.stage, thread.context, thread.memory = "execute", self.context(device), memory
        thread.stream = _stream(device)
        return self.launcher.execute(execute_frame)

    def context(self, device):
        return FIRST_CONTEXT + device


gpu: Gpu | None = None  # The one that custom calls go to.


def _stream(device):
    return 0x50000 + device


def allocate(sizes):
    """Byte arrays full of 0xFF, which is NaN in every float type. They lie far apart, and are aligned no further."""
    spans = [GAP_BYTES * (size // GAP_BYTES + 2) for size in sizes]
    arena = np.frombuffer(mmap.mmap(-1, sum(spans)), np.uint8)
    starts = np.cumsum([ALIGNMENT, *spans[:-1]])
    arrays = [arena[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    for array in arrays:
        array.fill(0xFF)
    return arrays


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.POINTER(ctypes.c_size_t)), ("bytes", ctypes.c_size_t), ("is_input", ctypes.c_bool))


@functools.cache
def _driver_library():
    return libraries.forwarding(libraries.functions_of(Driver), lambda *call: gpu.driver.dispatch(*call))


@ctypes.CFUNCTYPE(
    *(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t),
    *(ctypes.POINTER(_Buffer), ctypes.c_size_t, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t)),
)
def _runtime_hook(prepare_frame, execute_frame, buffers, count, device, stream):
    # This runs on XLA's threads. It never calls JAX, which could wait for those very threads.
    buffers = buffers[:count]
    hosts = [buffer.data[0] for buffer in buffers]
    # A huge input is mostly untouched address space, so it is read where it lies.
    in_place = [buffer.is_input and buffer.bytes > 2**30 for buffer in buffers]
    copies = allocate([0 if stays else buffer.bytes for buffer, stays in zip(buffers, in_place, strict=True)])
    for at, (buffer, host) in enumerate(zip(buffers, hosts, strict=True)):
        if in_place[at]:
            copies[at] = np.frombuffer((ctypes.c_uint8 * buffer.bytes).from_address(host), np.uint8)
        elif buffer.is_input or (buffer.bytes and host in hosts[:at]):
            ctypes.memmove(copies[at].ctypes.data, host, buffer.bytes)
        copies[at].flags.writeable = not buffer.is_input
        buffer.data[0] = copies[at].ctypes.data
    stream[0] = _stream(device)
    error = gpu.custom_call(prepare_frame, execute_frame, device, [copy for copy in copies if copy.size])
    for buffer, host, copy in zip(buffers, hosts, copies, strict=True):
        if not buffer.is_input:
            ctypes.memmove(host, copy.ctypes.data, copy.size)
    return error


def capsule_pointer(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


@functools.cache
def library():
    """Builds and loads xla_runtime.cc, and registers its handler as `TARGET`."""
    loaded = build.library(Path(__file__).with_name("xla_runtime.cc").read_text(), "-isystem", jax.ffi.include_dir())
    real_handler = ctypes.c_void_p(capsule_pointer(_native.cuda.handlers()["execute"]))
    loaded.connect_hooks(_runtime_hook, real_handler)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(loaded.handle_on_cpu), platform="cpu")
    return loaded
