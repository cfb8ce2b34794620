// How the stand-ins for NCCL and HCCL move data. Ranks share a file with a small mailbox for each pair, so a
// send ends only if its receive runs at the same time.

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

  // Any rank may make the file, and the others then open it by this name.
  static int name_file(char *path) { return sprintf(path, "/proc/%d/fd/%d", getpid(), memfd_create("stand-in", MFD_CLOEXEC)); }

  static Comm *join(const char *path, int rank, int size) {
    const size_t bytes = size * size * sizeof(Mailbox);
    const int file = open(path, O_RDWR);
    if (file < 0 || ftruncate(file, bytes)) return nullptr;
    Comm *comm = new Comm{rank, size, (Mailbox *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
    return close(file), comm;
  }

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
enum class Op { Sum, Prod, Max, Min, Avg };

// Reduces `count` elements from `first` on, of every rank's `total`. A null output is left alone.
template <typename T>
static void reduce(Comm *comm, char *input, char *output, size_t total, size_t first, size_t count, Op op) {
  const std::vector<char> all = comm->gather(input, total * sizeof(T));
  for (size_t index = 0; output && index < count; index++) {
    const T *column = (const T *)all.data() + first + index;
    T sum = *column;
    for (int rank = 1; rank < comm->size; rank++) {
      const T next = column[rank * total];
      sum = op == Op::Prod ? T(sum * next) : op == Op::Max ? std::max(sum, next) : op == Op::Min ? std::min(sum, next) : T(sum + next);
    }
    ((T *)output)[index] = op == Op::Avg ? T(sum / T(comm->size)) : sum;
  }
}
