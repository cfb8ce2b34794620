// An NCCL for the stand-in driver. Ranks share a file with a small mailbox for each pair, so a send
// ends only if its receive runs at the same time.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <set>
#include <vector>

int enqueue(void *stream, std::function<void()> work);

struct Id {
  char path[128];
};

struct Mailbox {
  // One more than the bytes of the message that the data is a part of, or 0 when it is empty.
  std::atomic<size_t> of_message;
  char data[256 << 10];
};

struct Message {
  bool sends;
  int peer;
  char *data;
  size_t bytes, done = 0;
};

struct Comm {
  int rank, size;
  Mailbox *mailboxes;
  std::atomic<bool> aborted = false;

  void exchange(std::vector<Message> messages) {
    for (bool moved = true; !messages.empty() && !aborted; moved ? 0 : usleep(20)) {
      std::set<Mailbox *> taken;
      moved = false;
      for (Message &message : messages) {
        Mailbox *box = message.sends ? &mailboxes[rank * size + message.peer] : &mailboxes[message.peer * size + rank];
        if (!taken.insert(box + message.sends * size * size).second || message.sends == (box->of_message != 0)) continue;
        const size_t bytes = std::min(message.bytes - message.done, sizeof box->data);
        if (!message.sends && box->of_message != message.bytes + 1) fputs("a receive does not match its send\n", stderr), abort();
        message.sends ? memcpy(box->data, message.data + message.done, bytes) : memcpy(message.data + message.done, box->data, bytes);
        box->of_message = message.sends ? message.bytes + 1 : 0;
        message.done += bytes + (message.done + bytes == message.bytes), moved = true;
      }
      std::erase_if(messages, [](Message &message) { return message.done > message.bytes; });
    }
  }

  // All ranks' data, in rank order.
  std::vector<char> gather(char *own, size_t bytes) {
    std::vector<char> all(size * bytes);
    std::vector<Message> messages;
    for (int peer = 0; peer < size; peer++) messages.insert(messages.end(), {{true, peer, own, bytes}, {false, peer, &all[peer * bytes], bytes}});
    return exchange(messages), all;
  }
};

constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int INVALID_ARGUMENT = 4;
static thread_local std::vector<Message> group;
static thread_local std::pair<Comm *, void *> group_on;

// Reduces `count` elements from `first` on, of every rank's `total`. A null output is left alone.
template <typename T>
static void reduce(Comm *comm, char *input, char *output, size_t total, size_t first, size_t count, int op) {
  const std::vector<char> all = comm->gather(input, total * sizeof(T));
  for (size_t index = 0; output && index < count; index++) {
    const T *column = (const T *)all.data() + first + index;
    T sum = *column;
    for (int rank = 1; rank < comm->size; rank++) {
      const T next = column[rank * total];
      sum = op == 1 ? T(sum * next) : op == 2 ? std::max(sum, next) : op == 3 ? std::min(sum, next) : T(sum + next);
    }
    ((T *)output)[index] = op == 4 ? sum / T(comm->size) : sum;
  }
}

static int reduce(Comm *comm, void *stream, int type, char *input, char *output, size_t total, size_t first, size_t count, int op) {
  constexpr decltype(&reduce<int>) BY_TYPE[10] = {reduce<int8_t>, reduce<uint8_t>, reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>, reduce<uint64_t>, nullptr, reduce<float>, reduce<double>};
  const auto function = BY_TYPE[type];
  return function ? enqueue(stream, [=] { function(comm, input, output, total, first, count, op); }) : INVALID_ARGUMENT;
}

extern "C" {

int ncclGetVersion(int *version) { return *version = 21400, 0; }
const char *ncclGetErrorString(int) { return "an error of the stand-in"; }
const char *ncclGetLastError(Comm *) { return ""; }

int ncclGetUniqueId(Id *id) { return sprintf(id->path, "/proc/%d/fd/%d", getpid(), memfd_create("stand-in", MFD_CLOEXEC)), 0; }

int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, void *) {
  const size_t bytes = size * size * sizeof(Mailbox);
  const int file = open(id.path, O_RDWR);
  if (file < 0 || ftruncate(file, bytes)) return INVALID_ARGUMENT;
  *comm = new Comm{rank, size, (Mailbox *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
  return close(file);
}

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
