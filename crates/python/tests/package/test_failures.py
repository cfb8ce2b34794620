"""Wrong arguments, failing ranks, and Ctrl-C."""

import os
import pickle
import signal
import sys
import threading
import time
import uuid

import numpy as np
import pytest
import tutti_ccl
from jobs import die, output_of, ranks
from test_collectives import OnlyDLPack
from tutti_ccl import Communicator, InvalidError, MismatchError, PeerError


def frozen(data):
    data.flags.writeable = False
    return data


FOUR = np.zeros(4)
WRONG_CALLS = {
    "strided": (InvalidError, lambda comm: comm.allreduce(np.zeros(8)[::2])),
    "transposed": (InvalidError, lambda comm: comm.allreduce(OnlyDLPack(np.zeros((2, 3)).T))),
    "read-only, but": (InvalidError, lambda comm: comm.allreduce(b"abcd")),
    "read-only": (InvalidError, lambda comm: comm.allreduce(FOUR, out=OnlyDLPack(frozen(np.zeros(4))))),
    "aligned": (InvalidError, lambda comm: comm.allreduce(np.frombuffer(bytearray(9), "f8", offset=1))),
    "overlap": (InvalidError, lambda comm: comm.allreduce(FOUR[:3], out=FOUR[1:])),
    "sendrecv overlap": (InvalidError, lambda comm: comm.sendrecv(FOUR, 1, FOUR, 1)),
    "one has f64 on the CPU and another i64": (InvalidError, lambda comm: comm.allreduce(FOUR, out=np.zeros(4, int))),
    "an output of 8 elements": (InvalidError, lambda comm: comm.allgather(FOUR, out=np.zeros(4))),
    "each of the 2 ranks, not 3": (InvalidError, lambda comm: comm.allgather(FOUR, out=list(np.zeros((3, 4))))),
    r"blocks of \[4, 4\]": (InvalidError, lambda comm: comm.gather(FOUR, out=list(np.zeros((2, 3))))),
    "takes a list only": (InvalidError, lambda comm: comm.allreduce([FOUR])),
    "needs an array": (InvalidError, lambda comm: comm.allreduce(None)),
    "as much as it sends": (InvalidError, lambda comm: comm.alltoall(FOUR, counts=[1, 3], out_counts=[3, 1])),
    "choose from sum, prod": (InvalidError, lambda comm: comm.allreduce(FOUR, "mean")),
    "bitwise": (InvalidError, lambda comm: comm.nonblocking.allreduce(FOUR, "xor").wait()),
    "no max of complex": (InvalidError, lambda comm: comm.allreduce(np.zeros(1, complex), "max")),
    "no sum of 4-byte items": (InvalidError, lambda comm: comm.allreduce(np.zeros(1, ">f4"))),
    "root 2 is out of range": (InvalidError, lambda comm: comm.broadcast(FOUR, 2)),
    "negative": (OverflowError, lambda comm: comm.broadcast(FOUR, -1)),
    "Python objects": (TypeError, lambda comm: comm.broadcast(np.array([None]))),
    "objects cannot": (TypeError, lambda comm: comm.send(np.zeros(1, [("a", "O")]), 1)),
    "buffer protocol or DLPack, not int": (TypeError, lambda comm: comm.allreduce(3)),
    "__arrow_c_stream__, not list": (TypeError, lambda comm: tutti_ccl.join(comm, [], [], "key")),
}


@pytest.mark.parametrize("words", WRONG_CALLS)
def test_a_wrong_call_says_why_on_all_ranks(words):
    (kind, call), (comm, peer) = WRONG_CALLS[words], Communicator.threads(2, timeout=30)
    with pytest.raises(kind, match=words):
        call(comm)
    with pytest.raises(PeerError, match=f"^rank 0 failed: .*{words}") as heard:
        peer.barrier()
    assert pickle.loads(pickle.dumps(heard.value)).rank == 0


@ranks(2)
def test_ranks_that_disagree(comm):
    with pytest.raises(MismatchError, match=r"allreduce\(4 x f32, sum\), but rank 1 called allreduce\(4 x i32"):
        comm.split(0).allreduce(np.zeros(4, ["f4", "i4"][comm.rank]))
    with pytest.raises(MismatchError, match=r"scatter\(1048576 x u8 per rank, root 0\), but rank 1 .*root 1"):
        comm.split(0).scatter(list(np.zeros((2, 1 << 20), "u1")), comm.rank, out=np.zeros(1 << 20, "u1"))
    # Lists go in slices, and one rank's blocks are exactly so many of the other's.
    length = (comm.rank + 1) << 20
    with pytest.raises(MismatchError):
        comm.allgather(np.zeros(length, "u1"), out=list(np.zeros((2, length), "u1")))


@ranks(3, killed=[1])
@pytest.mark.parametrize("manner", ["blocking", "nonblocking", "any source"])
def test_a_dead_rank_is_named(comm, manner):
    if comm.rank == 1:
        time.sleep(0.1), die()
    calls = {
        "blocking": comm.barrier,
        "nonblocking": lambda: comm.nonblocking.barrier().wait(),
        "any source": lambda: comm.recv(FOUR),
    }
    with pytest.raises(PeerError, match="rank 1 died"):
        calls[manner]()


def test_a_wait_ends():
    for call in [Communicator.barrier, lambda comm: comm.recv(FOUR)]:
        comms = Communicator.threads(2, timeout=0.1)
        with pytest.raises(TimeoutError, match="for rank 1"):
            call(comms[0])
    comms[0].close()
    with pytest.raises(InvalidError, match="closed"):
        comms[0].barrier()


def press_ctrl_c():
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()


def interrupted(world):
    waits = [
        Communicator.barrier,
        lambda comm: comm.recv(FOUR, 1),
        lambda comm: comm.recv(FOUR),
        lambda comm: (request := comm.nonblocking.barrier(), time.sleep(0.05), request.wait()),
        lambda comm: (comm.nonblocking.barrier(), comm.barrier()),
    ]
    for wait in waits:
        comm = world.split(0)
        if comm.rank == 0:
            press_ctrl_c()
            with pytest.raises(KeyboardInterrupt):
                wait(comm)
        world.barrier()
        if comm.rank == 1:
            with pytest.raises(PeerError, match="rank 0 failed: it was interrupted"):
                comm.recv(FOUR, 0)


@ranks(2)
def test_ctrl_c_ends_a_wait(comm):
    interrupted(comm)


@ranks(2, hosts=2)
def test_ctrl_c_ends_a_wait_across_hosts(comm):
    interrupted(comm)


class EmptyStore:
    def check(self, keys):
        return False


@ranks(1)
def test_ctrl_c_ends_start_up_and_synthesis(comm):
    began = time.monotonic()
    for wait in [
        lambda: Communicator.join(0, 2, name=uuid.uuid4().hex),
        lambda: Communicator.join(1, 2, name=uuid.uuid4().hex),
        lambda: Communicator.join(0, 2, store=EmptyStore()),
        lambda: tutti_ccl.pareto_front("allreduce", "torus:5x5"),
    ]:
        press_ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            wait()
    assert time.monotonic() - began < 30


@ranks(2)
def test_a_handler_that_returns_lets_the_wait_go_on(comm):
    heard = []

    def handler(*_):
        with pytest.raises(InvalidError, match="signal handler"):
            comm.barrier()
        heard.append(other.barrier())

    other = comm.split(0)
    if comm.rank == 0:
        signal.signal(signal.SIGINT, handler)
        press_ctrl_c()
    else:
        heard.append(other.barrier())
    comm.barrier()
    assert heard == [None]


@ranks(2)
def test_a_forked_child_harms_nothing(comm):
    if (child := os.fork()) == 0:
        try:
            comm.barrier()
        except tutti_ccl.Error as error:
            comm.close()
            os._exit("forked" not in str(error))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    comm.barrier()


def test_the_interpreter_exits_with_work_under_way():
    script = """if True:
        import threading, tutti_ccl
        pairs = [tutti_ccl.Communicator.threads(2) for _ in range(2)]
        pairs[0][0].nonblocking.allreduce(bytearray(8)), pairs[0][0].nonblocking.recv(bytearray(8), 1)
        threading.Thread(target=pairs[1][0].barrier, daemon=True).start()
        print("bye")"""
    assert output_of(sys.executable, "-c", script) == "bye\n"
