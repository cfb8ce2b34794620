// Prints the nanoseconds of a small allreduce through the C library, for compare_python.py.
#include <stdio.h>
#include <time.h>
#include <tutti.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
  enum { CALLS = 1000000 };
  float data[16] = {0};
  tuttiComm_t comm;
  if (tuttiCommInitWorld(&comm)) return 1;
  const double began = now();
  for (int call = 0; call < CALLS; call++)
    if (tuttiAllReduce(data, data, 16, tuttiFloat32, tuttiSum, comm, TUTTI_HOST)) return 1;
  printf("%f\n", (now() - began) / CALLS);
  return tuttiCommDestroy(comm);
}
