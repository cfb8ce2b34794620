//! The ranks meet on the host, and rank 0 launches for all of them. Events tie that launch into
//! every rank's stream, so no call waits for the GPU.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::{CudaEvent, CudaStream, DevicePtr, DevicePtrMut};
use tutti_ccl::schedule::Verified;
use tutti_ccl::{Communicator, DType, Kind};

use crate::launcher::Launcher;
use crate::{Error, MAX_RANKS, Result};

/// A rank's handle for collectives on device memory. All calls are ordered on its stream.
pub struct GpuCommunicator<'a> {
    comm: &'a Communicator,
    stream: Arc<CudaStream>,
    team: Arc<Team>,
}

/// What the ranks of a GPU share.
struct Team {
    /// For each rank, that its stream has reached the call.
    arrived: Vec<CudaEvent>,
    finished: CudaEvent,
    launcher: Mutex<Launcher>,
}

/// Teams on their way from rank 0 to the other threads.
static TEAMS: Mutex<Vec<Weak<Team>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails the communicator over an error that only this rank has met.
fn tell_peers(comm: &Communicator) -> impl Fn(&Error) {
    |error| comm.abort_handle().abort(&error.to_string())
}

impl<'a> GpuCommunicator<'a> {
    /// A collective call. The ranks must be threads of one process, with streams of one context.
    pub fn new(comm: &'a Communicator, stream: Arc<CudaStream>) -> Result<Self> {
        if !comm.is_one_process() || comm.size() > MAX_RANKS {
            return Err(Error::Unavailable(format!(
                "on a GPU, ranks must be at most {MAX_RANKS} threads of one process"
            )));
        }
        let made = (comm.rank() == 0)
            .then(|| Team::new(&stream, comm.size()))
            .transpose()
            .inspect_err(tell_peers(comm))?;
        let own = [
            stream.context().cu_ctx().addr() as u64,
            made.as_ref().map_or(0, |team| Arc::as_ptr(team).addr() as u64),
        ];
        let mut all = vec![own; comm.size()];
        comm.allgather(all.as_flattened_mut())?;
        if all.iter().any(|[context, _]| *context != own[0]) {
            return Err(Error::Unavailable("all ranks must use the same GPU".into()));
        }
        let team =
            lock(&TEAMS).iter().find(|team| team.as_ptr().addr() as u64 == all[0][1]).and_then(Weak::upgrade);
        // Rank 0 keeps the team alive until here.
        comm.barrier()?;
        Ok(Self { comm, stream, team: team.ok_or(tutti_ccl::Error::PeerLeft { rank: 0 })? })
    }

    /// Enqueues the sum of all ranks' `data`, in place.
    pub fn allreduce(&mut self, data: &mut impl DevicePtrMut<f32>) -> Result<()> {
        let (stream, len) = (self.stream.clone(), data.len());
        let (address, _record_use) = data.device_ptr_mut(&stream);
        self.enqueue([address, address], [len, len]).inspect_err(tell_peers(self.comm))
    }

    /// Enqueues the sum of all ranks' `input` into `output`.
    pub fn allreduce_into(
        &mut self,
        input: &impl DevicePtr<f32>,
        output: &mut impl DevicePtrMut<f32>,
    ) -> Result<()> {
        let (stream, lengths) = (self.stream.clone(), [input.len(), output.len()]);
        let ((from, _record_read), (to, _record_write)) =
            (input.device_ptr(&stream), output.device_ptr_mut(&stream));
        self.enqueue([from, to], lengths).inspect_err(tell_peers(self.comm))
    }

    /// Waits for the stream, and reports a kernel that gave up waiting.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()?;
        match lock(&self.team.launcher).stuck_rank()? {
            None => Ok(()),
            Some(rank) => Err(tutti_ccl::Error::Aborted {
                rank,
                reason: "it stopped making progress on the GPU".into(),
            }
            .into()),
        }
    }

    fn enqueue(&mut self, [input, output]: [u64; 2], [count, room]: [usize; 2]) -> Result<()> {
        let Self { comm, stream, team } = self;
        if count != room {
            return Err(tutti_ccl::Error::Invalid(format!(
                "allreduce needs an output of {count} elements, not {room}"
            ))
            .into());
        }
        let schedule = comm.schedule_for(Kind::Allreduce, 0, DType::F32, count)?;
        team.arrived[comm.rank()].record(stream)?;
        // Once the buffers are made known, the kernel may be launched whatever else fails. This stream
        // must then wait for it, or the caller could free a buffer under it.
        let met = team.meet(comm, stream, &schedule, [count as u64, input, output]);
        let _no_launch_under_way =
            met.as_ref().inspect_err(|error| tell_peers(comm)(error)).is_err().then(|| lock(&team.launcher));
        stream.wait(&team.finished)?;
        met
    }
}

impl Team {
    fn new(stream: &Arc<CudaStream>, ranks: usize) -> Result<Arc<Self>> {
        let event = || stream.context().new_event(None);
        let team = Arc::new(Self {
            arrived: (0..ranks).map(|_| event()).collect::<std::result::Result<_, _>>()?,
            finished: event()?,
            launcher: Mutex::new(Launcher::new(stream.clone(), ranks)?),
        });
        let mut teams = lock(&TEAMS);
        teams.retain(|team| team.strong_count() > 0);
        teams.push(Arc::downgrade(&team));
        Ok(team)
    }

    /// Compares the ranks' calls, and has rank 0 launch.
    fn meet(
        &self,
        comm: &Communicator,
        stream: &CudaStream,
        schedule: &Verified,
        [count, input, output]: [u64; 3],
    ) -> Result<()> {
        let mut calls =
            [[count, schedule.fingerprint(), std::ptr::from_ref(self).addr() as u64, input, output];
                MAX_RANKS];
        let calls = &mut calls[..comm.size()];
        comm.allgather(calls.as_flattened_mut())?;
        if let Some(other) = calls.iter().position(|call| call[..3] != calls[0][..3]) {
            let another =
                if calls[other][0] == calls[0][0] { " with another algorithm or handle" } else { "" };
            let describe =
                |rank: usize, note| format!("allreduce({} x f32, sum) on the GPU{note}", calls[rank][0]);
            let (sequence, calls) = (comm.calls_made(), [describe(0, ""), describe(other, another)]);
            return Err(tutti_ccl::Error::Mismatch { sequence, ranks: [0, other], calls }.into());
        }
        if comm.rank() == 0 && count > 0 {
            let mut launcher = lock(&self.launcher);
            // A rank that has given up may have freed its buffers.
            comm.check()?;
            self.arrived[1..].iter().try_for_each(|event| stream.wait(event))?;
            let buffers = calls.iter().map(|&[.., input, output]| [input, output]);
            let in_place = buffers.clone().any(|[input, output]| input == output);
            // SAFETY: every rank has lent buffers of this length, and makes its stream wait for `finished`.
            unsafe { launcher.launch(schedule, count as usize, in_place, buffers) }?;
            self.finished.record(stream)?;
        }
        Ok(comm.barrier()?)
    }
}
