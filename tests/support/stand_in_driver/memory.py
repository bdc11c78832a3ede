"""The driver's memory, which is the host's. Each allocation starts as NaN, and the simulator knows its bounds."""

import bisect
import ctypes
import mmap
import threading
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from support.stand_in_driver.companions import succeeds
from support.stand_in_driver.driver import FIRST_CONTEXT, device_of
from support.stand_in_driver.libraries import read, write

TOTAL_BYTES = 80 << 30
GRANULE = 2 << 20  # Of mapped memory, as on an H100.
_POISONED_BYTES = 64 << 20  # The rest of a larger allocation stays untouched, and so costs nothing.
_CONTEXT, _TYPE, _ORDINAL, _START, _SIZE = 1, 2, 9, 11, 12  # Values of CUpointer_attribute.
_HOST, _DEVICE = 1, 2


class Memory:
    """A part of `WholeDriver`."""

    def __init__(self):
        self._arrays, self._owners = {}, {}  # By address.
        self._arrays_lock = threading.Lock()

    def _allocate(self, pointer, size, alignment=256, kind=_DEVICE):
        arena = np.frombuffer(mmap.mmap(-1, size + 2 * alignment, mmap.MAP_PRIVATE), np.uint8)
        array = arena[-arena.ctypes.data % alignment :][:size]
        array[:_POISONED_BYTES] = 0xFF
        with self._arrays_lock:
            self._arrays[array.ctypes.data] = array
            self._owners[array.ctypes.data] = self.thread.context or FIRST_CONTEXT, kind
        write(c_void_p, pointer, array.ctypes.data)

    def _free(self, address):
        with self._arrays_lock:
            del self._arrays[address], self._owners[address]

    def _memory_for(self, parameters):
        """The allocations that the parameters point into."""
        words = np.frombuffer(parameters, np.uint64, len(parameters) // 8).tolist()
        with self._arrays_lock:
            starts = sorted(self._arrays)
            below = {word: starts[at - 1] for word in words if (at := bisect.bisect(starts, word))}
            reached = {start for word, start in below.items() if word < start + self._arrays[start].size}
            return [self._arrays[start] for start in sorted(reached)]

    def cuMemAlloc(self, pointer, size):
        self._allocate(pointer, size)

    def cuMemHostAlloc(self, pointer, size):
        self._allocate(pointer, size, kind=_HOST)

    def cuMemAddressReserve(self, pointer, size):
        self._allocate(pointer, size, GRANULE)

    def cuMemFree(self, address):
        self._free(address)

    cuMemAllocAsync = cuMemAllocFromPoolAsync = cuMemAlloc
    cuMemFreeHost = cuMemFreeAsync = cuMemAddressFree = cuMemFree

    def cuMemGetAllocationGranularity(self, granule):
        write(c_size_t, granule, GRANULE)

    def cuMemCreate(self, handle):
        write(c_uint64, handle, 1)

    def cuDeviceGetDefaultMemPool(self, pool):
        write(c_void_p, pool, 1)

    def cuMemPoolGetAttribute(self, pool, attribute, value):
        write(c_uint64, value, 0)

    cuMemPoolCreate = cuDeviceGetDefaultMemPool
    cuMemMap = cuMemUnmap = cuMemRelease = cuMemSetAccess = succeeds
    cuMemPoolSetAttribute = cuMemPoolSetAccess = cuMemPoolDestroy = succeeds

    def cuMemGetInfo(self, free, total):
        write(c_size_t, free, TOTAL_BYTES)
        write(c_size_t, total, TOTAL_BYTES)

    def cuDeviceTotalMem(self, total):
        write(c_size_t, total, TOTAL_BYTES)

    def cuPointerGetAttribute(self, result, attribute: c_int, address):
        """What is not known here is 0, as all is of memory that the driver did not allocate."""
        answers = {}
        for array in self._memory_for(address.to_bytes(8, "little")):
            context, kind = self._owners[start := array.ctypes.data]
            answers = {_CONTEXT: context, _TYPE: kind, _ORDINAL: device_of(context), _START: start, _SIZE: array.size}
        write(c_uint64 if attribute in (_CONTEXT, _START, _SIZE) else c_uint, result, answers.get(attribute, 0))

    def cuPointerGetAttributes(self, count: c_uint, attributes, results, address):
        for attribute, result in zip(read(c_int, attributes, count), read(c_void_p, results, count), strict=True):
            self.cuPointerGetAttribute(result, attribute, address)

    def cuMemcpyAsync(self, target, source, size, stream):
        self._enqueue(stream, lambda: ctypes.memmove(target, source, size))

    cuMemcpyHtoDAsync = cuMemcpyDtoDAsync = cuMemcpyAsync

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.cuCtxSynchronize()
        self.cuMemcpyAsync(target, source, size, stream)

    def cuMemcpyPeerAsync(self, target, target_context, source, source_context, size, stream):
        self.cuMemcpyAsync(target, source, size, stream)

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuMemsetD32Async(self, address, value: c_uint, count, stream):
        self._enqueue(stream, lambda: fill(address, value, 4, count))


def fill(address, value, item_bytes, count):
    ctypes.memmove(address, value.to_bytes(4, "little")[:item_bytes] * count, item_bytes * count)
