// Synapse and HCCL on the host, with their ABI and their strictness: device addresses cannot be dereferenced, host memory
// must be mapped, and a stream runs only when it is waited for. STAND_IN_FAULT=RANK spoils that rank's allreduce.

#include <chrono>
#include <cstdint>
#include <map>
#include <thread>

#include "mailboxes.h"

namespace {

constexpr uint64_t DEVICE_BIT = 1ull << 62;
constexpr int SYN_INVALID = 1, SYN_BUSY = 22, HCCL_INVALID = 7;
constexpr int INT32 = 2, UINT32 = 3, HALF = 6, FLOAT = 7, BFLOAT = 9;

struct Queue {
  std::vector<std::function<void()>> work;
  std::thread runner;
  std::atomic<bool> has_run = false;
};

struct Bfloat {
  uint16_t bits;
  Bfloat(float value) : bits(__builtin_bit_cast(uint32_t, value) >> 16) {}
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

std::map<uint64_t, uint64_t> allocated, mapped;
std::vector<Message> messages;
std::pair<Comm *, Queue *> messages_on;

int number(const char *variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }

char *within(const std::map<uint64_t, uint64_t> &ranges, uint64_t address, uint64_t bytes) {
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin() || address + bytes > std::prev(after)->first + std::prev(after)->second) fputs("a bad address\n", stderr), abort();
  return (char *)(address & ~DEVICE_BIT);
}

char *device(const void *address, uint64_t bytes) { return within(allocated, uint64_t(address), bytes); }
bool is_known(int type) { return type == INT32 || type == UINT32 || type == HALF || type == FLOAT || type == BFLOAT; }

int add(Queue *queue, int type, std::function<void()> work) {
  return queue && is_known(type) ? queue->work.push_back(work), 0 : HCCL_INVALID;
}

int add_sum(Comm *comm, Queue *queue, int type, int op, const void *from, void *to, size_t total, size_t first, size_t count) {
  if (op != 0 && op != 2 && op != 3) return HCCL_INVALID;
  const auto function = type == INT32 ? reduce<int32_t> : type == UINT32 ? reduce<uint32_t> : type == HALF ? reduce<_Float16> : type == FLOAT ? reduce<float> : reduce<Bfloat>;
  char *const input = device(from, total * WIDTHS[type]), *const output = to ? device(to, count * WIDTHS[type]) : nullptr;
  return add(queue, type, [=] { function(comm, input, output, total, first, count, op == 0 ? Op::Sum : op == 2 ? Op::Min : Op::Max); });
}

}  // namespace

struct hcclUniqueId {
  char internal[1024];
  size_t length;
};

extern "C" {

int synInitialize() { return 0; }
int synDeviceGetCount(uint32_t *count) { return *count = number("STAND_IN_GAUDIS", 0), 0; }
int synDeviceAcquireByModuleId(uint32_t *id, uint32_t module) { return *id = module, module % 2 ? SYN_BUSY : 0; }
int synDeviceAcquire(uint32_t *id, const char *) { return *id = 1, 0; }
int synDeviceRelease(uint32_t) { return allocated.empty() && mapped.empty() ? 0 : SYN_INVALID; }
int synDeviceGetName(char *name, int len, uint32_t) { return snprintf(name, len, "Stand-in"), 0; }
int synDeviceMalloc(uint32_t, uint64_t bytes, uint64_t, uint32_t, uint64_t *address) {
  if (bytes >> 36) return 4;
  return allocated[*address = uint64_t(malloc(bytes)) | DEVICE_BIT] = bytes, bytes ? 0 : SYN_INVALID;
}
int synDeviceFree(uint32_t, uint64_t address, uint32_t) { return free(within(allocated, address, 0)), allocated.erase(address), 0; }
int synHostMap(uint32_t, uint64_t bytes, const void *start) { return mapped[uint64_t(start)] = bytes, bytes ? 0 : SYN_INVALID; }
int synHostUnmap(uint32_t, const void *start) { return mapped.erase(uint64_t(start)) ? 0 : SYN_INVALID; }

int synStreamCreateGeneric(Queue **queue, uint32_t, uint32_t) { return *queue = new Queue, 0; }
int synStreamDestroy(Queue *queue) { return queue->work.empty() ? delete queue, 0 : SYN_BUSY; }

int synStreamQuery(Queue *queue) {
  if (queue->work.empty()) return 0;
  if (!queue->runner.joinable()) queue->runner = std::thread([=] { std::ranges::for_each(queue->work, [](auto &work) { work(); }), queue->has_run = true; });
  if (!queue->has_run.exchange(false)) return sched_yield(), SYN_BUSY;
  return queue->runner.join(), queue->work.clear(), 0;
}

int synStreamSynchronize(Queue *queue) {
  while (synStreamQuery(queue)) {}
  return 0;
}

int synMemCopyAsync(Queue *queue, uint64_t from, uint64_t bytes, uint64_t to, int direction) {
  return add(queue, FLOAT, [=] { memcpy(within(direction == 1 ? mapped : allocated, to, bytes), within(direction == 0 ? mapped : allocated, from, bytes), bytes); });
}

int synEventCreate(int64_t **event, uint32_t, uint32_t flags) { return *event = new int64_t(0), flags == 1 ? 0 : SYN_INVALID; }
int synEventDestroy(int64_t *event) { return delete event, 0; }
int synEventRecord(int64_t *event, Queue *queue) { return add(queue, FLOAT, [=] { *event = std::chrono::steady_clock::now().time_since_epoch().count(); }); }
int synEventElapsedTime(uint64_t *nanos, int64_t *start, int64_t *end) { return *nanos = *end - *start, *end ? 0 : SYN_BUSY; }

int hcclGetVersion(int *version) { return *version = 2604, 0; }
const char *hcclGetErrorString(int) { return "an error of the stand-in"; }

// The name is at the end, so an id that was cut short is of no use.
int hcclGetUniqueId(hcclUniqueId *id) { return id->length = Comm::name_file(id->internal + 960), 0; }
int hcclCommInitRank(Comm **comm, int size, hcclUniqueId id, int rank) {
  return id.length == strlen(id.internal + 960) && (*comm = Comm::join(id.internal + 960, rank, size)) ? 0 : HCCL_INVALID;
}
int hcclCommDestroy(Comm *comm) { return delete comm, 0; }

int hcclGroupStart() { return messages.clear(), 0; }
int hcclGroupEnd() { return add(messages_on.second, FLOAT, [comm = messages_on.first, all = messages] { comm->exchange(all); }); }

int hcclSend(const void *data, size_t count, int type, int peer, Comm *comm, Queue *queue) {
  messages_on = {comm, queue}, messages.push_back({true, peer, device(data, count * WIDTHS[type]), count * WIDTHS[type]});
  return is_known(type) ? 0 : HCCL_INVALID;
}

int hcclRecv(void *data, size_t count, int type, int peer, Comm *comm, Queue *queue) {
  const int status = hcclSend(data, count, type, peer, comm, queue);
  return messages.back().sends = false, status;
}

int hcclAllReduce(const void *from, void *to, size_t count, int type, int op, Comm *comm, Queue *queue) {
  return add_sum(comm, queue, type, op, from, to, count, 0, count - (number("STAND_IN_FAULT", -1) == comm->rank));
}

int hcclReduce(const void *from, void *to, size_t count, int type, int op, int root, Comm *comm, Queue *queue) {
  return add_sum(comm, queue, type, op, from, comm->rank == root ? to : nullptr, count, 0, count);
}

int hcclReduceScatter(const void *from, void *to, size_t count, int type, int op, Comm *comm, Queue *queue) {
  return add_sum(comm, queue, type, op, from, to, count * comm->size, count * comm->rank, count);
}

int hcclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *comm, Queue *queue) {
  const size_t bytes = count * WIDTHS[type];
  char *const output = device(to, bytes), *const input = comm->rank == root ? device(from, bytes) : output;
  return add(queue, type, [=] { memcpy(output, comm->gather(input, bytes).data() + root * bytes, bytes); });
}

int hcclAllGather(const void *from, void *to, size_t count, int type, Comm *comm, Queue *queue) {
  const size_t bytes = count * WIDTHS[type];
  return add(queue, type, [=, input = device(from, bytes), output = device(to, bytes * comm->size)] { std::ranges::copy(comm->gather(input, bytes), output); });
}

int hcclAlltoAll(const void *from, void *to, size_t count, int type, Comm *comm, Queue *queue) {
  const size_t bytes = count * WIDTHS[type], block = bytes / comm->size;
  if (count % comm->size) return HCCL_INVALID;
  return add(queue, type, [=, input = device(from, bytes), output = device(to, bytes)] {
    const std::vector<char> all = comm->gather(input, bytes);
    for (int peer = 0; peer < comm->size; peer++) memcpy(output + peer * block, all.data() + peer * bytes + comm->rank * block, block);
  });
}
}
