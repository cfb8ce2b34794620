// Runs the programs of the ranks that share a GPU, be they one or many. blockIdx.y picks the rank.
//
// The data is cut into segments, and block b of every rank takes the same ones, so a block only ever
// waits for block b of its peers. Each segment that it runs is a *frame*. Frames are counted in device
// memory, so that a graph can replay the launch.
//
// The structures mirror those in image.rs and launch.rs, and the constants come from kernel/mod.rs.

#include "types.cuh"

#include "primitives.cuh"
#include "arithmetic.cuh"
#include "fold.cuh"

enum Protocol : u32 {
  FREE,     // Nothing waits, so blocks need not run at the same time.
  MARKS,    // A rank publishes its progress after its data.
  PACKETS,  // Each 4 bytes of data travel in one word with a flag.
};
enum Kind : u8 { PASS, WAIT, SIGNAL, SEND, RECEIVE };
enum Area : u8 { INPUT, OUTPUT, SHELF, ARENA };

// Its operands follow it.
struct alignas(16) Instruction {
  u64 amount;  // PASS: elements over all segments. SIGNAL: the mark. SEND, RECEIVE: 8-byte units in a slot.
  u16 operands, contributions;
  Kind kind;
  u8 sources;
  bool chained, mixed;
};

struct alignas(16) Operand {
  u64 offset;  // In bytes or, for a WAIT, the mark.
  u32 rank;
  Area area;
  bool partial;
};

struct Member {
  u32 rank, begin, end;
};

struct Launch {
  const Instruction *words;
  u64 *board;
  u64 patience_ns;
  // Of each pass, the elements from `first` to `limit` are done.
  u64 first, limit;
  // The program is repeated for several runs of the buffers, each with shelves of its own.
  u64 run_len, run_shelf_bytes;
  char *areas[MAX_RANKS][4];
  u32 segment_len, segments_in_run, segments, ranks, stages_at;
  Protocol protocol;
  u32 heeds_alarm, padding;
  Member members[MAX_RANKS];
};

// A block's view of one frame.
struct Frame {
  const Launch &launch;
  u32 rank;
  u64 number;

  // Every rank has its own copy of all ranks' progress, so that it spins on its own memory.
  __device__ u64 *progress(u32 holder, u32 of) const {
    return (u64 *)launch.areas[holder][ARENA] + blockIdx.x * MAX_RANKS + of;
  }

  // Stages and inboxes have two halves, which frames use in turn.
  __device__ u64 half() const { return 2 * blockIdx.x + number % 2; }

  __device__ u64 *inbox(u32 holder, u32 sender) const {
    return (u64 *)(launch.areas[holder][ARENA] + INBOXES_AT + (half() * launch.ranks + sender) * 2 * PACKET_BYTES);
  }

  __device__ char *stage(u32 holder) const {
    if (launch.protocol == PACKETS) return dynamic_shared_memory() + holder * PACKET_BYTES;
    return launch.areas[holder][ARENA] + launch.stages_at + half() * STAGE_BYTES;
  }

  __device__ u64 at_mark(u64 mark) const { return (number << MARK_BITS) + mark + 1; }
  __device__ u64 packet_flag() const { return (number % FLAG_PERIOD + 1) << 32; }

  // Gives up at the deadline, when the peer is gone, or at the alarm.
  template <typename Ready>
  __device__ bool wait_for(u32 peer, Ready ready) const {
    u64 began = 0;
    for (u32 spins = 1; !ready(); spins++) {
      if (spins % 1024 != 0) continue;
      if (load_acquire(launch.board + ALARM)) return false;
      began = began ? began : nanoseconds();
      const bool gone = load_acquire(launch.board + GONE) >> peer & 1;
      if ((gone || nanoseconds() - began > launch.patience_ns) && !ready()) {
        store_relaxed(launch.board + VERDICT, 1 << 16 | rank << 8 | peer);
        store_release(launch.board + ALARM, 1);
        return false;
      }
    }
    return true;
  }

  __device__ bool reach(u32 peer, i64 goal) const {
    const u64 *const word = progress(rank, peer);
    return wait_for(peer, [=] { return i64(load_acquire(word)) >= goal; });
  }

  __device__ void publish(u64 value, bool with_writes) const {
    __syncthreads();
    if (threadIdx.x >= launch.ranks) return;
    if (with_writes) store_release(progress(threadIdx.x, rank), value);
    else store_relaxed(progress(threadIdx.x, rank), value);
  }

  // This frame's halves are free once all ranks have ended the frame before the last.
  __device__ bool begin() const {
    return !__syncthreads_or(threadIdx.x < launch.ranks && !reach(threadIdx.x, i64((number - 1) << MARK_BITS)));
  }

  __device__ void end() const {
    // An inbox is wiped before its flags come round again.
    const bool wipes = number % FLAG_PERIOD < 2 && blockIdx.x < PACKET_BLOCKS;
    if (wipes) {
      __syncthreads();
      for (u32 word = threadIdx.x; word < launch.ranks * PACKET_BYTES / 4; word += blockDim.x) inbox(rank, 0)[word] = 0;
    }
    // Packets that have been read need no fence, which would take as long as the rest of the frame.
    publish((number + 1) << MARK_BITS, wipes || launch.protocol == MARKS);
  }

  // Moves slots from this block's shared memory to their readers' inboxes, or from its own inbox to there.
  __device__ bool move_packets(Instruction instruction, const Operand *slots) const {
    __syncthreads();
    const u32 units = instruction.amount;
    const u64 flag = packet_flag();
    for (u32 index = threadIdx.x; index < units * instruction.operands; index += blockDim.x) {
      const Operand slot = slots[index / units];
      const u32 word = slot.offset / 4 + 2 * (index % units);
      if (instruction.kind == SEND) {
        const u32 *const data = (u32 *)stage(rank) + word;
        store_pair(inbox(slot.rank, rank) + word, flag | data[0], flag | data[1]);
        continue;
      }
      const u64 *const packets = inbox(rank, slot.rank) + word;
      u64 first, second;
      const auto have_come = [&] {
        load_pair(packets, first, second);
        return ((first ^ flag) | (second ^ flag)) >> 32 == 0;
      };
      if (!wait_for(slot.rank, have_come)) return false;
      u32 *const data = (u32 *)stage(slot.rank) + word;
      data[0] = first;
      data[1] = second;
    }
    return true;
  }

  __device__ char *address(Operand operand, u64 run, u64 done) const {
    char *const start = launch.areas[operand.rank][operand.area] + operand.offset;
    switch (operand.area) {
      case ARENA: return stage(operand.rank) + operand.offset;
      case SHELF: return start + run * launch.run_shelf_bytes + (done - launch.first) * (operand.partial ? sizeof(A) : sizeof(T));
      default: return start + (run * launch.run_len + done) * sizeof(T);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR) run_programs(const __grid_constant__ Launch launch) {
  __shared__ Pass pass;
  const Member member = launch.members[blockIdx.y];
  const bool has_frames = launch.protocol != FREE;
  // A peer that has given up may be using its buffers for something else.
  if (launch.heeds_alarm && __syncthreads_or(threadIdx.x == 0 && load_acquire(launch.board + ALARM))) return;
  Frame frame{launch, member.rank, 0};
  if (has_frames) frame.number = *frame.progress(member.rank, member.rank) >> MARK_BITS;

  for (u32 segment = blockIdx.x; segment < launch.segments; segment += gridDim.x, frame.number++) {
    if (has_frames && !frame.begin()) return;
    const u32 run = segment / launch.segments_in_run;
    const u64 done = launch.first + u64(segment % launch.segments_in_run) * launch.segment_len;
    for (u32 next = member.begin; next < member.end;) {
      const Instruction instruction = launch.words[next];
      const Operand *const operands = (const Operand *)(launch.words + next + 1);
      const bool has_operand = threadIdx.x < instruction.operands;
      next += 1 + instruction.operands;
      if (instruction.kind == PASS) {
        const u64 end = min(instruction.amount, launch.limit);
        if (done >= end) continue;
        __syncthreads();
        u64 addresses = 0;
        for (u32 index = threadIdx.x; index < instruction.operands; index += blockDim.x) {
          const Operand operand = operands[index];
          pass.partial[index] = operand.partial;
          addresses |= u64(pass.operands[index] = frame.address(operand, run, done));
        }
        const bool aligned = !__syncthreads_or(addresses % 16 != 0);
        const Shape shape{instruction.sources, instruction.operands, instruction.contributions, instruction.chained};
        fold(pass, shape, min(end - done, u64(launch.segment_len)), aligned, instruction.mixed);
      } else if (instruction.kind == SIGNAL) {
        frame.publish(frame.at_mark(instruction.amount), true);
      } else if (instruction.kind == WAIT) {
        const Operand goal = has_operand ? operands[threadIdx.x] : Operand{};
        if (__syncthreads_or(has_operand && !frame.reach(goal.rank, frame.at_mark(goal.offset)))) return;
      } else if (__syncthreads_or(!frame.move_packets(instruction, operands))) {
        return;
      }
    }
    if (has_frames) frame.end();
  }
}
