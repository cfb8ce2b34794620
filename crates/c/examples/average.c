// Averages a vector over all ranks, and passes a token round a ring.
//
//   cc average.c $(pkg-config --cflags --libs tutti) -o average
//   tutti run -n 4 -- ./average
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

static void check(tuttiResult_t result) {
  if (result == tuttiSuccess) return;
  fprintf(stderr, "%s: %s\n", tuttiGetErrorString(result), tuttiGetLastError(NULL));
  exit(1);
}

int main(void) {
  tuttiComm_t comm;
  int rank, size, token;
  float gradient[1024];
  check(tuttiCommInitWorld(&comm));
  check(tuttiCommUserRank(comm, &rank));
  check(tuttiCommCount(comm, &size));

  for (int at = 0; at < 1024; at++) gradient[at] = (float)rank;
  // For memory on a GPU, the last argument is its CUDA stream.
  check(tuttiAllReduce(gradient, gradient, 1024, tuttiFloat32, tuttiAvg, comm, TUTTI_HOST));

  check(tuttiGroupStart());
  check(tuttiRecv(&token, 1, tuttiInt32, (rank + size - 1) % size, comm, TUTTI_HOST));
  check(tuttiSend(&rank, 1, tuttiInt32, (rank + 1) % size, comm, TUTTI_HOST));
  check(tuttiGroupEnd());

  printf("rank %d of %d: the average is %g, and rank %d says hello\n", rank, size, gradient[0], token);
  check(tuttiCommDestroy(comm));
  return 0;
}
