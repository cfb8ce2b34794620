"""Fits a line to points that are spread over the ranks.

tutti run -n 4 -- python examples/arrays.py
"""

import numpy as np
import tutti_ccl

with tutti_ccl.Communicator.world() as comm:
    x = np.random.default_rng(comm.rank).uniform(-1, 1, 1000)
    y = 3 * x + 1
    line = np.zeros(2)
    for _ in range(200):
        error = line[0] * x + line[1] - y
        gradient = np.array([(error * x).mean(), error.mean()])
        comm.allreduce(gradient, "avg")
        line -= 0.5 * gradient
    if comm.rank == 0:
        print(f"{comm.size} ranks found y = {line[0]:.3f}x + {line[1]:.3f}")
