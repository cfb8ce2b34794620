void fail(const char *what, const char *why) {
  fprintf(stderr, "%s failed: %s\n", what, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void check(cudaError_t code, const char *what) {
  if (code != cudaSuccess) fail(what, cudaGetErrorString(code));
}

void check(ncclResult_t code, const char *what) {
  if (code != ncclSuccess) fail(what, ncclGetErrorString(code));
}

#define CHECK(call) check(call, #call)

ncclComm_t comm;
cudaStream_t stream;
size_t block_len, chunk_len;
float *input_memory, *output_memory, *scratch_memory;

// The last chunks of a block may be short or empty.
struct Chunk {
  float *data;
  size_t len;
};

size_t edge(size_t chunk) { return std::min(chunk * chunk_len, block_len); }
Chunk input(int block, int chunk) { return {input_memory + block * block_len + edge(chunk), edge(chunk + 1) - edge(chunk)}; }
Chunk output(int block, int chunk) { return {output_memory + block * block_len + edge(chunk), edge(chunk + 1) - edge(chunk)}; }
Chunk scratch(int slot, int chunk) { return {scratch_memory + slot * chunk_len, edge(chunk + 1) - edge(chunk)}; }

// The messages of a group all run at the same time.
void begin_group() { CHECK(ncclGroupStart()); }
void end_group() { CHECK(ncclGroupEnd()); }

void send_to(int peer, Chunk chunk) {
  if (chunk.len) CHECK(ncclSend(chunk.data, chunk.len, ncclFloat, peer, comm, stream));
}

void receive_from(int peer, Chunk chunk) {
  if (chunk.len) CHECK(ncclRecv(chunk.data, chunk.len, ncclFloat, peer, comm, stream));
}

void copy(Chunk to, Chunk from) {
  CHECK(cudaMemcpyAsync(to.data, from.data, to.len * sizeof(float), cudaMemcpyDeviceToDevice, stream));
}

const int BLOCKS = 1024, THREADS = 256;
#define FOR_EACH(index, len) \
  for (size_t index = size_t(blockIdx.x) * THREADS + threadIdx.x; index < (len); index += BLOCKS * THREADS)

struct Terms {
  const float *of[MOST_TERMS];
  int count;
};

// Adds along a binary tree, ((a + b) + (c + d)) + e, as Tutti does.
__global__ void add(Chunk to, Terms terms) {
  FOR_EACH(index, to.len) {
    float values[MOST_TERMS];
    for (int term = 0; term < MOST_TERMS; term++) values[term] = term < terms.count ? terms.of[term][index] : -0.0f;
    for (int apart = 1; apart < MOST_TERMS; apart *= 2)
      for (int left = 0; left + apart < MOST_TERMS; left += 2 * apart) values[left] += values[left + apart];
    to.data[index] = values[0];
  }
}

void sum(Chunk to, std::initializer_list<Chunk> from) {
  Terms terms = {};
  for (Chunk term : from) terms.of[terms.count++] = term.data;
  add<<<BLOCKS, THREADS, 0, stream>>>(to, terms);
  CHECK(cudaGetLastError());
}

// A block of a buffer: its id, and the ranks whose data are summed in it.
struct Block {
  int id;
  std::vector<int> ranks;
};

struct Rank {
  void (*run)();
  std::vector<Block> inputs, outputs;
};

// The schedule.
