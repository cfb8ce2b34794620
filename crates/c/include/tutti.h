// Tutti's C API. It follows NCCL's, and also works on the host's memory.
// This file is generated from the library's source by cbindgen.
//
// Buffers. With TUTTI_HOST as the stream they are the host's, and a call returns when it is done. With a CUDA
// stream they are a GPU's, and a call returns when all ranks have made it and it is enqueued. They must have the
// sizes that the counts give, and be left alone until the call is done. Blocks follow each other without gaps.
// A call is in place if the smaller buffer is this rank's block of the larger. Any other overlap is an error.
//
// Pointers. Each must be valid or NULL. NULL where one is needed is an error.
//
// Threads. One thread at a time may use a communicator, apart from tuttiCommRevoke.
//
// Errors. A failed collective or message fails its communicator on all ranks, which is then only good for
// tuttiCommDestroy.

#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>

#define TUTTI_HOST ((tuttiStream_t)-1)

// NCCL's other names for types.
#define tuttiChar tuttiInt8
#define tuttiInt tuttiInt32
#define tuttiHalf tuttiFloat16
#define tuttiFloat tuttiFloat32
#define tuttiDouble tuttiFloat64

#define TUTTI_UNIQUE_ID_BYTES 128

// For tuttiCommSplit: the rank joins no group.
#define TUTTI_SPLIT_NOCOLOR -1

// What a function returns. After an error, tuttiGetLastError has the cause.
typedef enum tuttiResult_t {
  tuttiSuccess = 0,
  // There is no GPU, or CUDA, NVRTC or NCCL has failed.
  tuttiUnhandledCudaError = 1,
  // The system has refused something, or the job could not start.
  tuttiSystemError = 2,
  // A bug in Tutti.
  tuttiInternalError = 3,
  tuttiInvalidArgument = 4,
  // The ranks' calls do not go together, or the caller is a forked child.
  tuttiInvalidUsage = 5,
  // A rank has died, left or aborted.
  tuttiRemoteError = 6,
  // No function returns this. It keeps NCCL's numbers.
  tuttiInProgress = 7,
  // A wait took longer than TUTTI_TIMEOUT.
  tuttiTimeout = 8,
} tuttiResult_t;

// The type of the elements. Those that NCCL has keep its numbers.
typedef enum tuttiDataType_t {
  tuttiInt8 = 0,
  tuttiUint8 = 1,
  tuttiInt32 = 2,
  tuttiUint32 = 3,
  tuttiInt64 = 4,
  tuttiUint64 = 5,
  tuttiFloat16 = 6,
  tuttiFloat32 = 7,
  tuttiFloat64 = 8,
  tuttiBfloat16 = 9,
  tuttiFloat8e4m3 = 10,
  tuttiFloat8e5m2 = 11,
  tuttiInt16 = 12,
  tuttiUint16 = 13,
} tuttiDataType_t;

// How a reduction combines elements. The last three are bitwise, for integers.
typedef enum tuttiRedOp_t {
  tuttiSum = 0,
  tuttiProd = 1,
  tuttiMax = 2,
  tuttiMin = 3,
  tuttiAvg = 4,
  tuttiAnd = 5,
  tuttiOr = 6,
  tuttiXor = 7,
} tuttiRedOp_t;

// One rank's handle on a group of ranks.
typedef struct tuttiComm tuttiComm;

typedef struct tuttiComm *tuttiComm_t;

// A cudaStream_t for buffers on a GPU, or TUTTI_HOST for buffers in the host's memory.
typedef void *tuttiStream_t;

// A job's address and secret.
typedef struct tuttiUniqueId {
  char internal[TUTTI_UNIQUE_ID_BYTES];
} tuttiUniqueId;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Gives every rank the reduction of all ranks' count elements.
enum tuttiResult_t tuttiAllReduce(const void *sendbuff,
                                  void *recvbuff,
                                  size_t count,
                                  enum tuttiDataType_t datatype,
                                  enum tuttiRedOp_t op,
                                  tuttiComm_t comm,
                                  tuttiStream_t stream);

// Gives the root the reduction of all ranks' count elements. Elsewhere recvbuff is unused.
enum tuttiResult_t tuttiReduce(const void *sendbuff,
                               void *recvbuff,
                               size_t count,
                               enum tuttiDataType_t datatype,
                               enum tuttiRedOp_t op,
                               int root,
                               tuttiComm_t comm,
                               tuttiStream_t stream);

// Gives every rank the root's count elements. Elsewhere sendbuff is unused.
enum tuttiResult_t tuttiBroadcast(const void *sendbuff,
                                  void *recvbuff,
                                  size_t count,
                                  enum tuttiDataType_t datatype,
                                  int root,
                                  tuttiComm_t comm,
                                  tuttiStream_t stream);

// tuttiBroadcast in place.
enum tuttiResult_t tuttiBcast(void *buff,
                              size_t count,
                              enum tuttiDataType_t datatype,
                              int root,
                              tuttiComm_t comm,
                              tuttiStream_t stream);

// Gives every rank the sendcount elements of each, in rank order.
enum tuttiResult_t tuttiAllGather(const void *sendbuff,
                                  void *recvbuff,
                                  size_t sendcount,
                                  enum tuttiDataType_t datatype,
                                  tuttiComm_t comm,
                                  tuttiStream_t stream);

// Gives rank r the reduction of everybody's block r, of recvcount elements.
enum tuttiResult_t tuttiReduceScatter(const void *sendbuff,
                                      void *recvbuff,
                                      size_t recvcount,
                                      enum tuttiDataType_t datatype,
                                      enum tuttiRedOp_t op,
                                      tuttiComm_t comm,
                                      tuttiStream_t stream);

// Gives rank r everybody's block r, of count elements, in rank order.
enum tuttiResult_t tuttiAlltoAll(const void *sendbuff,
                                 void *recvbuff,
                                 size_t count,
                                 enum tuttiDataType_t datatype,
                                 tuttiComm_t comm,
                                 tuttiStream_t stream);

// Gives the root the count elements of each rank, in rank order. Elsewhere recvbuff is unused.
enum tuttiResult_t tuttiGather(const void *sendbuff,
                               void *recvbuff,
                               size_t count,
                               enum tuttiDataType_t datatype,
                               int root,
                               tuttiComm_t comm,
                               tuttiStream_t stream);

// Gives rank r the root's block r, of count elements. Elsewhere sendbuff is unused.
enum tuttiResult_t tuttiScatter(const void *sendbuff,
                                void *recvbuff,
                                size_t count,
                                enum tuttiDataType_t datatype,
                                int root,
                                tuttiComm_t comm,
                                tuttiStream_t stream);

// Gives rank r the reduction of the count elements of ranks 0 to r.
enum tuttiResult_t tuttiScan(const void *sendbuff,
                             void *recvbuff,
                             size_t count,
                             enum tuttiDataType_t datatype,
                             enum tuttiRedOp_t op,
                             tuttiComm_t comm,
                             tuttiStream_t stream);

// tuttiAllGather with counts[r] elements from rank r. All ranks pass the same counts.
enum tuttiResult_t tuttiAllGatherv(const void *sendbuff,
                                   void *recvbuff,
                                   const size_t *counts,
                                   enum tuttiDataType_t datatype,
                                   tuttiComm_t comm,
                                   tuttiStream_t stream);

// tuttiReduceScatter with counts[r] elements for rank r. All ranks pass the same counts.
enum tuttiResult_t tuttiReduceScatterv(const void *sendbuff,
                                       void *recvbuff,
                                       const size_t *counts,
                                       enum tuttiDataType_t datatype,
                                       enum tuttiRedOp_t op,
                                       tuttiComm_t comm,
                                       tuttiStream_t stream);

// tuttiAlltoAll with sendcounts[r] elements to rank r and recvcounts[r] from it. It has no in-place form.
enum tuttiResult_t tuttiAlltoAllv(const void *sendbuff,
                                  const size_t *sendcounts,
                                  void *recvbuff,
                                  const size_t *recvcounts,
                                  enum tuttiDataType_t datatype,
                                  tuttiComm_t comm,
                                  tuttiStream_t stream);

// With TUTTI_HOST, returns when all ranks have called it. Otherwise no stream passes it before all have reached it.
enum tuttiResult_t tuttiBarrier(tuttiComm_t comm, tuttiStream_t stream);

// Sends count elements to a rank. From a GPU, it waits for the stream and sends through the host's memory.
enum tuttiResult_t tuttiSend(const void *sendbuff,
                             size_t count,
                             enum tuttiDataType_t datatype,
                             int peer,
                             tuttiComm_t comm,
                             tuttiStream_t stream);

// Receives exactly count elements from a rank. It waits for them, also on a GPU.
enum tuttiResult_t tuttiRecv(void *recvbuff,
                             size_t count,
                             enum tuttiDataType_t datatype,
                             int peer,
                             tuttiComm_t comm,
                             tuttiStream_t stream);

// Joins the job that `tutti run`, mpirun, srun or torchrun started. Without a launcher, it has one rank.
enum tuttiResult_t tuttiCommInitWorld(tuttiComm_t *comm);

// Makes the id for tuttiCommInitRank. Call it on the host of rank 0, and pass the id to all ranks.
enum tuttiResult_t tuttiGetUniqueId(struct tuttiUniqueId *uniqueId);

// Joins the job with this id, and returns when all of its ranks have. In a group, comm is set by tuttiGroupEnd.
enum tuttiResult_t tuttiCommInitRank(tuttiComm_t *comm, int nranks, struct tuttiUniqueId commId, int rank);

// Makes nranks communicators in this process, for as many threads or for calls in a group. Each uses the GPU
// of its first buffer, so devlist is unused and may be NULL.
enum tuttiResult_t tuttiCommInitAll(tuttiComm_t *comms, int nranks, const int *devlist);

// Divides the ranks into groups by color, ordered by key and then by rank. With TUTTI_SPLIT_NOCOLOR, newcomm
// becomes NULL. It always blocks, also in a group. config must be NULL.
enum tuttiResult_t tuttiCommSplit(tuttiComm_t comm, int color, int key, tuttiComm_t *newcomm, const void *config);

// Frees a communicator, and waits for no peer. Work in a GPU's stream goes on. NULL is ignored.
enum tuttiResult_t tuttiCommDestroy(tuttiComm_t comm);

// Fails a communicator on all ranks, which ends their waits. Any thread may call this while another is in a call.
enum tuttiResult_t tuttiCommRevoke(tuttiComm_t comm);

// tuttiCommRevoke, then tuttiCommDestroy.
enum tuttiResult_t tuttiCommAbort(tuttiComm_t comm);

// Sets asyncError to the communicator's error, if any rank has failed. A call that fails on the GPU lets its stream
// go on, so its output counts only if this finds no error after the stream has passed it.
enum tuttiResult_t tuttiCommGetAsyncError(tuttiComm_t comm, enum tuttiResult_t *asyncError);

// The number of ranks.
enum tuttiResult_t tuttiCommCount(tuttiComm_t comm, int *count);

// This rank's number, from 0.
enum tuttiResult_t tuttiCommUserRank(tuttiComm_t comm, int *rank);

// This rank's number among those of its host, by which to choose a GPU.
enum tuttiResult_t tuttiCommLocalRank(tuttiComm_t comm, int *rank);

// Allocates zeroed memory that peers use without a copy: on the host if device is negative, and otherwise on that
// GPU, where all ranks must call this together.
enum tuttiResult_t tuttiMemAlloc(tuttiComm_t comm, void **ptr, size_t size, int device);

// Frees memory from tuttiMemAlloc, before or after its communicator. NULL is ignored.
enum tuttiResult_t tuttiMemFree(void *ptr);

// Until tuttiGroupEnd, this thread's calls only start. So it can receive before it sends, or act for several ranks.
// Groups may nest.
enum tuttiResult_t tuttiGroupStart(void);

// Ends a group. The outermost waits for all of its calls, and returns the first error.
enum tuttiResult_t tuttiGroupEnd(void);

// A few words for a result.
const char *tuttiGetErrorString(enum tuttiResult_t result);

// The cause of this thread's last error, until its next one. As in NCCL, comm is unused and may be NULL.
const char *tuttiGetLastError(tuttiComm_t comm);

// The library's version, as major * 10000 + minor * 100 + patch.
enum tuttiResult_t tuttiGetVersion(int *version);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TUTTI_H */
