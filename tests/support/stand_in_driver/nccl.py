"""NCCL within one process. Each device has a thread of XLA's, so a receive can simply wait for its message."""

import collections
import ctypes
import functools
import itertools
import queue
import threading
from ctypes import c_int, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from support.stand_in_driver.companions import succeeds
from support.stand_in_driver.libraries import read, write

# By the values of ncclDataType_t and ncclRedOp_t.
_DTYPES = [np.dtype(each) for each in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", bfloat16)]
_REDUCTIONS = (np.add, np.multiply, np.maximum, np.minimum)


class Communicator(NamedTuple):
    clique: int
    size: int
    rank: int


class Nccl:
    def __init__(self):
        self._numbers = itertools.count(1)
        self._communicators = {}
        self._mail = {}  # A queue for each (clique, sender, receiver).
        self._depths = collections.Counter()  # Of each thread's open groups.
        self._deferred = collections.defaultdict(list)  # The receives in them.

    def _post(self, sender, clique, receiver):
        return self._mail.setdefault((clique, sender, receiver), queue.SimpleQueue())

    def _exchange(self, handle, sent, sources, target, combine):
        """Sends `sent[peer]` at once. When the group ends, `target` gets what `combine` makes of the sources' parts."""
        clique, _, rank = self._communicators[handle]
        for peer, part in sent.items():
            self._post(rank, clique, peer).put(part.copy())

        def receive():
            result = combine([self._post(peer, clique, rank).get() for peer in sources]).tobytes()
            ctypes.memmove(target, result, len(result))

        self.ncclGroupStart()
        self._deferred[threading.get_ident()] += [receive] * bool(sources)
        self.ncclGroupEnd()

    def _all_to_all(self, handle, parts_for, target, combine):
        size = self._communicators[handle].size
        self._exchange(handle, dict(enumerate(parts_for(size))), range(size), target, combine)

    def ncclGroupStart(self):
        self._depths[threading.get_ident()] += 1

    def ncclGroupEnd(self):
        thread = threading.get_ident()
        self._depths[thread] -= 1
        for receive in [] if self._depths[thread] else self._deferred.pop(thread, []):
            receive()

    def ncclGetVersion(self, version):
        write(c_int, version, 22809)

    def ncclGetUniqueId(self, identity):
        ctypes.memset(identity, 0, 128)
        write(c_uint64, identity, next(self._numbers))

    def ncclCommInitRankConfig(self, handle, size: c_int, rank: c_int, config, _r8, _r9, clique):
        """The identity is passed by value, so on x86-64 it lies on the stack, after the six registers."""
        self._communicators[number := next(self._numbers)] = Communicator(clique, size, rank)
        write(c_void_p, handle, number)

    def ncclCommInitRankScalable(self, handle, size: c_int, rank: c_int, count, identities):
        self.ncclCommInitRankConfig(handle, size, rank, None, None, None, read(c_uint64, identities))

    def ncclCommCount(self, handle, size):
        write(c_int, size, self._communicators[handle].size)

    def ncclCommUserRank(self, handle, rank):
        write(c_int, rank, self._communicators[handle].rank)

    def ncclCommGetAsyncError(self, handle, error):
        write(c_int, error, 0)

    ncclCommAbort = ncclCommDestroy = ncclCommFinalize = ncclCommQueryProperties = succeeds

    def ncclSend(self, source, count, dtype: c_int, peer: c_int, handle):
        self._exchange(handle, {peer: _array(source, count, dtype)}, [], None, None)

    def ncclRecv(self, target, count, dtype, peer: c_int, handle):
        self._exchange(handle, {}, [peer], target, np.concatenate)

    def ncclAllGather(self, source, target, count, dtype: c_int, handle):
        self._all_to_all(handle, lambda size: [_array(source, count, dtype)] * size, target, np.concatenate)

    def ncclAllReduce(self, source, target, count, dtype: c_int, reduction: c_int, handle):
        self._all_to_all(handle, lambda size: [_array(source, count, dtype)] * size, target, _reducer(reduction))

    def ncclReduceScatter(self, source, target, count, dtype: c_int, reduction: c_int, handle):
        def parts_for(size):
            return np.split(_array(source, size * count, dtype), size)

        self._all_to_all(handle, parts_for, target, _reducer(reduction))


def _array(address, count, dtype):
    return np.frombuffer(ctypes.string_at(address, count * _DTYPES[dtype].itemsize), _DTYPES[dtype])


def _reducer(reduction):
    return functools.partial(functools.reduce, _REDUCTIONS[reduction])
