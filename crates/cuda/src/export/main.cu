// Test data is whole numbers that differ by rank, block, place and iteration, and whose sums are exact.
__global__ void add_test_data(float *block, size_t len, int id, int rank, int iteration) {
  FOR_EACH(index, len) {
    unsigned long long bits = (index + 1) * 0x9e3779b97f4a7c15ull + (size_t(id) << 40 | size_t(rank) << 20 | iteration % 1048576);
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
    block[index] += 1 + (bits >> 40) % 1021;
  }
}

__global__ void count_wrong(const float *found, const float *expected, size_t len, unsigned long long *wrong) {
  FOR_EACH(index, len) if (found[index] != expected[index]) atomicAdd(wrong, 1);
}

__global__ void hold_up(unsigned long long nanoseconds) {
  unsigned long long began, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - began < nanoseconds);
}

void fill(float *memory, const std::vector<Block> &blocks, int iteration) {
  CHECK(cudaMemsetAsync(memory, 0, blocks.size() * block_len * sizeof(float), stream));
  for (size_t block = 0; block < blocks.size(); block++)
    for (int rank : blocks[block].ranks)
      add_test_data<<<BLOCKS, THREADS, 0, stream>>>(memory + block * block_len, block_len, blocks[block].id, rank, iteration);
}

template <typename T>
T *allocate(size_t len) {
  T *memory;
  CHECK(cudaMalloc(&memory, std::max(len, size_t(1)) * sizeof(T)));
  return memory;
}

// -1 unless the argument is absent, or a whole number up to `most`.
long long argument(int argc, char **argv, int index, long long otherwise, long long most) {
  if (index >= argc) return otherwise;
  char *end;
  errno = 0;
  const long long value = strtoll(argv[index], &end, 10);
  return errno || *end || end == argv[index] || value > most ? -1 : value;
}

void join(int rank, int size) {
  MPI_Comm host;
  int local_rank, gpus;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank);
  CHECK(cudaGetDeviceCount(&gpus));
  CHECK(cudaSetDevice(local_rank % gpus));
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  ncclUniqueId id;
  if (rank == 0) CHECK(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  CHECK(ncclCommInitRank(&comm, size, id, rank));
}

int main(int argc, char **argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const int ranks = sizeof RANKS / sizeof *RANKS;
  const long long elements = argument(argc, argv, 1, 1 << 20, 1ll << 40), iterations = argument(argc, argv, 2, 5, 1 << 30),
                  delay_ms = argument(argc, argv, 3, 0, LATE_RANKS.empty() ? 0 : 60000);
  if (size != ranks || argc > 4 || elements < 0 || iterations < 1 || delay_ms < 0) {
    if (rank == 0)
      fprintf(stderr, "%s\nusage: mpirun -n %d %s [ELEMENTS_IN_A_BLOCK [ITERATIONS%s]]\n", NAME, ranks, argv[0],
              LATE_RANKS.empty() ? "" : " [DELAY_MS, up to 60000]");
    MPI_Finalize();
    return 2;
  }
  join(rank, size);

  const Rank &own = RANKS[rank];
  const bool is_late = std::count(LATE_RANKS.begin(), LATE_RANKS.end(), rank);
  block_len = elements;
  // Chunks begin on 64 bytes, as Tutti's do.
  chunk_len = ((block_len + CHUNKS - 1) / CHUNKS + 15) / 16 * 16;
  const size_t output_len = own.outputs.size() * block_len;
  input_memory = allocate<float>(own.inputs.size() * block_len);
  output_memory = allocate<float>(output_len);
  scratch_memory = allocate<float>(SCRATCH_SLOTS * chunk_len);
  float *const expected = allocate<float>(output_len);
  unsigned long long *const counter = allocate<unsigned long long>(1), all_wrong = 0;
  cudaEvent_t began, arrived, ended;
  for (cudaEvent_t *event : {&began, &arrived, &ended}) CHECK(cudaEventCreate(event));

  if (rank == 0) puts("iteration,elements,time_ms,after_late_ms,wrong");
  // Iteration 0 makes the connections. It is checked, but not printed.
  for (int iteration = 0; iteration <= iterations; iteration++) {
    fill(input_memory, own.inputs, iteration);
    fill(expected, own.outputs, iteration);
    CHECK(cudaMemsetAsync(output_memory, 0xff, output_len * sizeof(float), stream));
    CHECK(cudaMemsetAsync(counter, 0, sizeof *counter, stream));
    CHECK(cudaStreamSynchronize(stream));
    MPI_Barrier(MPI_COMM_WORLD);

    CHECK(cudaEventRecord(began, stream));
    if (is_late && delay_ms > 0) hold_up<<<1, 1, 0, stream>>>(delay_ms * 1000000);
    CHECK(cudaEventRecord(arrived, stream));
    own.run();
    CHECK(cudaEventRecord(ended, stream));

    unsigned long long wrong;
    count_wrong<<<BLOCKS, THREADS, 0, stream>>>(output_memory, expected, output_len, counter);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpyAsync(&wrong, counter, sizeof wrong, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    float latest[2];
    CHECK(cudaEventElapsedTime(&latest[0], began, arrived));
    CHECK(cudaEventElapsedTime(&latest[1], began, ended));
    MPI_Allreduce(MPI_IN_PLACE, latest, 2, MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
    all_wrong += wrong;
    if (rank == 0 && iteration > 0) printf("%d,%zu,%.3f,%.3f,%llu\n", iteration, block_len, latest[1], latest[1] - latest[0], wrong);
  }
  if (rank == 0 && all_wrong) fprintf(stderr, "%s: %llu elements were wrong\n", NAME, all_wrong);
  CHECK(ncclCommDestroy(comm));
  MPI_Finalize();
  return all_wrong ? 1 : 0;
}
