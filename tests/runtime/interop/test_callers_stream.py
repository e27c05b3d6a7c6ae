import contextlib
import functools
import gc
import types
import weakref

import jax
import numpy as np
import pytest

import suture
from suture.runtime.interop import callers_stream as streams
from suture.runtime.interop import foreign
from suture.runtime.interop.callers_stream import Ordering
from suture.runtime.interop.cuda_driver import Driver
from tests.runtime.interop import fakes
from tests.runtime.interop.fakes import CALLER, GPU, Tensor
from tests.support import normal, parse

DOUBLE = "g (float[2,3] x) => (float[2,3] y) { y = Add(x, x) }"


@pytest.fixture
def cuda(monkeypatch):
    cuda = fakes.Cuda()
    xla = types.SimpleNamespace(**vars(jax))
    xla.Array, xla.dlpack = fakes.Array, types.SimpleNamespace(from_dlpack=functools.partial(fakes.from_dlpack, cuda))
    monkeypatch.setattr(streams, "jax", xla)
    monkeypatch.setattr(foreign, "jax", xla)
    monkeypatch.setattr(streams, "driver_for", lambda ordinal: Driver(ordinal, cuda))
    return cuda


def model(inputs):
    x = inputs["x"]
    return {"y": fakes.Array(x.cuda, x.cuda.enqueue("compute", after=[x.made_by]), x.source)}


@pytest.mark.parametrize(
    "stream",
    [
        CALLER,
        types.SimpleNamespace(cuda_stream=CALLER),
        types.SimpleNamespace(ptr=CALLER),
        types.SimpleNamespace(__cuda_stream__=lambda: (0, CALLER)),
    ],
    ids=["handle", "torch", "cupy", "protocol"],
)
def test_a_run_lies_between_earlier_and_later_work_without_the_host_waiting(cuda, stream):
    cuda.enqueue(CALLER, "fill")
    ordering, x = Ordering(GPU, stream), Tensor(cuda)
    y = ordering.run(model, {"x": x})["y"]
    cuda.enqueue(CALLER, "read")
    assert cuda.precedes("fill", y.made_by) and cuda.precedes(y.made_by, "read")
    assert not cuda.finished
    assert y.source is x


def test_a_call_overrides_the_sessions_stream_and_zero_is_the_default_stream(cuda):
    cuda.enqueue(CALLER, "other work")
    cuda.enqueue(foreign.DEFAULT_STREAM, "fill")
    y = Ordering(GPU, CALLER).run(model, {"x": Tensor(cuda)}, stream=0)["y"]
    assert cuda.precedes("fill", y.made_by) and not cuda.precedes("other work", y.made_by)


def test_without_a_stream_a_borrowed_input_is_free_when_the_call_returns(cuda):
    cuda.enqueue(fakes.LIBRARY_CURRENT, "fill")
    y = Ordering(GPU).run(model, {"x": Tensor(cuda)})["y"]
    assert cuda.precedes("fill", y.made_by) and y.made_by in cuda.finished


@pytest.mark.parametrize("layout", [{"strides": (4, 8)}, {"strides": (0, 4)}, {"address": 4100}])
def test_a_layout_that_xla_cannot_read_is_copied_after_it_is_filled(cuda, layout):
    cuda.enqueue(CALLER, "fill")
    y = Ordering(GPU, CALLER).run(model, {"x": Tensor(cuda, **layout)})["y"]
    assert cuda.precedes("fill", y.source.made_by) and cuda.precedes(y.source.made_by, y.made_by)
    assert cuda.synchronized == [CALLER]


def test_results_are_copied_into_the_callers_buffer_on_its_stream(cuda):
    cuda.enqueue(CALLER, "last use")
    ordering = Ordering(GPU, CALLER)
    y = ordering.run(model, {"x": Tensor(cuda)}, out={"y": Tensor(cuda, address=1024)})["y"]
    cuda.enqueue(CALLER, "read")
    ((*arguments, copy),) = cuda.copies
    assert arguments == [1024, 512, 24]
    assert cuda.precedes("last use", copy) and cuda.precedes(y.made_by, copy) and cuda.precedes(copy, "read")
    assert not cuda.finished


@pytest.mark.parametrize("layout", [{"shape": (3, 2)}, {"strides": (4, 8)}])
def test_a_buffer_that_does_not_fit_is_not_written(cuda, layout):
    with pytest.raises(suture.SutureError, match=r"out\['y'\]"):
        Ordering(GPU, CALLER).run(model, {"x": Tensor(cuda)}, out={"y": Tensor(cuda, **layout)})
    assert not cuda.copies


def test_memory_is_held_while_the_stream_may_use_it_and_no_longer(cuda):
    ordering = Ordering(GPU, CALLER)
    first = weakref.ref(ordering.run(model, {"x": Tensor(cuda)})["y"])
    cuda.finish(cuda.enqueue(CALLER))
    cuda.enqueue(CALLER, "a slow read of the first result")
    ordering.run(model, {"x": Tensor(cuda)})
    gc.collect()
    assert first() is not None
    for _ in range(20):
        cuda.finish(cuda.enqueue(CALLER))
        ordering.run(model, {"x": Tensor(cuda)})
    assert first() is None
    assert len(cuda.events) <= 2
    del ordering
    assert not cuda.events


@pytest.mark.parametrize("stream", ["main", -1, True, 1.5])
def test_what_is_not_a_stream_is_refused(stream):
    with pytest.raises(suture.SutureError, match="must be a PyTorch or CuPy stream"):
        Ordering(GPU, stream)


def test_a_stream_without_a_gpu_is_an_error():
    with pytest.raises(suture.SutureError, match="stream= needs a GPU"):
        suture.compile(parse(DOUBLE), device="cpu", stream=0)
    with pytest.raises(suture.SutureError, match="stream= needs a GPU"):
        suture.compile(parse(DOUBLE), device="cpu")({"x": normal(2, 3)}, stream=0)


def test_results_are_written_into_host_arrays():
    session, x, y = suture.compile(parse(DOUBLE)), normal(2, 3), np.zeros((3, 2), np.float32).T
    session({"x": x}, out={"y": y})
    np.testing.assert_array_equal(y, x + x)
    for out, message in [
        ({"z": y}, "no output 'z'"),
        ({"y": y.astype(np.float64)}, r"expected float32\[2, 3\], found float64"),
        ({"y": np.broadcast_to(y, (2, 3))}, "writable"),
        ({"y": [0]}, "found list"),
    ]:
        with pytest.raises(suture.SutureError, match=message):
            session({"x": x}, out=out)


@pytest.mark.slow
def test_results_are_written_into_a_bfloat16_tensor_of_pytorch():
    torch = pytest.importorskip("torch")
    session, y = suture.compile(parse(DOUBLE.replace("float", "bfloat16"))), torch.zeros(2, 3, dtype=torch.bfloat16)
    session({"x": torch.full_like(y, 1.5)}, out={"y": y})
    assert y.tolist() == [[3.0] * 3] * 2


@pytest.mark.slow
def test_a_tensor_on_a_second_gpu_is_exported_while_that_gpu_is_current(cuda, monkeypatch):
    torch, current = pytest.importorskip("torch"), []

    @contextlib.contextmanager
    def switched(device):
        current.append(device.index)
        yield
        current.pop()

    class OnSecond(Tensor):
        device = torch.device("cuda:1")

        def __dlpack__(self, *, stream):
            self.exported_on = list(current)
            return super().__dlpack__(stream=stream)

    monkeypatch.setattr(torch.cuda, "device", switched)
    x, y = OnSecond(cuda), OnSecond(cuda, address=1024)
    Ordering(GPU, CALLER).run(model, {"x": x}, out={"y": y})
    assert x.exported_on == y.exported_on == [1] and not current
