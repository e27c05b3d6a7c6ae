"""A CUDA driver, a tensor library and an XLA that only record what is ordered after what."""

import itertools
import types

import networkx as nx
import numpy as np

XLA_READY, LIBRARY_CURRENT, CALLER = 50, 60, 70


class Cuda:
    """Stands in for libcuda. Work is a node of `order`; nothing ever runs, so only an edge can order two pieces."""

    def __init__(self):
        self.order = nx.DiGraph()
        self.tails = {}
        self.events = {}
        self.finished = set()
        self.synchronized = []
        self.copies = []
        self.depth = 0
        self._numbers = itertools.count(1)

    def enqueue(self, stream, name=None, after=()):
        name = name or f"step {next(self._numbers)}"
        self.order.add_node(name)
        # What is queued after the host has waited follows what it waited for.
        earlier = [self.tails.get(stream), *after, *self.finished]
        self.order.add_edges_from((each, name) for each in earlier if each)
        self.tails[stream] = name
        return name

    def precedes(self, first, second):
        return nx.has_path(self.order, first, second)

    def finish(self, work):
        self.finished |= {work, *nx.ancestors(self.order, work)}

    def __getattr__(self, name):
        call = getattr(type(self), f"_{name}")  # any other call of the driver fails the test

        def checked(*arguments):
            assert self.depth or name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2")
            return call(self, *(getattr(each, "value", each) for each in arguments)) or 0

        return checked

    def _cuInit(self, *arguments):
        pass

    _cuDeviceGet = _cuDevicePrimaryCtxRetain = _cuInit

    def _cuCtxPushCurrent_v2(self, context):
        self.depth += 1

    def _cuCtxPopCurrent_v2(self, context):
        self.depth -= 1

    def _cuEventCreate(self, event, flags):
        event.contents.value = next(self._numbers)

    def _cuEventRecord(self, event, stream):
        self.events[event] = self.enqueue(stream)

    def _cuStreamWaitEvent(self, stream, event, flags):
        self.enqueue(stream, after=[self.events[event]])

    def _cuEventQuery(self, event):
        return 0 if self.events[event] in self.finished else 600

    def _cuEventSynchronize(self, event):
        self.finish(self.events[event])

    def _cuEventDestroy_v2(self, event):
        del self.events[event]

    def _cuStreamSynchronize(self, stream):
        self.synchronized.append(stream)
        self.finish(self.enqueue(stream))

    def _cuMemcpyDtoDAsync_v2(self, destination, source, size, stream):
        self.copies.append((destination, source, size, self.enqueue(stream)))


class Tensor:
    """Another library's GPU tensor."""

    dtype = np.dtype(np.float32)

    def __init__(self, cuda, shape=(2, 3), address=4096, strides=None, made_by=None):
        self.cuda, self.shape, self.made_by = cuda, shape, made_by
        self.__cuda_array_interface__ = {"data": (address, False), "shape": shape, "typestr": "<f4", "strides": strides}

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        self.cuda.enqueue(stream, after=[self.cuda.enqueue(LIBRARY_CURRENT)])
        return self

    def copy(self, order):
        return Tensor(self.cuda, self.shape, 8192, made_by=self.cuda.enqueue(LIBRARY_CURRENT))


class Array:
    """A JAX array on a GPU, which is ready after `made_by`."""

    dtype, shape, size, nbytes = np.dtype(np.float32), (2, 3), 6, 24

    def __init__(self, cuda, made_by, source=None):
        self.cuda, self.made_by, self.source = cuda, made_by, source

    def __dlpack__(self, *, stream):
        self.cuda.enqueue(stream, after=[self.made_by])

    def addressable_data(self, index):
        return self

    def block_until_ready(self):
        self.cuda.finish(self.made_by)

    def unsafe_buffer_pointer(self):
        return 512


def from_dlpack(cuda, tensor, device):
    source = tensor.__dlpack__(stream=XLA_READY)
    return Array(cuda, cuda.enqueue(XLA_READY), source)


GPU = types.SimpleNamespace(platform="gpu", local_hardware_id=0)
