// The ways to start ranks, and what they get when arguments are wrong or peers fail.
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static int data[4];

static tuttiResult_t sum(int *of, size_t count, tuttiComm_t comm) {
  return tuttiAllReduce(of, of, count, tuttiInt32, tuttiSum, comm, TUTTI_HOST);
}

// With `apart`, the ranks take each other for hosts. The last is killed after one call.
static void processes_meet_by_id(int apart) {
  tuttiUniqueId id;
  OK(tuttiGetUniqueId(&id));
  pid_t children[3];
  for (int rank = 0; rank < 3; rank++) {
    if ((children[rank] = fork())) continue;
    tuttiComm_t comm;
    int total = rank, local;
    if (apart) setenv("TUTTI_HOST", rank ? "one" : "other", 1);
    OK(tuttiCommInitRank(&comm, 3, id, rank));
    OK(tuttiCommLocalRank(comm, &local));
    OK(sum(&total, 1, comm));
    OK(sum(NULL, 0, comm));
    OK(tuttiSend(NULL, 0, tuttiInt32, (rank + 1) % 3, comm, TUTTI_HOST));
    OK(tuttiRecv(NULL, 0, tuttiInt32, (rank + 2) % 3, comm, TUTTI_HOST));
    EXPECT(total == 3 && local == rank - (apart && rank));
    if (rank == 2) {
      for (int peer = 0; peer < 2; peer++) OK(tuttiRecv(data, 1, tuttiInt32, peer, comm, TUTTI_HOST));
      raise(SIGKILL);
    }
    tuttiResult_t sent = tuttiSend(data, 1, tuttiInt32, 2, comm, TUTTI_HOST);
    FAILS(sent ? sent : sum(&total, 1, comm), tuttiRemoteError, "rank 2 died");
    exit(tuttiCommDestroy(comm));
  }
  for (int rank = 0, status; rank < 3; rank++) EXPECT(waitpid(children[rank], &status, 0) > 0 && status == (rank < 2 ? 0 : SIGKILL));
}

static void one_thread_acts_for_all(void) {
  tuttiUniqueId id;
  tuttiComm_t comms[3];
  int totals[3] = {1, 2, 4};
  OK(tuttiGetUniqueId(&id));
  OK(tuttiGroupStart());
  for (int rank = 0; rank < 3; rank++) OK(tuttiCommInitRank(&comms[rank], 3, id, rank));
  OK(tuttiGroupEnd());
  OK(tuttiGroupStart());
  for (int rank = 0; rank < 3; rank++) OK(sum(&totals[rank], 1, comms[rank]));
  OK(tuttiGroupEnd());
  for (int rank = 0; rank < 3; rank++) EXPECT(totals[rank] == 7 && !tuttiCommDestroy(comms[rank]));
}

static void *wait_in_vain(void *comm) {
  FAILS(tuttiBarrier(comm, TUTTI_HOST), tuttiRemoteError, "revoked");
  return NULL;
}

static void ranks_that_disagree(void) {
  tuttiComm_t comms[2];
  pthread_t waiter;
  OK(tuttiCommInitAll(comms, 2, NULL));
  OK(tuttiGroupStart());
  OK(sum(data, 1, comms[0]));
  OK(sum(data + 1, 2, comms[1]));
  FAILS(tuttiGroupEnd(), tuttiInvalidUsage, "rank 1 called allreduce(2 x i32, sum)");
  EXPECT(!tuttiCommDestroy(comms[0]) && !tuttiCommAbort(comms[1]));

  OK(tuttiCommInitAll(comms, 2, NULL));
  OK(tuttiGroupStart());
  OK(sum(data, 1, comms[0]));
  FAILS(tuttiAllReduce(data, data, 1, 99, tuttiSum, comms[0], TUTTI_HOST), tuttiInvalidArgument, "99");
  FAILS(tuttiGroupEnd(), tuttiInvalidArgument, "99");
  EXPECT(!tuttiCommDestroy(comms[0]) && !tuttiCommDestroy(comms[1]));

  OK(tuttiCommInitAll(comms, 2, NULL));
  OK(tuttiSend(data, 1, tuttiInt32, 1, comms[0], TUTTI_HOST));
  FAILS(tuttiRecv(data, 2, tuttiInt32, 0, comms[1], TUTTI_HOST), tuttiInvalidArgument, "sent 1 x i32, but the receive expects 2");
  EXPECT(!tuttiCommDestroy(comms[0]) && !tuttiCommDestroy(comms[1]));

  OK(tuttiCommInitAll(comms, 2, NULL));
  EXPECT(!pthread_create(&waiter, NULL, wait_in_vain, comms[0]));
  OK(tuttiCommRevoke(comms[0]));
  EXPECT(!pthread_join(waiter, NULL) && !tuttiCommDestroy(comms[0]) && !tuttiCommDestroy(comms[1]));
}

// The call of rank 0 is refused, and rank 1 hears why.
#define REFUSED(call, words)                                           \
  do {                                                                 \
    tuttiComm_t comms[2];                                              \
    OK(tuttiCommInitAll(comms, 2, NULL));                              \
    tuttiComm_t comm = comms[0];                                       \
    FAILS(call, tuttiInvalidArgument, words);                          \
    FAILS(tuttiBarrier(comms[1], TUTTI_HOST), tuttiRemoteError, words); \
    EXPECT(!tuttiCommDestroy(comms[0]) && !tuttiCommDestroy(comms[1])); \
  } while (0)

static void wrong_arguments(void) {
  REFUSED(sum(NULL, 1, comm), "needs an input of 1 elements");
  REFUSED(sum(data, -1, comm), "more elements than any memory");
  REFUSED(sum((int *)((char *)data + 1), 1, comm), "aligned");
  REFUSED(tuttiAllReduce(data, data + 1, 2, tuttiInt32, tuttiSum, comm, TUTTI_HOST), "overlap");
  REFUSED(tuttiAllReduce(data, data, 1, 99, tuttiSum, comm, TUTTI_HOST), "99 is not a tuttiDataType_t");
  REFUSED(tuttiAllReduce(data, data, 1, tuttiInt32, -1, comm, TUTTI_HOST), "-1 is not a tuttiRedOp_t");
  REFUSED(tuttiAllReduce(data, data, 1, tuttiFloat, tuttiXor, comm, TUTTI_HOST), "bitwise");
  REFUSED(tuttiBcast(data, 1, tuttiInt32, -1, comm, TUTTI_HOST), "root must not be negative");
  REFUSED(tuttiBcast(data, 1, tuttiInt32, 2, comm, TUTTI_HOST), "root 2 is out of range");
  REFUSED(tuttiAllGatherv(data, data, NULL, tuttiInt32, comm, TUTTI_HOST), "counts is NULL");
  REFUSED(tuttiAllGatherv(data, data, ((size_t[]){-1, -1}), tuttiInt32, comm, TUTTI_HOST), "more elements than any memory");
  REFUSED(tuttiSend(NULL, 1, tuttiInt32, 1, comm, TUTTI_HOST), "NULL");
  REFUSED(tuttiSend(data, -1, tuttiInt32, 1, comm, TUTTI_HOST), "more than memory holds");
  REFUSED(tuttiRecv(data, 1, tuttiInt32, 2, comm, TUTTI_HOST), "rank 2 is out of range");

  tuttiComm_t comm;
  tuttiUniqueId id = {{0}};
  int version;
  FAILS(sum(data, 1, NULL), tuttiInvalidArgument, "comm is NULL");
  FAILS(tuttiCommInitRank(&comm, 2, id, 1), tuttiInvalidArgument, "not a job id");
  FAILS(tuttiCommInitAll(&comm, 0, NULL), tuttiInvalidArgument, "number of ranks");
  FAILS(tuttiGroupEnd(), tuttiInvalidArgument, "no group");
  FAILS(tuttiMemFree(data), tuttiInvalidArgument, "not from tuttiMemAlloc");
  FAILS(tuttiGetVersion(NULL), tuttiInvalidArgument, "version is NULL");
  EXPECT(!tuttiGetVersion(&version) && version >= 100 && !strcmp(tuttiGetErrorString(77), "unknown result"));

  setenv("TUTTI_TIMEOUT", "0.2", 1);
  OK(tuttiGetUniqueId(&id));
  FAILS(tuttiCommInitRank(&comm, 2, id, 0), tuttiTimeout, "for rank 1");
}

int main(void) {
  processes_meet_by_id(0);
  processes_meet_by_id(1);
  one_thread_acts_for_all();
  ranks_that_disagree();
  wrong_arguments();
  return puts("passed") < 0;
}
