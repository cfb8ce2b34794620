// A one-rank MPI with MPICH's ABI, whose float allreduce leaves out the last element.
#include <string.h>

int MPI_Get_library_version(char *text, int *len) {
  *len = strlen(strcpy(text, "MPICH, faulty on purpose"));
  return 0;
}

int MPI_Comm_rank(int comm, int *rank) { return *rank = 0; }

int MPI_Comm_size(int comm, int *size) {
  *size = 1;
  return 0;
}

int MPI_Is_thread_main(int *flag) {
  *flag = 1;
  return 0;
}

int MPI_Allreduce(const float *from, float *to, int count) {
  memcpy(to, from, (count - 1) * sizeof *to);
  return 0;
}

#define DOES_NOTHING(name) int MPI_##name(void) { return 0; }
DOES_NOTHING(Init_thread) DOES_NOTHING(Initialized) DOES_NOTHING(Finalized) DOES_NOTHING(Query_thread)
DOES_NOTHING(Comm_dup) DOES_NOTHING(Isend) DOES_NOTHING(Irecv) DOES_NOTHING(Test) DOES_NOTHING(Cancel)
DOES_NOTHING(Get_count) DOES_NOTHING(Issend) DOES_NOTHING(Finalize) DOES_NOTHING(Error_string) DOES_NOTHING(Comm_set_errhandler)
DOES_NOTHING(Alloc_mem) DOES_NOTHING(Free_mem) DOES_NOTHING(Op_create) DOES_NOTHING(Barrier) DOES_NOTHING(Bcast)
DOES_NOTHING(Scan) DOES_NOTHING(Reduce_scatter_block) DOES_NOTHING(Reduce) DOES_NOTHING(Allgather)
DOES_NOTHING(Alltoall) DOES_NOTHING(Gather) DOES_NOTHING(Scatter) DOES_NOTHING(Sendrecv)
DOES_NOTHING(Send) DOES_NOTHING(Recv) DOES_NOTHING(Wait)
