// Every collective and message against plain arithmetic: on the host or, with ON_GPU, on CUDA memory.
#include <stdint.h>

#include "expect.h"

enum { COUNT = 20001, MOST = 8 * COUNT };
static tuttiComm_t comm;
static int rank, size, seen[MOST];

#ifdef ON_GPU
#include <cuda_runtime.h>
enum { DEVICE = 0 };
static cudaStream_t stream;
static void *allocate(size_t bytes) {
  void *memory;
  return EXPECT(!cudaMalloc(&memory, bytes)), memory;
}
static void copy(void *to, const void *from, size_t bytes) {
  EXPECT(!cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream) && !cudaStreamSynchronize(stream));
}
#else
enum { DEVICE = -1 };
static tuttiStream_t stream = TUTTI_HOST;
#define allocate malloc
#define copy memcpy
#endif

static int value(int of, int at) { return 1000 * of + at % 997; }

static int sum_below(int ranks, int at) { return 500 * ranks * (ranks - 1) + ranks * (at % 997); }

static void fill(int *buffer) {
  for (int at = 0; at < MOST; at++) seen[at] = value(rank, at);
  copy(buffer, seen, sizeof seen);
}

#define HOLDS(buffer, len, expected)                            \
  do {                                                          \
    copy(seen, buffer, (len) * sizeof(int));                    \
    for (int at = 0; at < (len); at++) EXPECT(seen[at] == (expected)); \
  } while (0)

static void collectives(int *in, int *out) {
  const int root = size - 1, all = size * COUNT, own = rank * COUNT;
  int *const at_root = rank == root ? out : NULL, *const from_root = rank == root ? in : NULL;
  fill(in);
  OK(tuttiAllReduce(in, out, COUNT, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(out, COUNT, sum_below(size, at));
  OK(tuttiReduce(in, at_root, COUNT, tuttiInt32, tuttiMax, root, comm, stream));
  if (at_root) HOLDS(out, COUNT, value(size - 1, at));
  OK(tuttiScan(in, out, COUNT, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(out, COUNT, sum_below(rank + 1, at));
  OK(tuttiBroadcast(from_root, out, COUNT, tuttiInt32, root, comm, stream));
  HOLDS(out, COUNT, value(root, at));
  OK(tuttiAllGather(in, out, COUNT, tuttiInt32, comm, stream));
  HOLDS(out, all, value(at / COUNT, at % COUNT));
  OK(tuttiReduceScatter(in, out, COUNT, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(out, COUNT, sum_below(size, own + at));
  OK(tuttiAlltoAll(in, out, COUNT, tuttiInt32, comm, stream));
  HOLDS(out, all, value(at / COUNT, own + at % COUNT));
  OK(tuttiGather(in, at_root, COUNT, tuttiInt32, root, comm, stream));
  if (at_root) HOLDS(out, all, value(at / COUNT, at % COUNT));
  OK(tuttiScatter(from_root, out, COUNT, tuttiInt32, root, comm, stream));
  HOLDS(out, COUNT, value(root, own + at));
  OK(tuttiAllReduce(NULL, NULL, 0, tuttiInt32, tuttiSum, comm, stream));
  OK(tuttiBarrier(comm, stream));
  HOLDS(in, MOST, value(rank, at));
}

static void in_place(int *data) {
  const int own = rank * COUNT;
  fill(data);
  OK(tuttiAllReduce(data, data, COUNT, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(data, COUNT, sum_below(size, at));
  fill(data);
  OK(tuttiBcast(data, COUNT, tuttiInt32, 0, comm, stream));
  HOLDS(data, COUNT, value(0, at));
  fill(data);
  OK(tuttiAllGather(data + own, data, COUNT, tuttiInt32, comm, stream));
  HOLDS(data, size * COUNT, value(at / COUNT, at));
  fill(data);
  OK(tuttiReduceScatter(data, data + own, COUNT, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(data + own, COUNT, sum_below(size, own + at));
  fill(data);
  OK(tuttiAlltoAll(data, data, COUNT, tuttiInt32, comm, stream));
  HOLDS(data, size * COUNT, value(at / COUNT, own + at % COUNT));
}

// Rank r has r elements, and sends r to each rank.
static void uneven(int *in, int *out) {
  size_t counts[8], sent[8];
  for (int peer = 0; peer < size; peer++) counts[peer] = peer, sent[peer] = rank;
  fill(in);
  OK(tuttiAllGatherv(in, out, counts, tuttiInt32, comm, stream));
  for (int peer = 0; peer < size; peer++) HOLDS(out + peer * (peer - 1) / 2, peer, value(peer, at));
  OK(tuttiReduceScatterv(in, out, counts, tuttiInt32, tuttiSum, comm, stream));
  HOLDS(out, rank, sum_below(size, rank * (rank - 1) / 2 + at));
  OK(tuttiAlltoAllv(in, sent, out, counts, tuttiInt32, comm, stream));
  for (int peer = 0; peer < size; peer++) HOLDS(out + peer * (peer - 1) / 2, peer, value(peer, rank * peer + at));
}

static void grouped(int *in, int *out) {
  const int previous = (rank + size - 1) % size;
  fill(in);
  OK(tuttiGroupStart());
  OK(tuttiRecv(out, COUNT, tuttiInt32, previous, comm, stream));
  OK(tuttiGroupStart());
  OK(tuttiAllReduce(in, out + COUNT, COUNT, tuttiInt32, tuttiMin, comm, stream));
  OK(tuttiGroupEnd());
  OK(tuttiSend(in, COUNT, tuttiInt32, (rank + 1) % size, comm, stream));
  OK(tuttiGroupEnd());
  HOLDS(out, 2 * COUNT, at < COUNT ? value(previous, at) : value(0, at - COUNT));
}

// Rank 0 has the bits `first` and the others `rest`. Each answer differs for the other types of that size.
static void types_and_operators(void *data) {
  const struct {
    tuttiDataType_t type;
    tuttiRedOp_t op;
    uint64_t first, rest, of_two;
  } cases[] = {
      {tuttiInt8, tuttiMin, 0xfe, 0xff, 0xfe},
      {tuttiInt8, tuttiMax, 0xff, 1, 1},
      {tuttiUint8, tuttiMax, 0xff, 1, 0xff},
      {tuttiInt16, tuttiAvg, 0xfffe, 6, 2},
      {tuttiUint16, tuttiAvg, 0xfffe, 6, 0x8002},
      {tuttiInt32, tuttiAvg, 0xfffffffe, 6, 2},
      {tuttiUint32, tuttiAvg, 0xfffffffe, 6, 0x80000002},
      {tuttiInt64, tuttiAvg, -2, 6, 2},
      {tuttiUint64, tuttiAvg, -2, 6, 0x8000000000000002},
      {tuttiFloat16, tuttiProd, 0x4000, 0x4200, 0x4600},
      {tuttiBfloat16, tuttiProd, 0x4000, 0x4040, 0x40c0},
      {tuttiFloat8e4m3, tuttiProd, 0x40, 0x44, 0x4c},
      {tuttiFloat8e5m2, tuttiProd, 0x40, 0x42, 0x46},
      {tuttiFloat32, tuttiSum, 0x3f800000, 0x40000000, 0x40400000},
      {tuttiFloat64, tuttiSum, 0x3ff0000000000000, 0x4000000000000000, 0x4008000000000000},
      {tuttiUint8, tuttiAnd, 6, 3, 2},
      {tuttiUint8, tuttiOr, 6, 3, 7},
      {tuttiUint8, tuttiXor, 6, 3, 5},
  };
  tuttiComm_t pair;
  OK(tuttiCommSplit(comm, rank < 2 ? 7 : TUTTI_SPLIT_NOCOLOR, -rank, &pair, NULL));
  EXPECT((pair != NULL) == (rank < 2));
  for (size_t index = 0; pair && size > 1 && index < sizeof cases / sizeof *cases; index++) {
    int within;
    OK(tuttiCommUserRank(pair, &within));
    EXPECT(within == 1 - rank);
    uint64_t bits = rank ? cases[index].rest : cases[index].first;
    copy(data, &bits, sizeof bits);
    OK(tuttiAllReduce(data, data, 1, cases[index].type, cases[index].op, pair, stream));
    copy(&bits, data, sizeof bits);
    EXPECT(bits == cases[index].of_two);
  }
  OK(tuttiCommDestroy(pair));
}

int main(void) {
  void *ordinary[2], *shared[2];
  tuttiResult_t error;
  OK(tuttiCommInitWorld(&comm));
  OK(tuttiCommUserRank(comm, &rank));
  OK(tuttiCommCount(comm, &size));
  for (int index = 0; index < 2; index++) {
    ordinary[index] = allocate(sizeof seen);
    OK(tuttiMemAlloc(comm, &shared[index], sizeof seen, DEVICE));
  }
  for (int round = 0; round < 2; round++) {
    void **buffers = round ? shared : ordinary;
    collectives(buffers[0], buffers[1]);
    in_place(buffers[0]);
    uneven(buffers[0], buffers[1]);
    grouped(buffers[0], buffers[1]);
#ifdef ON_GPU
    EXPECT(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
#endif
  }
  types_and_operators(ordinary[0]);
  OK(tuttiCommGetAsyncError(comm, &error));
  OK(error);
  OK(tuttiBarrier(comm, TUTTI_HOST));
  OK(tuttiMemFree(shared[0]));
  OK(tuttiCommDestroy(comm));
  OK(tuttiMemFree(shared[1]));

  OK(tuttiCommInitAll(&comm, 1, NULL));
  FAILS(tuttiAllReduce(seen, seen, 1, tuttiInt32, tuttiSum, comm, NULL), tuttiInvalidArgument, "pass TUTTI_HOST");
  OK(tuttiCommDestroy(comm));
  return puts("passed") < 0;
}
