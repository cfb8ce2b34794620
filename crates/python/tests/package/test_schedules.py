"""Synthesis and verification."""

import json

import numpy as np
import pytest
import tutti_ccl
from jobs import ranks
from tutti_ccl import InvalidError, ScheduleError


@ranks(5)
def test_a_synthesized_schedule_runs(comm):
    found = tutti_ccl.synthesize("allreduce", "ring:5")
    assert (found.steps, found.ranks, found.has_fewest_steps) == (3, 5, True)
    comm.use_schedule(tutti_ccl.verify(found.to_json()))
    comm.allreduce(data := np.arange(100) + comm.rank)
    assert (data == 5 * np.arange(100) + 10).all() and comm.last_route[0] == found.name


def test_published_answers():
    with pytest.raises(ScheduleError, match="no such schedule"):
        tutti_ccl.synthesize("allgather", "ring:4", steps=1)
    assert tutti_ccl.synthesize("allgather", "ring:4", chunks=2, steps=2, rounds=3).rounds == 3
    front, is_complete = tutti_ccl.pareto_front("allgather", "dgx1")
    assert is_complete and [(point.steps, point.rounds / point.chunks) for point in front] == [(2, 3 / 2), (3, 7 / 6)]
    assert not tutti_ccl.synthesize("broadcast", "torus:6x6", root=3).has_fewest_steps


def test_a_wrong_schedule_is_rejected():
    ring = tutti_ccl.plan("allreduce", 4, "ring")
    assert ring.steps == 6 and ring.same_bits and ring.to_svg().startswith("<svg")
    assert tutti_ccl.verify(ring.to_msccl_xml()).collective == "allreduce"
    damaged = json.loads(ring.to_json())
    del damaged["steps"][2]
    with pytest.raises(ScheduleError, match="rank"):
        tutti_ccl.verify(json.dumps(damaged))
    with pytest.raises(InvalidError, match="choose from"):
        tutti_ccl.plan("allreduce", 4, "circle")
