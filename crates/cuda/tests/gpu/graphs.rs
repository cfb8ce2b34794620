//! Calls keep the order of streams, do not wait for them, and can be captured.

use std::sync::{Arc, OnceLock};

use tutti_ccl::Op;
use tutti_cuda::GpuCommunicator;
use tutti_cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use tutti_cuda::cudarc::driver::{CudaEvent, CudaGraph, CudaStream};

use crate::case::download;
use crate::rig::{Rank, hold_up, on};

pub fn begin_capture(stream: &CudaStream) {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
}

pub fn end_capture(stream: &Arc<CudaStream>) -> CudaGraph {
    stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .unwrap()
        .unwrap()
}

/// Sums everybody's rank plus `round`, in a small and in a large buffer, by whatever `replay` does with the calls.
fn sum_in_rounds<G>(
    rank: &mut Rank,
    capture: impl FnOnce(&mut Rank, &mut dyn FnMut(&mut Rank)) -> G,
    replay: impl Fn(&Rank, &G),
) {
    let (me, ranks) = (rank.comm.rank(), rank.comm.size());
    let mut buffers = [100, 300_001].map(|len| rank.stream.alloc_zeros::<f32>(len).unwrap());
    rank.stream.synchronize().unwrap();
    let graph = capture(rank, &mut |rank| {
        buffers.iter_mut().for_each(|data| rank.gpu.allreduce(data, Op::Sum).unwrap())
    });
    for round in 0..4 {
        for data in &mut buffers {
            rank.stream.memcpy_htod(&vec![(me + round) as f32; data.len()], data).unwrap();
        }
        replay(rank, &graph);
        let sum = (ranks * round + ranks * (ranks - 1) / 2) as f32;
        assert!(
            buffers.iter().all(|data| download(rank, data).iter().all(|&found| found == sum)),
            "{}, round {round}",
            rank.rig
        );
        // A call that is not captured goes between replays.
        rank.gpu.allreduce(&mut buffers[round % 2], Op::Sum).unwrap();
    }
    rank.gpu.synchronize().unwrap();
}

#[test]
fn each_rank_replays_a_graph_of_its_own() {
    let rigs = [
        "threads 3 on-1",
        "threads 2 on-1 staged",
        "processes 2 on-1",
        "processes 2 on-1 apart",
        "threads 2 on-2",
        "processes 2 on-1 host",
        "processes 2 on-1 nccl",
    ];
    on(&rigs, |rank| {
        let capture = |rank: &mut Rank, calls: &mut dyn FnMut(&mut Rank)| {
            begin_capture(&rank.stream);
            calls(rank);
            end_capture(&rank.stream)
        };
        sum_in_rounds(rank, capture, |_, graph| graph.launch().unwrap());
    });
}

#[test]
fn threads_share_one_graph() {
    static FORK: OnceLock<CudaEvent> = OnceLock::new();
    on(&["threads 4 on-1"], |rank| {
        let capture = |rank: &mut Rank, calls: &mut dyn FnMut(&mut Rank)| {
            let is_first = rank.comm.rank() == 0;
            if is_first {
                begin_capture(&rank.stream);
                FORK.get_or_init(|| rank.stream.record_event(None).unwrap());
            }
            rank.stream.wait(FORK.wait()).unwrap();
            calls(rank);
            // The others' streams only wait for the first, so they have joined it already.
            let graph = is_first.then(|| end_capture(&rank.stream));
            rank.comm.barrier().unwrap();
            graph
        };
        sum_in_rounds(rank, capture, |rank, graph| {
            rank.stream.synchronize().unwrap();
            rank.comm.barrier().unwrap();
            graph
                .iter()
                .try_for_each(|graph| graph.launch().and_then(|()| rank.stream.synchronize()))
                .unwrap();
            rank.comm.barrier().unwrap();
        });
    });
}

#[test]
fn threads_share_one_stream() {
    on(&["threads 3 on-1"], |rank| {
        let stream = rank.stream.context().default_stream();
        let mut gpu = GpuCommunicator::new(rank.comm, stream.clone()).unwrap();
        let mut data = stream.clone_htod(&[rank.comm.rank() as f32; 999]).unwrap();
        (0..3).for_each(|_| gpu.allreduce(&mut data, Op::Sum).unwrap());
        assert_eq!(stream.clone_dtoh(&data).unwrap(), [27.0; 999]);
    });
}

#[test]
fn calls_return_while_a_stream_is_held_up_and_then_see_its_data() {
    on(
        &[
            "threads 3 on-1",
            "processes 2 on-1",
            "processes 2 on-1 apart",
            "processes 2 on-1 host",
            "processes 2 on-1 nccl",
        ],
        |rank| {
            let (me, ranks) = (rank.comm.rank(), rank.comm.size());
            let (ones, mut data) = (
                rank.stream.clone_htod(&[1f32; 5000]).unwrap(),
                rank.stream.alloc_zeros::<f32>(5000).unwrap(),
            );
            // The first call loads a kernel, which may wait for the GPU.
            rank.gpu.allreduce(&mut data, Op::Sum).unwrap();
            for late in 0..ranks {
                rank.gpu.synchronize().unwrap();
                let hold = (me == late).then(|| hold_up(&rank.stream));
                rank.stream.memcpy_dtod(&ones, &mut data).unwrap();
                let len = 4000 + late;
                (0..3).for_each(|_| rank.gpu.allreduce(&mut data.slice_mut(..len), Op::Sum).unwrap());
                rank.comm.barrier().unwrap();
                drop(hold);
                assert_eq!(download(rank, &data)[len - 1..=len], [ranks.pow(3) as f32, 1.0]);
            }
        },
    );
}

#[test]
fn work_goes_on_when_its_handle_is_dropped() {
    on(&["threads 2 on-1 staged", "processes 2 on-1"], |rank| {
        let mut gpu = GpuCommunicator::new(rank.comm, rank.stream.clone()).unwrap();
        let mut data = rank.stream.clone_htod(&[1f32; 5000]).unwrap();
        gpu.allreduce(&mut data, Op::Sum).unwrap();
        let hold = (rank.comm.rank() == 1).then(|| hold_up(&rank.stream));
        gpu.allreduce(&mut data, Op::Sum).unwrap();
        drop(gpu);
        rank.comm.barrier().unwrap();
        drop(hold);
        assert_eq!(download(rank, &data), [4.0; 5000]);
        rank.comm.barrier().unwrap();
    });
}
