"""CUDA memory through DLPack: CuPy's on a real GPU, and otherwise the stand-in driver's, which is the host's."""

import ctypes
import importlib.util
import os

import numpy as np
import pytest
import tutti_ccl
from jobs import ranks, skip

HAS_CUPY = importlib.util.find_spec("cupy") is not None


def driver():
    if HAS_CUPY:
        return {"CUPY_ACCELERATORS": ""}
    if "STAND_IN" not in os.environ:
        skip("gpu", "there is neither CuPy nor the stand-in")
    return dict.fromkeys(["LD_LIBRARY_PATH", "XDG_CACHE_HOME"], os.environ["STAND_IN"])


class StandInArray:
    def __init__(self, values):
        self.values = np.array(values)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **terms):
        capsule, pointer = self.values.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        # In a DLTensor, the device's type follows the data's address.
        ctypes.c_int.from_address(pointer(capsule, b"dltensor") + 8).value = 2
        return capsule

    def get(self):
        return self.values


def on_gpu(values):
    return importlib.import_module("cupy").asarray(values) if HAS_CUPY else StandInArray(values)


@ranks(3, environment=driver)
def test_calls_on_device_memory(comm):
    me, base = comm.rank, np.arange(3000, dtype=np.int32)
    comm.allreduce(data := on_gpu(base + me))
    assert (data.get() == 3 * base + 3).all()

    # Calls on the host and on the GPU keep one order.
    blocks, host = [on_gpu(base[:rank]) for rank in range(3)], np.ones(2)
    requests = [comm.nonblocking.allgather(on_gpu(base[:me] + me), out=blocks), comm.nonblocking.allreduce(host)]
    enqueued = comm.on_stream(0).nonblocking.allreduce(data)
    comm.on_stream(0).allreduce(data)
    comm.alltoall(data, out=(swapped := on_gpu(base)))
    [request.wait() for request in [*requests, enqueued]]
    assert enqueued.done() and (host == 3).all() and [block.get().tolist() for block in blocks] == [[], [1], [2, 3]]
    assert (swapped.get() == np.tile(27 * base[1000 * me :][:1000] + 27, 3)).all()

    receive = comm.nonblocking.recv(data, (me - 1) % 3)
    comm.send(on_gpu(base * me), (me + 1) % 3)
    assert receive.wait() == ((me - 1) % 3, 3000) and (data.get() == base * ((me - 1) % 3)).all()

    if HAS_CUPY:
        shared = tutti_ccl.zeros(comm, (4, 1 << 18), "int32", gpu=0)
        shared += me
        comm.allreduce(shared)
        assert (shared.get() == 3).all()

    comm.barrier()
    with pytest.raises(tutti_ccl.MismatchError, match="a collective on the GPU"):
        comm.allreduce(data if me else base)


@ranks(2, environment=driver)
def test_a_join_on_the_gpu(comm):
    import pyarrow as pa

    left, right = (pa.table({"key": np.arange(0, 3000, step)[comm.rank :: 2]}) for step in (3, 5))
    keys = tutti_ccl.collect(comm, tutti_ccl.join(comm, left, right, "key", device="cuda"))["key"].to_pylist()
    assert sorted(keys) == ([] if comm.rank else list(range(0, 3000, 15)))
