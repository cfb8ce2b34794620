//! The GPU executor against the host's, bit for bit.

#[path = "../../../tests/support/random_schedule.rs"]
mod random_schedule;
#[path = "../../../tests/support/skip.rs"]
mod skip;

use fastrand::Rng;
use tutti_ccl::schedule::Collective;
use tutti_ccl::{Algorithm, Communicator, Kind, Op};
use tutti_cuda::{Error, GpuCommunicator, open_device};

fn on_gpu(ranks: usize, rank: impl Fn(&Communicator, &mut GpuCommunicator, &Stream) + Sync) {
    let context = match open_device(0) {
        Ok(context) => context,
        Err(why) => return skip::skip("gpu", why),
    };
    let run = |comm: &Communicator| {
        let stream = context.new_stream().unwrap();
        rank(comm, &mut GpuCommunicator::new(comm, stream.clone()).unwrap(), &stream);
        Ok(())
    };
    Communicator::run_threads(ranks, run).unwrap();
}

type Stream = std::sync::Arc<tutti_cuda::cudarc::driver::CudaStream>;

#[test]
fn the_executor_compiles() {
    match tutti_cuda::compile((9, 0)) {
        Err(Error::Unavailable(why)) => skip::skip("nvrtc", why),
        compiled => assert!(compiled.unwrap().to_src().contains(".entry run_programs")),
    }
}

/// In place on odd ranks if `mixed`, and `offset` elements off alignment.
fn compare(
    comm: &Communicator,
    gpu: &mut GpuCommunicator,
    stream: &Stream,
    len: usize,
    offset: usize,
    mixed: bool,
) {
    let mut rng = Rng::with_seed((len + comm.rank()) as u64);
    let mut host: Vec<f32> = (0..offset + len + 1).map(|_| rng.f32() - 0.5).collect();
    let (input, mut output) = (stream.clone_htod(&host).unwrap(), stream.clone_htod(&host).unwrap());
    let range = offset..offset + len;
    if mixed && comm.rank() % 2 == 1 {
        gpu.allreduce(&mut output.slice_mut(range.clone())).unwrap();
    } else {
        gpu.allreduce_into(&input.slice(range.clone()), &mut output.slice_mut(range.clone())).unwrap();
    }
    let found = stream.clone_dtoh(&output).unwrap();
    gpu.synchronize().unwrap();
    comm.allreduce(&mut host[range], Op::Sum).unwrap();
    assert!(found == host, "{} on {} ranks, {len} elements", comm.last_route().unwrap(), comm.size());
}

#[test]
fn every_schedule_gives_the_bits_of_the_host() {
    for ranks in [1, 2, 3, 4, 8, 11] {
        on_gpu(ranks, |comm, gpu, stream| {
            for algorithm in Algorithm::all_for(Kind::Allreduce).map(Some).chain([None]) {
                comm.use_algorithm(Kind::Allreduce, algorithm).unwrap();
                for (len, offset, mixed) in
                    [(0, 0, false), (1, 0, true), (1023, 1, false), (70_001, 0, true), (3_000_003, 0, false)]
                {
                    compare(comm, gpu, stream, len, offset, mixed);
                }
            }
            let mut rng = Rng::with_seed(6);
            for _ in 0..10 {
                let schedule = random_schedule::random_schedule(
                    Collective::new(Kind::Allreduce, ranks).unwrap(),
                    &mut rng,
                );
                comm.use_schedule(schedule.verify().unwrap()).unwrap();
                compare(comm, gpu, stream, rng.usize(..2_000_000), rng.usize(..5), rng.bool());
            }
        });
    }
}

#[test]
fn ranks_that_disagree_get_an_error_and_launch_nothing() {
    on_gpu(3, |comm, gpu, stream| {
        let mut data = stream.alloc_zeros::<f32>(if comm.rank() == 2 { 99 } else { 100 }).unwrap();
        let error = gpu.allreduce(&mut data).unwrap_err().to_string();
        assert!(
            error.contains(
                "rank 0 called allreduce(100 x f32, sum) on the GPU, but rank 2 called allreduce(99"
            ),
            "{error}"
        );
        gpu.synchronize().unwrap();
    });
}
