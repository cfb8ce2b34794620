// One schedule of a collective on floats, written by `tutti export --to cuda`. It needs only CUDA, NCCL and MPI.
//
//   nvcc -O2 -ccbin mpicxx program.cu -lnccl -o program
//   mpirun -n RANKS ./program [ELEMENTS_IN_A_BLOCK [ITERATIONS [DELAY_MS]]]
//
// The delay holds up the GPUs of the late ranks, if the schedule has any. Rank 0 prints a line of CSV for
// each iteration. The exit status is 1 if any element is wrong, and 2 for bad arguments.

#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <vector>
