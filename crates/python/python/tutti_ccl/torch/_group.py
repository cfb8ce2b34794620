"""torch.distributed's calls as Tutti's."""

# PyTorch's stubs describe its C++ class, whose overloads and constructor are not those of a Python back end.
# mypy: disable-error-code="override, assignment, call-arg"

import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from tutti_ccl._errors import InvalidError
from tutti_ccl._native import Communicator
from tutti_ccl.torch._work import Batch, Work

NAME = "tutti"

_CPU = torch.device("cpu")
_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
# By number, which is the fastest to get from an operator.
_OPERATORS: dict[int, Any] = {int(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _NAMES.items()}
_PREMUL_SUM = dist.ReduceOp.PREMUL_SUM.value


def _reduction(opts: Any) -> tuple[Any, Tensor | float | None]:
    """The operator's name, and the factor of a PREMUL_SUM. `opts` may be options, an operator or None."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    number = int(getattr(op, "op", op))
    return _OPERATORS[number], op.__getstate__()[1] if number == _PREMUL_SUM else None


def _scaled(tensor: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None:
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InvalidError(f"PREMUL_SUM needs floats, not {tensor.dtype}")
    return (tensor.detach() * (factor.reshape(()) if isinstance(factor, Tensor) else factor)).to(tensor.dtype)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(tensors: Any) -> Any:
    """The tensor, or the list of them, that most calls pass in a list of one."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidError(f"a rank passes one tensor to this call, not {len(tensors)}")
    return tensors[0]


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

    def _work(self, opts: Any, tensors: Tensor | Sequence[Tensor]) -> Work:
        device = tensors.device if isinstance(tensors, Tensor) else tensors[0].device if tensors else _CPU
        if device.type == "cuda":
            self._gpu = device
        work = Work(self.comm, device, getattr(opts, "asyncOp", True))
        if self._batch is not None:
            self._batch.parts.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        with self._work(opts, tensors) as work:
            for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
                if tensor.is_sparse:
                    self._sum_sparse(work, _scaled(tensor, factor), tensor, op)
                elif factor is None:
                    work.track(work.calls.allreduce(work.write(tensor), op))
                else:
                    work.track(work.calls.allreduce(work.read(_scaled(tensor, factor)), op, out=work.write(tensor)))
        return work

    allreduce_coalesced = allreduce

    def _sum_sparse(self, work: Work, addend: Tensor, result: Tensor, op: str) -> None:
        """Blocks, because the result's size must be known to make room for it."""
        if op != "sum":
            raise InvalidError(f"there is no {op} of sparse tensors, only a sum")
        addend = addend.detach().coalesce()
        entries = torch.empty(self.comm.size, dtype=torch.int64)
        self.comm.allgather(torch.tensor([addend._nnz()]), out=entries)
        calls = (
            self.comm.on_stream(torch.cuda.current_stream(addend.device).cuda_stream) if addend.is_cuda else self.comm
        )

        def gathered(rows: Tensor) -> Tensor:
            everyones = rows.new_empty((int(entries.sum()), *rows.shape[1:]))
            calls.allgather(rows.contiguous(), out=everyones, counts=(entries * math.prod(rows.shape[1:])).tolist())
            return everyones

        indices, values = gathered(addend.indices().T).T, gathered(addend.values())
        with torch.no_grad():
            result.copy_(torch.sparse_coo_tensor(indices, values, addend.shape, check_invariants=True).coalesce())
        work.outputs.append(result)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        with self._work(opts, tensors) as work:
            tensor, root, (op, factor) = _only(tensors), _root(opts), _reduction(opts)
            work.track(work.calls.reduce(work.read(_scaled(tensor, factor)), op, root, out=work.write(tensor)))
        return work

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        with self._work(opts, tensors) as work:
            work.track(work.calls.broadcast(work.write(_only(tensors)), _root(opts)))
        return work

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        with self._work(opts, inputs) as work:
            blocks = [work.write(block) for block in (outputs if isinstance(inputs, Tensor) else _only(outputs))]
            work.track(work.calls.allgather(work.read(_only(inputs)), out=blocks))
        return work

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        with self._work(opts, inputs) as work:
            for tensor, blocks in zip(inputs, zip(*outputs, strict=True), strict=True):
                work.track(work.calls.allgather(work.read(tensor), out=[work.write(block) for block in blocks]))
        return work

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        with self._work(opts, inputs) as work:
            for output, tensor in zip(outputs, inputs, strict=True):
                work.track(work.calls.allgather(work.read(tensor), out=work.write(output)))
        return work

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        with self._work(opts, outputs) as work:
            blocks = [
                work.read(_scaled(block, factor))
                for block in (inputs if isinstance(outputs, Tensor) else _only(inputs))
            ]
            work.track(work.calls.reduce_scatter(blocks, op, out=work.write(_only(outputs))))
        return work

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        with self._work(opts, inputs) as work:
            for output, tensor in zip(outputs, inputs, strict=True):
                work.track(work.calls.reduce_scatter(work.read(_scaled(tensor, factor)), op, out=work.write(output)))
        return work

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        def counts(whole: Tensor, rows: Sequence[int] | None) -> list[int]:
            if not rows and len(whole) % self.comm.size:
                raise InvalidError(f"all_to_all cannot cut {len(whole)} rows into {self.comm.size} equal blocks")
            width = math.prod(whole.shape[1:])
            return [part * width for part in rows] if rows else [whole.numel() // self.comm.size] * self.comm.size

        with self._work(opts, tensor) as work:
            sent, received = counts(tensor, input_rows), counts(output, output_rows)
            work.track(work.calls.alltoall(work.read(tensor), out=work.write(output), counts=sent, out_counts=received))
        return work

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        with self._work(opts, inputs) as work:
            work.track(work.calls.alltoall(list(map(work.read, inputs)), out=list(map(work.write, outputs))))
        return work

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        with self._work(opts, inputs) as work:
            blocks = [work.write(block) for listed in outputs for block in listed]
            work.track(work.calls.gather(work.read(_only(inputs)), _root(opts), out=blocks))
        return work

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        with self._work(opts, outputs) as work:
            blocks = [work.read(block) for listed in inputs for block in listed]
            work.track(work.calls.scatter(blocks, _root(opts), out=work.write(_only(outputs))))
        return work

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, a rank that uses a GPU arrives when its stream has."""
        if self._gpu is not None:
            torch.cuda.current_stream(self._gpu).synchronize()
            self.comm.check()
        has_deadline = getattr(opts, "timeout", timedelta()) > timedelta()
        with self._work(None if has_deadline else opts, []) as work:
            work.track(work.calls.barrier())
            if has_deadline and not opts.asyncOp:
                work.wait(opts.timeout)
        return work

    def send(self, tensors: Any, to: int, tag: int = 0) -> Work:
        with self._work(None, tensors) as work:
            work.track(work.calls.send(work.read(_only(tensors)), to, tag))
        return work

    def recv(self, tensors: Any, source: int | None, tag: int = 0) -> Work:
        with self._work(None, tensors) as work:
            work.track(work.calls.recv(work.write(_only(tensors)), source, tag))
        return work

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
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

    def shutdown(self) -> None:
        self.comm.close()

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
