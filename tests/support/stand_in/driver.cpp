// A CUDA driver on the host, for machines with no GPU. A stream is a thread, and device memory is mapped memory.
// STAND_IN_GPUS is the number of GPUs, and with STAND_IN_NO_PEERS they cannot address each other.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Address = char *;
using Lock = std::unique_lock<std::mutex>;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_PEER_ACCESS = 217, NOT_FOUND = 500, NOT_READY = 600, TOO_LARGE = 720, ILLEGAL_IN_CAPTURE = 900, ISOLATION = 905 };
constexpr int PROCESSORS = 4, RESIDENT = 4 * PROCESSORS;

struct Stream {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Work> queue;
  Graph *capture = nullptr;
  bool closed = false;

  void run() {
    for (Lock lock(mutex); changed.wait(lock, [&] { return closed || !queue.empty(); }), !queue.empty(); changed.notify_all()) {
      Work &work = queue.front();
      lock.unlock(), work(), lock.lock();
      queue.pop_front();
    }
  }
};

struct Event {
  std::shared_future<void> passed;
  Graph *capture = nullptr;
};

struct Memory {
  size_t bytes;
  int file;  // -1 for a pool's.
};

struct Handle {
  int process, file, gpu;
  size_t bytes;
  char padding[40];
};

struct Pair {
  unsigned x, y;
};

// Leaked, because threads use them until the process ends.
static auto &tables = *new std::mutex;
static auto &memories = *new std::map<Address, Memory>;
static auto &streams = *new std::set<Stream *>;
static int contexts[16];
static thread_local int *current;

static int gpu() { return current - contexts; }
static bool no_peers() { return getenv("STAND_IN_NO_PEERS"); }

static Stream *new_stream() {
  Stream *stream = new Stream;
  Lock{tables}, streams.insert(stream);
  std::thread([=] { stream->run(), Lock{tables}, streams.erase(stream); }).detach();
  return stream;
}

static Stream *named(Stream *stream) {
  static Stream *const legacy = new_stream();
  return stream ? stream : legacy;
}

int enqueue(void *handle, Work work) {
  Stream *stream = named((Stream *)handle);
  if (stream->capture) return Lock{tables}, stream->capture->push_back(work), 0;
  Lock lock(stream->mutex);
  stream->queue.push_back(work);
  return stream->changed.notify_all(), 0;
}

static int map(Address *address, size_t bytes, int file) {
  *address = (Address)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
  if (*address == MAP_FAILED) return OUT_OF_MEMORY;
  return Lock{tables}, memories[*address] = {bytes, file}, 0;
}

static int unmap(Address address) {
  Lock lock(tables);
  const Memory memory = memories.at(address);
  memories.erase(address);
  return munmap(address, memory.bytes), close(memory.file), 0;
}

struct Entry {
  void (*run_block)(void *kernel, const void *parameter, Pair block, Pair grid), *kernel;
  size_t parameter_bytes;
};

static int launch(void *function, Pair grid, Stream *stream, void **parameters) {
  const Entry entry = *(Entry *)function;
  const std::string parameter((char *)parameters[0], entry.parameter_bytes);
  return enqueue(stream, [=] {
    // Blocks start from the last, as nothing promises their order.
    std::atomic<int> left = grid.x * grid.y;
    std::vector<std::thread> processors(left <= RESIDENT ? int(left) : 2);
    for (auto &processor : processors)
      processor = std::thread([&] {
        for (int block; (block = --left) >= 0;) entry.run_block(entry.kernel, parameter.data(), {block % grid.x, block / grid.x}, grid);
      });
    for (auto &processor : processors) processor.join();
  });
}

extern "C" {

int cuInit(unsigned) { return 0; }
int cuGetErrorName(int, const char **name) { return *name = "an error of the stand-in", 0; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }
int cuDeviceGetCount(int *count) { return *count = atoi(getenv("STAND_IN_GPUS") ?: "1"), 0; }
int cuDeviceGet(int *device, int ordinal) { return cuDeviceGetCount(device), ordinal < *device ? *device = ordinal, 0 : 101; }
int cuDeviceGetName(char *name, int, int) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int) { return *bytes = 4ull << 30, 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, device, 16), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) { return *value = attribute == 16 ? PROCESSORS : 1, 0; }
int cuDeviceCanAccessPeer(int *can, int, int) { return *can = !no_peers(), 0; }
int cuDevicePrimaryCtxRetain(int **context, int device) { return *context = contexts + device, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxGetCurrent(int **context) { return *context = current, 0; }
int cuCtxSetCurrent(int *context) { return current = context, 0; }
int cuCtxEnablePeerAccess(int *, unsigned) { return no_peers() ? NO_PEER_ACCESS : 0; }
int cuCtxSynchronize() { return 0; }

int cuStreamCreate(Stream **stream, unsigned) { return *stream = new_stream(), 0; }
int cuStreamDestroy_v2(Stream *stream) { return Lock{stream->mutex}, stream->closed = true, stream->changed.notify_all(), 0; }

int cuDriverGetVersion(int *version) { return *version = 12000, 0; }

int cuStreamQuery(Stream *stream) {
  Lock lock((stream = named(stream))->mutex);
  return stream->capture ? ILLEGAL_IN_CAPTURE : stream->queue.empty() ? 0 : NOT_READY;
}

int cuStreamSynchronize(Stream *stream) {
  Lock lock((stream = named(stream))->mutex);
  return stream->capture ? ILLEGAL_IN_CAPTURE : (stream->changed.wait(lock, [=] { return stream->queue.empty(); }), 0);
}

int cuEventCreate(Event **event, unsigned) { return *event = new Event, 0; }
int cuEventDestroy_v2(Event *event) { return delete event, 0; }
int cuEventQuery(Event *event) { return event->passed.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 0 : NOT_READY; }

int cuEventRecord(Event *event, Stream *stream) {
  if ((event->capture = named(stream)->capture)) return 0;
  const auto promise = std::make_shared<std::promise<void>>();
  event->passed = promise->get_future();
  return enqueue(stream, [=] { promise->set_value(); });
}

// A graph runs in the order of capture, so waiting within one needs no work.
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
  Graph *&capture = named(stream)->capture;
  if (capture && capture != event->capture) return ISOLATION;
  if ((capture = event->capture) || !event->passed.valid()) return 0;
  return enqueue(stream, [passed = event->passed] { passed.wait(); });
}

int cuThreadExchangeStreamCaptureMode(int *) { return 0; }
int cuStreamBeginCapture_v2(Stream *stream, int) { return stream->capture = new Graph, 0; }

int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, Graph **id, void *, void *, void *) {
  return *status = (*id = named(stream)->capture) != nullptr, 0;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
  Lock lock(tables);
  *graph = stream->capture;
  for (Stream *other : streams)
    if (other->capture == *graph) other->capture = nullptr;
  return 0;
}

int cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph, unsigned long long) { return *runnable = new Graph(*graph), 0; }
int cuGraphUpload(Graph *, Stream *) { return 0; }
int cuGraphDestroy(Graph *graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph *graph) { return delete graph, 0; }

int cuGraphLaunch(Graph *graph, Stream *stream) {
  for (const Work &work : *graph) enqueue(stream, work);
  return 0;
}

int cuMemAlloc_v2(Address *address, size_t bytes) {
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  return bytes >> 33 || ftruncate(file, bytes) ? close(file), OUT_OF_MEMORY : map(address, bytes, file);
}

int cuMemAllocAsync(Address *address, size_t bytes, Stream *stream) {
  return named(stream)->capture ? ILLEGAL_IN_CAPTURE : bytes >> 33 ? OUT_OF_MEMORY : map(address, bytes + !bytes, -1);
}

int cuMemPoolCreate(void **pool, void *) { return *pool = contexts, 0; }
int cuMemPoolSetAttribute(void *, int, void *) { return 0; }
int cuMemPoolDestroy(void *) { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return cuDeviceTotalMem_v2(total, 0), *free = *total, 0; }

// What comes from a pool holds anything.
int cuMemAllocFromPoolAsync(Address *address, size_t bytes, void *, Stream *stream) {
  const int error = cuMemAllocAsync(address, bytes, stream);
  return error ? error : (memset(*address, 0xa5, bytes), 0);
}

int cuMemFree_v2(Address address) { return unmap(address); }
int cuMemFreeAsync(Address address, Stream *stream) { return enqueue(stream, [=] { unmap(address); }); }
int cuMemHostRegister_v2(void *, size_t, unsigned) { return 0; }
int cuMemHostUnregister(void *) { return 0; }
int cuMemHostGetDevicePointer_v2(Address *address, Address host, unsigned) { return *address = host, 0; }

int cuMemGetAddressRange_v2(Address *base, size_t *bytes, Address address) {
  Lock lock(tables);
  auto after = memories.upper_bound(address);
  if (after == memories.begin() || address >= (--after)->first + after->second.bytes) return NOT_FOUND;
  return *base = after->first, *bytes = after->second.bytes, 0;
}

int cuIpcGetMemHandle(Handle *handle, Address base) {
  Lock lock(tables);
  *handle = {getpid(), memories.at(base).file, gpu(), memories.at(base).bytes};
  return handle->file < 0 ? INVALID_VALUE : 0;
}

int cuIpcOpenMemHandle_v2(Address *address, Handle handle, unsigned) {
  if (handle.gpu != gpu() && no_peers()) return NO_PEER_ACCESS;
  const std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return file < 0 ? INVALID_VALUE : map(address, handle.bytes, file);
}

int cuIpcCloseMemHandle(Address address) { return unmap(address); }
int cuMemsetD8Async(Address to, char byte, size_t bytes, Stream *stream) { return enqueue(stream, [=] { memset(to, byte, bytes); }); }
int cuMemcpyAsync(Address to, Address from, size_t bytes, Stream *stream) { return enqueue(stream, [=] { memcpy(to, from, bytes); }); }
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream *stream) { return cuMemcpyAsync(to, from, bytes, stream); }

int cuMemcpyHtoDAsync_v2(Address to, Address from, size_t bytes, Stream *stream) {
  return enqueue(stream, [to, data = std::make_shared<std::string>(from, bytes)] { data->copy(to, data->size()); });
}

int cuMemcpyDtoHAsync_v2(Address to, Address from, size_t bytes, Stream *stream) {
  return cuMemcpyAsync(to, from, bytes, stream), cuStreamSynchronize(stream);
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *data) { return enqueue(stream, [=] { function(data); }); }

struct WordOp {
  int operation;
  void *address;
  long long value, rest[3];
};

int cuStreamBatchMemOp_v2(Stream *stream, unsigned count, WordOp *ops, unsigned) {
  constexpr int WRITE_32 = 2;
  return enqueue(stream, [ops = std::vector(ops, ops + count)] {
    for (const WordOp &op : ops)
      if (op.operation == WRITE_32) __atomic_store_n((unsigned *)op.address, op.value, __ATOMIC_RELEASE);
      else while (__atomic_load_n((long long *)op.address, __ATOMIC_ACQUIRE) < op.value) usleep(20);
  });
}

int cuModuleLoadData(void **module, const char *path) { return (*module = dlopen(path, RTLD_NOW)) ? 0 : NOT_FOUND; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return (*function = dlsym(module, (name + std::string("_entry")).c_str())) ? 0 : NOT_FOUND; }

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned, unsigned, unsigned, unsigned, unsigned, Stream *stream, void **parameters, void **) {
  return launch(function, {x, y}, stream, parameters);
}

int cuLaunchCooperativeKernel(void *function, unsigned x, unsigned y, unsigned, unsigned, unsigned, unsigned, unsigned, Stream *stream, void **parameters) {
  return x * y > RESIDENT ? TOO_LARGE : launch(function, {x, y}, stream, parameters);
}
}
