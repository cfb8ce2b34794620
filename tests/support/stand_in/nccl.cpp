// An NCCL for the stand-in driver.

#include "mailboxes.h"

int enqueue(void *stream, std::function<void()> work);

struct Id {
  char path[128];
};

constexpr int INVALID_ARGUMENT = 4;
static thread_local std::vector<Message> group;
static thread_local std::pair<Comm *, void *> group_on;

static int reduce(Comm *comm, void *stream, int type, char *input, char *output, size_t total, size_t first, size_t count, int op) {
  constexpr decltype(&reduce<int>) BY_TYPE[10] = {reduce<int8_t>, reduce<uint8_t>, reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>, reduce<uint64_t>, nullptr, reduce<float>, reduce<double>};
  const auto function = BY_TYPE[type];
  return function ? enqueue(stream, [=] { function(comm, input, output, total, first, count, Op(op)); }) : INVALID_ARGUMENT;
}

extern "C" {

int ncclGetVersion(int *version) { return *version = 21400, 0; }
const char *ncclGetErrorString(int) { return "an error of the stand-in"; }
const char *ncclGetLastError(Comm *) { return ""; }

int ncclGetUniqueId(Id *id) { return Comm::name_file(id->path), 0; }
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, void *) { return (*comm = Comm::join(id.path, rank, size)) ? 0 : INVALID_ARGUMENT; }
int ncclCommRegister(Comm *, char *data, size_t, void **handle) { return *handle = data, 0; }
int ncclCommDeregister(Comm *, void *) { return 0; }
int ncclCommGetAsyncError(Comm *, int *state) { return *state = 0; }
int ncclCommFinalize(Comm *) { return 0; }
int ncclCommAbort(Comm *comm) { return comm->aborted = true, 0; }
int ncclGroupStart() { return group.clear(), 0; }
int ncclGroupEnd() { return group.empty() ? 0 : enqueue(group_on.second, [comm = group_on.first, messages = group] { comm->exchange(messages); }); }

int ncclSend(char *data, size_t count, int type, int peer, Comm *comm, void *stream) {
  return group_on = {comm, stream}, group.push_back({true, peer, data, count * WIDTHS[type]}), 0;
}

int ncclRecv(char *data, size_t count, int type, int peer, Comm *comm, void *stream) {
  return group_on = {comm, stream}, group.push_back({false, peer, data, count * WIDTHS[type]}), 0;
}

int ncclAllReduce(char *input, char *output, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce(comm, stream, type, input, output, count, 0, count, op);
}

int ncclReduce(char *input, char *output, size_t count, int type, int op, int root, Comm *comm, void *stream) {
  return reduce(comm, stream, type, input, comm->rank == root ? output : nullptr, count, 0, count, op);
}

int ncclReduceScatter(char *input, char *output, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce(comm, stream, type, input, output, count * comm->size, count * comm->rank, count, op);
}

int ncclBroadcast(char *input, char *output, size_t count, int type, int root, Comm *comm, void *stream) {
  const size_t bytes = count * WIDTHS[type];
  return enqueue(stream, [=] { memcpy(output, &comm->gather(comm->rank == root ? input : output, bytes)[root * bytes], bytes); });
}

int ncclAllGather(char *input, char *output, size_t count, int type, Comm *comm, void *stream) {
  return enqueue(stream, [=] { std::ranges::copy(comm->gather(input, count * WIDTHS[type]), output); });
}
}
