//! The transport for GPUs that cannot address each other: NCCL carries a schedule's messages, and the executor does its sums.

mod script;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use rustc_hash::FxHashMap;
use tutti_ccl::offload::{Attendance, Offload};
use tutti_ccl::schedule::cost::Model;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{DType, Kind, Op};
use tutti_vendor::nccl::{Calling, Comm, Nccl, UniqueId};
use tutti_vendor::xccl::{Collective, Dialect};

use crate::board::{Board, Word};
use crate::driver::Scratch;
use crate::job::{Job, OwnedCounts, Ran};
use crate::kernel::{Areas, Functions, Programs, Scope, Variant, Venue};
use crate::watchdog::Ward;
use crate::{Error, MAX_PEERS, Result};
use script::{Rounds, SCRATCH_BYTES, Script};

/// NCCL's communicator, until it is aborted.
struct Link {
    comm: Mutex<Option<Comm>>,
    rank: usize,
}

impl Link {
    /// Makes a call, and waits until NCCL has enqueued it. The first use of a connection waits for the peer's host.
    fn call(
        &self,
        ranks: Offload,
        call: impl FnOnce(&Comm) -> Result<(), tutti_vendor::Error>,
    ) -> Result<()> {
        let (comm, began) = (self.comm.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        ranks.0.check()?;
        let comm = comm.as_ref().ok_or_else(|| Error::Library("NCCL has been aborted".into()))?;
        call(comm)?;
        while !comm.is_ready()? {
            ranks.0.check()?;
            if let Some(&(rank, _)) = (began.elapsed() > Duration::from_millis(100))
                .then(|| ranks.monitor().ended())
                .iter()
                .flatten()
                .find(|(_, had_left)| !had_left)
            {
                return Err(tutti_ccl::Error::PeerDied { rank }.into());
            }
            if began.elapsed() > ranks.0.settings().timeout {
                let (rank, missing) =
                    (self.rank, (0..ranks.0.size()).filter(|&rank| rank != self.rank).collect());
                return Err(tutti_ccl::Error::Timeout {
                    rank,
                    missing,
                    waited: began.elapsed(),
                    during: "connecting NCCL".into(),
                }
                .into());
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // What this rank has sent may not have left yet.
        let comm = self.comm.get_mut().unwrap_or_else(PoisonError::into_inner).as_ref();
        let (comm, began) =
            (comm.filter(|comm| comm.is_ready() == Ok(true) && comm.finalize().is_ok()), Instant::now());
        while comm.is_some_and(|comm| comm.is_ready() == Ok(false))
            && began.elapsed() < Duration::from_secs(1)
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Ward for Arc<Link> {
    fn trouble(&self) -> Option<tutti_ccl::Error> {
        Some(Error::from(self.comm.try_lock().ok()?.as_ref()?.is_ready().err()?).for_peers(self.rank))
    }

    fn abort(&self) {
        let comm = self.comm.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(comm);
    }
}

pub(crate) struct ViaNccl {
    stream: Arc<CudaStream>,
    pub board: Arc<Board>,
    link: Arc<Link>,
    scratch: Scratch,
    functions: Functions,
    /// Both by the schedule's fingerprint.
    rounds: FxHashMap<u64, Rounds>,
    scripts: Programs<(u64, bool, Variant, OwnedCounts), Script>,
    all: Vec<Attendance>,
}

/// NCCL's own collective, if it keeps the promises. Its sums of floats depend on the size and round at every
/// hop, and its averages of integers overflow.
fn nccls_own(job: &Job) -> Option<Collective> {
    let (call, Counts::Even(count @ 1..)) = (job.call, job.counts) else { return None };
    let is_exact = !call.kind.combines() || !call.dtype.is_float() && call.op != Op::Avg;
    Dialect::Nccl
        .collective(call.kind, count, call.dtype, call.op, call.root)
        .filter(|_| is_exact && job.choice.source.is_none())
}

impl ViaNccl {
    /// A collective call. All ranks get [`Error::Unavailable`] if one has no NCCL.
    pub fn new(comm: Offload, stream: &Arc<CudaStream>) -> Result<(Self, Box<dyn Ward>)> {
        let (rank, size, library) = (comm.0.rank(), comm.0.size(), Nccl::open());
        if let Some(other) = comm.gather(&u8::from(library.is_ok()))?.iter().position(|&has| has == 0) {
            return Err(library
                .err()
                .map_or_else(|| Error::Unavailable(format!("rank {other} cannot load NCCL")), Error::from));
        }
        let library = library?;
        let id = comm.gather(&if rank == 0 { library.unique_id()?.0 } else { [0; 128] })?[0];
        let link = Arc::new(Link {
            comm: Mutex::new(Some(library.join(UniqueId(id), rank, size, Calling::NonBlocking)?)),
            rank,
        });
        link.call(comm, |_| Ok(()))?;
        let transport = Self {
            stream: stream.clone(),
            board: Board::new(comm, stream.context(), false)?,
            link: link.clone(),
            scratch: Scratch::new(stream, SCRATCH_BYTES)?,
            functions: Functions::default(),
            rounds: FxHashMap::default(),
            scripts: Programs::new(stream.clone()),
            all: vec![Attendance::default(); size],
        };
        Ok((transport, Box::new(link)))
    }

    /// # Safety
    /// The job's buffers must be valid until the stream has passed the call.
    pub unsafe fn run(&mut self, job: &Job) -> Result<Ran> {
        let (own, buffers) = match job.call.kind {
            Kind::Barrier => (
                Dialect::Nccl.collective(Kind::Allreduce, 1, DType::U8, Op::Max, 0),
                [self.scratch.address; 2],
            ),
            _ => (nccls_own(job), job.buffers),
        };
        let function = own
            .is_none()
            .then(|| self.functions.get(self.stream.context(), Variant::of(job.call)))
            .transpose()?;
        job.meet(&job.attendance(Default::default()), &mut self.all)?;
        let (stream, mut schedule) = (self.stream.cu_stream().cast(), None);
        self.board.enqueue(self.stream.cu_stream(), [self.board.write(0, Word::Waiting, 1)])?;
        if let Some(own) = own {
            // SAFETY: the caller's promise.
            self.link.call(job.comm, |comm| unsafe { comm.run(own, buffers, stream) })?;
        } else if let Some(function) = function {
            // Sums made in one place have the host's order, and the executor takes so many sources.
            let hosts = job.comm.0.hosts();
            let model = Model { direct_sums: hosts.count() <= MAX_PEERS, ..Model::NETWORK };
            let source = job
                .chosen()
                .map_or_else(|| job.comm.fastest(job.call, job.collective, job.counts, &model), Ok)?;
            let schedule = schedule.insert(job.comm.schedule(job.collective, &source)?);
            let key = (
                schedule.fingerprint(),
                job.in_place,
                Variant::of(job.call),
                OwnedCounts::map(job.counts, |count| count),
            );
            let script = self.scripts.get(key, job.is_captured()?, |stream| {
                if self.rounds.len() >= 256 {
                    self.rounds.clear();
                }
                let rounds = self
                    .rounds
                    .entry(schedule.fingerprint())
                    .or_insert_with(|| Rounds::new(schedule, job.rank()));
                Script::new(job, schedule.chunks, rounds, stream)
            })?;
            let (mut areas, memory @ [input, output, scratch]) =
                (Areas::default(), [buffers[0], buffers[1], self.scratch.address]);
            areas[0] = [input, output, scratch, 0];
            for (first, round) in (0..script.longest)
                .step_by(script.segment_len)
                .flat_map(|first| (0..script.rounds()).map(move |round| (first, round)))
            {
                let mut messages = script.messages(round, first, memory).peekable();
                let scope = Scope { elements: first..first + script.segment_len, ..Scope::ALL };
                // SAFETY: the caller's promise, and a segment's slots fit the scratch memory.
                unsafe {
                    if messages.peek().is_some() {
                        self.link.call(job.comm, |comm| comm.exchange(messages, DType::U8, stream))?;
                    }
                    script.folds.launch(
                        (&self.stream, function, &Venue::default()),
                        [(0, round)].into_iter(),
                        &areas,
                        &scope,
                    )?;
                }
            }
        }
        self.board.enqueue(self.stream.cu_stream(), [self.board.write(0, Word::Waiting, 0)])?;
        Ok(Ran { schedule, transfer: "nccl", in_halves: false })
    }
}
