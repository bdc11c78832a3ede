"""All of the driver that XLA uses, over the part that the launcher does. Streams do their work as it is enqueued."""

import ctypes
import itertools
import os
import re
import sys
import threading
from ctypes import c_float, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

from support import ptx_simulator
from support.ptx_simulator import ptx
from support.stand_in_driver import modules
from support.stand_in_driver.companions import succeeds
from support.stand_in_driver.driver import FIRST_CONTEXT, Driver, Error, device_of, require
from support.stand_in_driver.graphs import Graphs
from support.stand_in_driver.libraries import write
from support.stand_in_driver.memory import Memory

# An H100's, by the numbers of CUdevice_attribute. Any other is 0.
_ATTRIBUTES = {
    **{1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535},  # The largest block and grid.
    **{10: 32, 12: 65536, 39: 2048, 82: 65536, 106: 32},  # Lanes, registers, and resident threads and blocks.
    **{8: 48 << 10, 81: 228 << 10, 97: 227 << 10, 111: 1 << 10},  # Shared memory.
    **{13: 1_980_000, 36: 2_619_000, 37: 5120, 38: 50 << 20},  # Clocks, the memory bus and the L2 cache.
    **{41: 1, 102: 1, 115: 1},  # Unified addresses, mapped memory and pools.
}
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76


class Launched(NamedTuple):
    name: str
    device: int
    blocks: int
    in_graph: bool


class LaunchConfig(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p))


class WholeDriver(Memory, Graphs, Driver):
    """`launched` lists the kernels that have run. A fault is sticky, and shows when the host next waits."""

    def __init__(self, machine):
        Driver.__init__(self, self._simulate, version=13000)
        Memory.__init__(self)
        Graphs.__init__(self)
        self.machine = machine
        self.launched = []
        self._handles = itertools.count(0x1000, 0x10)
        self._streams, self._images, self._variables, self._faults = {}, {}, {}, {}

    def _new_handle(self, pointer):
        write(c_void_p, pointer, handle := next(self._handles))
        return handle

    def _simulate(self, kernel, **launch):
        machine, context = self.machine, self.thread.context
        if machine.hang and re.search(machine.hang, kernel.name):
            threading.Event().wait()
        if machine.abort and re.search(machine.abort, kernel.name):
            os._exit(134)
        if context in self._faults:
            return
        try:
            require(not (machine.fault and re.search(machine.fault, kernel.name)), f"{kernel.name}: a planted fault")
            ptx_simulator.launch(kernel.ptx, kernel.name, registers=kernel.registers, seed=len(self.launched), **launch)
        except Exception as fault:
            self._faults[context] = str(fault)
            print(f"The stand-in GPU has failed: {fault}", file=sys.stderr, flush=True)
        in_graph = threading.get_ident() in self.replaying
        self.launched.append(Launched(kernel.name, device_of(context), launch["grid"][0], in_graph))

    def _launch(self, handle, *launch):
        is_refused = self.machine.refuse and re.search(self.machine.refuse, self._function(handle).kernel.name)
        require(not is_refused, "a planted refusal", Error.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        return super()._launch(handle, *launch)

    def _enqueue(self, stream, work):
        reason = "not a stream of the current context"
        require(self._streams.get(stream, 0) == self.thread.context, reason, Error.CUDA_ERROR_INVALID_HANDLE)
        if stream in self.captures:
            self.graphs[self.captures[stream]][self._new_handle(None)] = work
        else:
            work()

    # Devices and contexts.

    cuInit = cuDevicePrimaryCtxSetFlags = cuDevicePrimaryCtxRelease = cuCtxEnablePeerAccess = succeeds

    def cuDeviceGetCount(self, count):
        write(c_int, count, self.machine.gpus)

    def cuDeviceGet(self, device, ordinal: c_int):
        write(c_int, device, ordinal)

    def cuDeviceGetName(self, name):
        ctypes.memmove(name, text := b"Stand-in GPU\0", len(text))

    def cuDeviceGetPCIBusId(self, name, length, device: c_int):
        ctypes.memmove(name, text := b"0000:%02x:00.0\0" % device, len(text))

    def cuDeviceGetAttribute(self, value, attribute: c_int):
        major, minor = divmod(self.machine.capability, 10)
        own = {_MULTIPROCESSORS: self.machine.multiprocessors, _MAJOR: major, _MINOR: minor}
        write(c_int, value, (_ATTRIBUTES | own).get(attribute, 0))

    def cuDeviceCanAccessPeer(self, answer):
        write(c_int, answer, 1)

    def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        write(c_uint, flags, 0)
        write(c_int, is_active, 0)

    def cuDevicePrimaryCtxRetain(self, context, device: c_int):
        write(c_void_p, context, FIRST_CONTEXT + device)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context or None

    def cuCtxGetDevice(self, device):
        write(c_int, device, device_of(self.thread.context))

    def cuCtxGetStreamPriorityRange(self, least, greatest):
        write(c_int, least, 0)
        write(c_int, greatest, -5)

    def cuCtxSynchronize(self):
        context = self.thread.context
        require(context not in self._faults, self._faults.get(context), Error.CUDA_ERROR_LAUNCH_FAILED)

    # Streams and events.

    cuStreamDestroy = cuStreamQuery = cuStreamWaitEvent = succeeds
    cuEventRecord = cuEventDestroy = succeeds
    cuEventQuery = cuEventSynchronize = cuCtxSynchronize

    def cuStreamCreate(self, stream):
        self._streams[self._new_handle(stream)] = self.thread.context

    cuStreamCreateWithPriority = cuStreamCreate

    def cuStreamGetCtx(self, stream, context):
        write(c_void_p, context, self._streams[stream])

    def cuStreamSynchronize(self, stream):
        require(stream not in self.captures, "the stream is capturing", Error.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self.cuCtxSynchronize()

    def cuEventCreate(self, event):
        self._new_handle(event)

    def cuEventElapsedTime(self, milliseconds):
        write(c_float, milliseconds, 1)

    def cuLaunchHostFunc(self, stream, function, argument):
        self._enqueue(stream, lambda: ctypes.CFUNCTYPE(None, c_void_p)(function)(argument))

    # Modules and kernels.

    cuModuleUnload = cuFuncSetCacheConfig = succeeds

    def cuModuleLoadData(self, module, image):
        require(
            not self._is_capturing(), "a module is loaded under capture", Error.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        )
        self._images[self._new_handle(module)] = modules.image_at(image)

    cuModuleLoadDataEx = cuModuleLoadFatBinary = cuModuleLoadData

    def _is_capturing(self):
        return any(self._streams[stream] == self.thread.context for stream in list(self.captures))

    def cuModuleGetFunction(self, function, module, name):
        found = modules.function_in(self._images[module], ctypes.string_at(name).decode(), self.thread.context)
        write(c_void_p, function, self._add(found))

    def cuModuleGetGlobal(self, pointer, size, module, name):
        name = ctypes.string_at(name).decode()
        if (module, name) not in self._variables:
            content = ptx.initial_bytes(self._images[module], name)
            require(content is not None, f"no variable {name}", Error.CUDA_ERROR_NOT_FOUND)
            self._allocate(ctypes.addressof(address := c_void_p()), len(content))
            ctypes.memmove(address, bytes(content), len(content))
            self._variables[module, name] = address.value, len(content)
        write(c_void_p, pointer, self._variables[module, name][0])
        write(c_size_t, size, self._variables[module, name][1])

    def cuFuncGetAttribute(self, value):
        write(c_int, value, 0)

    def cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(self, blocks):
        write(c_int, blocks, 1)

    def cuLaunchKernelEx(self, config, function, arguments):
        config = LaunchConfig.from_address(config)
        work = self._launch(function, tuple(config.grid), tuple(config.block), config.shared_bytes, arguments)
        self._enqueue(config.stream, work)
