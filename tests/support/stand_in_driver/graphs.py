"""The driver's graphs. A node has its own copy of its parameters, so one that is not updated gives stale results."""

import ctypes
import functools
import threading
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

from support.stand_in_driver.companions import succeeds
from support.stand_in_driver.driver import require
from support.stand_in_driver.libraries import read, write
from support.stand_in_driver.memory import fill

KERNEL, MEMCPY, MEMSET, CHILD, EMPTY = 0, 1, 2, 4, 5  # Values of CUgraphNodeType.
MOVE = 1  # Of CUgraphChildGraphNodeOwnership.


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3)),
        *(("shared_bytes", c_uint), ("arguments", c_void_p)),
    )


class Moved(dict):
    """A child graph that its parent has taken over. Unlike a clone's, its nodes can still be named and updated."""

    def __call__(self):
        _run_all(self.values())


def _copied(nodes):
    return Moved({node: _copied(work) if isinstance(work, Moved) else work for node, work in dict(nodes).items()})


def _holder_of(node, nodes):
    inner = (_holder_of(node, work) for work in nodes.values() if isinstance(work, Moved))
    return nodes if node in nodes else next(filter(None, inner), None)


class Graphs:
    """A part of `WholeDriver`. A graph maps its nodes to their work, in the order of adding, which suits any edges."""

    def __init__(self):
        self.graphs, self._kinds = {}, {}
        self.captures = {}  # From a stream to the graph that it records into.
        self.replaying = set()  # Threads.

    def _new_graph(self, handle, nodes=()):
        self.graphs[number := self._new_handle(handle)] = _copied(nodes)
        return number

    def _work_of(self, kind, description):
        if kind == KERNEL:
            node = KernelNode.from_address(description)
            return self._launch(node.function, tuple(node.grid), tuple(node.block), node.shared_bytes, node.arguments)
        if kind == MEMCPY:  # CUDA_MEMCPY3D, of one row.
            words = read(c_uint64, description, 25)
            return functools.partial(ctypes.memmove, words[17], words[6], words[22])
        if kind == MEMSET:
            address, _, _, count = read(c_uint64, description, 4)
            return functools.partial(fill, address, *read(c_uint, description + 16, 2), count)
        require(kind in (CHILD, EMPTY), f"graph nodes of type {kind} are not modelled")
        return functools.partial(_run_all, list(self.graphs[description].values()) if kind == CHILD else [])

    def _add_node(self, kind, node, graph, description):
        node = self._new_handle(node)
        self.graphs[graph][node], self._kinds[node] = self._work_of(kind, description), kind

    def _set_node(self, kind, executable, node, description):
        require(holder := _holder_of(node, self.graphs[executable]), "not a node of this graph")
        holder[node] = self._work_of(kind, description)

    def cuGraphCreate(self, graph):
        self._new_graph(graph)

    def cuGraphInstantiateWithFlags(self, executable, graph):
        self._new_graph(executable, self.graphs[graph])

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy
    cuGraphKernelNodeSetAttribute = cuDeviceGraphMemTrim = succeeds

    def cuGraphAddKernelNode(self, node, graph, dependencies, count, description):
        self._add_node(KERNEL, node, graph, description)

    def cuGraphAddMemcpyNode(self, node, graph, dependencies, count, description):
        self._add_node(MEMCPY, node, graph, description)

    def cuGraphAddMemsetNode(self, node, graph, dependencies, count, description):
        self._add_node(MEMSET, node, graph, description)

    def cuGraphAddChildGraphNode(self, node, graph, dependencies, count, child):
        self._add_node(CHILD, node, graph, child)

    def cuGraphAddEmptyNode(self, node, graph):
        self._add_node(EMPTY, node, graph, None)

    def cuGraphAddNode(self, node, graph, dependencies, edges, count, description):
        kind, description = read(c_int, description), description + 16
        self._add_node(kind, node, graph, read(c_void_p, description) if kind == CHILD else description)
        if kind == CHILD and read(c_int, description + 8) == MOVE:
            self.graphs[graph][read(c_void_p, node)] = self.graphs[read(c_void_p, description)]

    def cuGraphExecKernelNodeSetParams(self, executable, node, description):
        self._set_node(KERNEL, executable, node, description)

    def cuGraphExecMemcpyNodeSetParams(self, executable, node, description):
        self._set_node(MEMCPY, executable, node, description)

    def cuGraphExecMemsetNodeSetParams(self, executable, node, description):
        self._set_node(MEMSET, executable, node, description)

    def cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        self._set_node(CHILD, executable, node, child)

    def cuGraphGetNodes(self, graph, nodes, count):
        found = list(self.graphs[graph])
        for at, node in enumerate(found[: read(c_size_t, count)] if nodes else []):
            write(c_void_p, nodes + 8 * at, node)
        write(c_size_t, count, len(found))

    cuGraphGetRootNodes = cuGraphGetNodes

    def cuGraphNodeGetType(self, node, kind):
        write(c_int, kind, self._kinds.get(node, KERNEL))

    def cuGraphLaunch(self, executable, stream):
        def replay(works):
            self.replaying.add(threading.get_ident())
            try:
                _run_all(works)
            finally:
                self.replaying.remove(threading.get_ident())

        self._enqueue(stream, functools.partial(replay, list(self.graphs[executable].values())))

    def cuStreamBeginCapture(self, stream):
        self.captures[stream] = self._new_graph(None)

    def cuStreamBeginCaptureToGraph(self, stream, graph):
        self.captures[stream] = graph

    def cuStreamEndCapture(self, stream, graph):
        write(c_void_p, graph, self.captures.pop(stream))

    def cuStreamIsCapturing(self, stream, status):
        write(c_int, status, stream in self.captures)


def _run_all(works):
    for work in works:
        work()
