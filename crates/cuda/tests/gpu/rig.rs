//! Starts ranks in the ways that they can be placed on GPUs.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, LazyLock};

use tutti_ccl::Communicator;
use tutti_cuda::cudarc::driver::{CudaContext, CudaStream, sys};
use tutti_cuda::{GpuCommunicator, open_device, open_device_for};

use crate::job::{self, Job};
use crate::{skip, stand_in};

/// Opening a GPU here would cost the ranks their turns on it.
static REAL_GPUS: LazyLock<usize> =
    LazyLock::new(|| match open_device(usize::MAX >> 40).unwrap_err().to_string() {
        why if why.contains("there is no GPU") => 0,
        _ => CudaContext::device_count().unwrap() as usize,
    });

/// A rig is words: `threads` or `processes`, the ranks, the GPUs as `on-N`, and any of `staged`, `no-peers`,
/// `two-hosts` and a GPU transport. `None` if this machine cannot be it.
pub fn start(rig: &str, more: &[(&str, &str)]) -> Option<Job> {
    let words: Vec<_> = rig.split(' ').collect();
    let (ranks, gpus) = (words[1].parse().unwrap(), words[2].trim_start_matches("on-"));
    let visible = (0..gpus.parse().unwrap()).map(|gpu: usize| gpu.to_string()).collect::<Vec<_>>().join(",");
    let mut variables = match *REAL_GPUS {
        0 => {
            skip::skip("gpu", format!("there is none, so {rig:?} runs on the stand-in"));
            stand_in::variables()
        }
        real if real < gpus.parse().unwrap() || words.contains(&"no-peers") => {
            skip::skip("gpus", format!("this machine cannot be {rig:?}"));
            return None;
        }
        _ => Vec::new(),
    };
    variables.extend([
        ("STAND_IN_GPUS", gpus),
        ("CUDA_VISIBLE_DEVICES", &visible),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
    ]);
    variables.extend(words[3..].iter().map(|&word| match word {
        "staged" => ("TUTTI_SINGLE_COPY", "off"),
        "no-peers" => ("STAND_IN_NO_PEERS", "1"),
        "two-hosts" => ("TUTTI_SECRET", "of a test"),
        transport => ("TUTTI_GPU_TRANSPORT", transport),
    }));
    variables.extend(more);
    let (mut job, processes) = (Job::new(rig), if words[0] == "threads" { 1 } else { ranks });
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    for rank in 0..processes {
        // NCCL runs ranks on one GPU only if it takes them for hosts.
        let (id, host) = (format!("{}-{rank}", job.name), (rank % 2).to_string());
        let mut own = [&variables[..], &[("NCCL_HOSTID", &id)]].concat();
        own.extend(
            [("TUTTI_HOST", &*host), ("TUTTI_ADDR", &port)]
                .into_iter()
                .filter(|_| words.contains(&"two-hosts")),
        );
        job.add(rank, processes, &own);
    }
    Some(job)
}

/// One rank of a rig.
pub struct Rank<'a> {
    pub rig: &'a str,
    pub comm: &'a Communicator,
    pub stream: Arc<CudaStream>,
    pub gpu: GpuCommunicator<'a>,
}

/// In a process that [`start`] has started, runs its ranks and exits.
pub fn if_rank(body: impl Fn(&mut Rank) + Sync) {
    job::if_rank(|rig| {
        let run = |comm: &Communicator| {
            let context = open_device_for(comm).unwrap();
            // SAFETY: each buffer is used on one stream. A graph cannot wait for cudarc's events from before it.
            unsafe { context.disable_event_tracking() };
            let stream = context.new_stream().unwrap();
            body(&mut Rank { rig, comm, gpu: GpuCommunicator::new(comm, stream.clone()).unwrap(), stream });
            Ok(())
        };
        match rig.split(' ').collect::<Vec<_>>()[..] {
            ["threads", ranks, ..] => drop(Communicator::run_threads(ranks.parse().unwrap(), run).unwrap()),
            _ => run(&Communicator::world().unwrap()).unwrap(),
        }
    });
}

pub fn on(rigs: &[&str], body: impl Fn(&mut Rank) + Sync) {
    if_rank(body);
    rigs.iter().filter_map(|rig| start(rig, &[])).for_each(Job::succeed);
}

/// Holds up a stream until the sender is dropped.
pub fn hold_up(stream: &CudaStream) -> Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: it is the box that was leaked below.
        _ = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) }.recv();
    }
    let (sender, receiver) = channel::<()>();
    // SAFETY: the function takes the box back.
    unsafe {
        sys::cuLaunchHostFunc(stream.cu_stream(), Some(wait), Box::into_raw(Box::new(receiver)).cast())
    }
    .result()
    .unwrap();
    sender
}
