"""torch.distributed's calls as Tutti's."""

# PyTorch's stubs describe its C++ class, whose overloads and constructor are not those of a Python back end.
# mypy: disable-error-code="override, assignment, call-arg"

import math
import os
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from tutti_ccl._errors import InvalidError
from tutti_ccl._native import Communicator
from tutti_ccl.torch._call import Call
from tutti_ccl.torch._order import Unfinished
from tutti_ccl.torch._work import Batch, Work

NAME = "tutti"
Tensors = Sequence[Tensor]

_CPU = torch.device("cpu")
_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
# By hash, which is the fastest thing to get from an operator.
_OPERATORS: dict[int, Any] = {hash(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _NAMES.items()}
_PREMUL_SUM = hash(dist.ReduceOp.PREMUL_SUM)


def _reduction(opts: Any) -> tuple[Any, Tensor | float | None]:
    """The operator's name, and the factor of a PREMUL_SUM. `opts` may be options, an operator or None."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    key = hash(op)
    return _OPERATORS[key], op.__getstate__()[1] if key == _PREMUL_SUM else None


def _scaled(call: Call, tensors: Tensors, factor: Tensor | float | None) -> Tensors:
    if factor is None:
        return tensors
    if not all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        raise InvalidError(f"PREMUL_SUM needs floats, not {tensors[0].dtype}")
    if call.earlier:
        call.earlier.wait_for_writers(tensors, only_copies=False)
    scalar = factor.reshape(()) if isinstance(factor, Tensor) else factor
    return [(tensor.detach() * scalar).to(tensor.dtype) for tensor in tensors]


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(listed: Sequence[Any]) -> Any:
    """The tensor, or the list of them, that most calls pass in a list of one."""
    if len(listed) != 1:
        raise InvalidError(f"a rank passes one tensor to this call, not {len(listed)}")
    return listed[0]


def _listed(tensors: Any) -> Tensors:
    """Programs that call the group themselves may pass a bare tensor."""
    return tensors if isinstance(tensors, (list, tuple)) else [tensors]


class ProcessGroup(dist.ProcessGroup):
    """A group of ranks, which PyTorch makes for `init_process_group("tutti")` and for `new_group`."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        # An earlier attempt of an elastic job may have left entries behind.
        own = PrefixStore(f"{NAME}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.comm = Communicator.join(rank, size, store=own, timeout=timeout.total_seconds())
        self._store, self._name, self._description = store, "", ""
        self._batch: Batch | None = None
        self._gpu: torch.device | None = None
        self._rank, self._size = rank, size
        self._unfinished = Unfinished()
        # For all blocking calls on the CPU, to which making one each would add a third.
        self._over = Work(Call(self.comm, None, False, None))

    def _call(self, opts: Any, tensors: Tensors, is_message: bool = False) -> Call:
        stream = None
        if tensors and tensors[0].is_cuda:
            self._gpu = tensors[0].device
            stream = torch.cuda.current_stream(self._gpu)
        is_async = getattr(opts, "asyncOp", True)
        if self._unfinished and not is_message:
            self._unfinished.tidy(not is_async)
        return Call(self.comm, stream, is_async, None if is_message else self._unfinished)

    def _work(self, call: Call) -> Work:
        if not call.is_async and call.stream is None and not call.detours:
            return self._over
        work = Work(call)
        if self._batch is not None:
            self._batch.parts.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, (op, factor) = _listed(tensors), _reduction(opts if op is None else op)
        with self._call(opts, tensors) as call:
            if tensors and tensors[0].is_sparse:
                self._sum_sparse(call, _only(_scaled(call, tensors, factor)), tensors[0], op)
            elif factor is None:
                for tensor in call.write(tensors):
                    call.requests.append(call.calls.allreduce(tensor, op))
            else:
                for tensor, out in zip(call.read(_scaled(call, tensors, factor)), call.write(tensors), strict=True):
                    call.requests.append(call.calls.allreduce(tensor, op, out=out))
        return self._work(call)

    allreduce_coalesced = allreduce

    def _sum_sparse(self, call: Call, addend: Tensor, result: Tensor, op: str) -> None:
        """Blocks, because the result's size must be known to make room for it."""
        if op != "sum":
            raise InvalidError(f"there is no {op} of sparse tensors, only a sum")
        addend = addend.detach().coalesce()
        entries = torch.empty(self._size, dtype=torch.int64)
        self.comm.allgather(torch.tensor([addend._nnz()]), out=entries)
        calls = self.comm.on_stream(call.stream.cuda_stream) if call.stream else self.comm

        def gathered(rows: Tensor) -> Tensor:
            everyones = rows.new_empty((int(entries.sum()), *rows.shape[1:]))
            calls.allgather(rows.contiguous(), out=everyones, counts=(entries * math.prod(rows.shape[1:])).tolist())
            return everyones

        indices, values = gathered(addend.indices().T).T, gathered(addend.values())
        with torch.no_grad():
            result.copy_(torch.sparse_coo_tensor(indices, values, addend.shape, check_invariants=True).coalesce())
        call.outputs.append(result)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int | None = None) -> Work:
        root = _root(opts) if root is None else root
        op, factor = _reduction(opts if hasattr(opts, "reduceOp") else op)
        with self._call(opts, tensors := _listed(tensors)) as call:
            tensor = _only(call.read(_scaled(call, tensors, factor)))
            out = _only(call.write(tensors) if root == self._rank else call.keep(tensors))
            call.requests.append(call.calls.reduce(tensor, op, root, out=out))
        return self._work(call)

    def broadcast(self, tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        root = _root(opts) if root is None else root
        with self._call(opts, tensors := _listed(tensors)) as call:
            tensor = _only(call.keep(tensors) if root == self._rank else call.write(tensors))
            call.requests.append(call.calls.broadcast(tensor, root))
        return self._work(call)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        with self._call(opts, inputs) as call:
            call.requests.append(call.calls.allgather(_only(call.read(inputs)), out=call.write(_only(outputs))))
        return self._work(call)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        with self._call(opts, inputs) as call:
            for tensor, blocks in zip(call.read(inputs), zip(*outputs, strict=True), strict=True):
                call.requests.append(call.calls.allgather(tensor, out=call.write(blocks)))
        return self._work(call)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._call(opts, inputs) as call:
            for tensor, out in zip(call.read(inputs), call.write(outputs), strict=True):
                call.requests.append(call.calls.allgather(tensor, out=out))
        return self._work(call)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        with self._call(opts, outputs) as call:
            blocks = call.read(_scaled(call, _only(inputs), factor))
            call.requests.append(call.calls.reduce_scatter(blocks, op, out=_only(call.write(outputs))))
        return self._work(call)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        with self._call(opts, inputs) as call:
            for tensor, out in zip(call.read(_scaled(call, inputs, factor)), call.write(outputs), strict=True):
                call.requests.append(call.calls.reduce_scatter(tensor, op, out=out))
        return self._work(call)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        with self._call(opts, [tensor]) as call:
            sent, received = self._counts(tensor, input_rows), self._counts(output, output_rows)
            [tensor], [out] = call.read([tensor]), call.write([output])
            call.requests.append(call.calls.alltoall(tensor, out=out, counts=sent, out_counts=received))
        return self._work(call)

    def _counts(self, whole: Tensor, rows: Sequence[int] | None) -> list[int]:
        if rows:
            width = math.prod(whole.shape[1:])
            return [part * width for part in rows]
        if whole.size(0) % self._size:
            raise InvalidError(f"all_to_all cannot cut {whole.size(0)} rows into {self._size} equal blocks")
        return [whole.numel() // self._size] * self._size

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._call(opts, inputs) as call:
            call.requests.append(call.calls.alltoall(call.read(inputs), out=call.write(outputs)))
        return self._work(call)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        with self._call(opts, inputs) as call:
            blocks = call.write(_only(outputs)) if outputs else []
            call.requests.append(call.calls.gather(_only(call.read(inputs)), _root(opts), out=blocks))
        return self._work(call)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        with self._call(opts, outputs) as call:
            blocks = call.read(_only(inputs)) if inputs else []
            call.requests.append(call.calls.scatter(blocks, _root(opts), out=_only(call.write(outputs))))
        return self._work(call)

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, a rank that uses a GPU arrives when its stream has."""
        if self._gpu is not None:
            torch.cuda.current_stream(self._gpu).synchronize()
            self.comm.check()
        has_deadline = getattr(opts, "timeout", timedelta()) > timedelta()
        with self._call(None if has_deadline else opts, []) as call:
            call.requests.append(call.calls.barrier())
            if has_deadline and not opts.asyncOp:
                call.requests[0].wait(opts.timeout.total_seconds())
        return self._work(call)

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> Work:
        with self._call(None, tensors, is_message=True) as call:
            call.requests.append(call.calls.send(_only(call.read(tensors)), to, tag))
        return self._work(call)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Work:
        with self._call(None, tensors, is_message=True) as call:
            call.requests.append(call.calls.recv(_only(call.write(tensors)), source, tag))
        return self._work(call)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Batch()

    def _end_coalescing(self, device: torch.device) -> Batch | None:
        batch, self._batch = self._batch, None
        return batch

    # The base class would go through C++, and back to look for an override.
    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def shutdown(self) -> None:
        self.comm.close()

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("a group of Tutti keeps the timeout that it was made with", stacklevel=2)

    def abort(self) -> None:
        self.comm.abort("its process group was aborted")

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU, torch.device("cuda")] if torch.cuda.is_available() else [_CPU]

    @property
    def bound_device_id(self) -> None:
        """A group takes its GPU from its tensors. With a bound one, DeviceMesh would split groups as only NCCL can."""
        return None

    @bound_device_id.setter
    def bound_device_id(self, device: torch.device | None) -> None:
        pass
