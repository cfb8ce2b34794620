//! A thread for each handle, which carries failures between the host and the GPU, so that neither waits
//! for ever. When the handle is dropped, it keeps what the stream still needs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use tutti_ccl::Error;
use tutti_ccl::offload::Monitor;

use crate::board::{ALARM, Board, GONE, RETIRED, VERDICT, Word, index};
use crate::driver;

const TICK: Duration = Duration::from_millis(20);
/// How long a stream must have stood still before a peer's end is taken for the cause.
const STALL: Duration = Duration::from_millis(250);
/// What a kernel that is under way at the alarm gets to end in, before streams go on and reuse its buffers.
const WIND_DOWN: Duration = Duration::from_millis(50);

/// What a transport adds to the watch.
pub(crate) trait Ward: Send {
    /// A failure that the transport has met.
    fn trouble(&self) -> Option<Error> {
        None
    }

    /// Ends the transport's own waits.
    fn abort(&self) {}
}

impl Ward for () {}

#[derive(Clone)]
pub(crate) struct Watch {
    pub monitor: Monitor,
    pub board: Arc<Board>,
    pub rank: usize,
    pub ranks: usize,
    /// The ranks of this rank's launch, if the board is shared.
    pub mates: Option<Vec<usize>>,
    pub timeout: Duration,
}

type Estate = (Arc<CudaStream>, Box<dyn Send>);

pub(crate) struct Watchdog {
    pub watch: Watch,
    bequest: Sender<Estate>,
    /// Hangs up when the thread ends.
    ended: Receiver<()>,
}

pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let started = std::thread::Builder::new().name(name.into()).spawn(run);
    started
        .map(drop)
        .map_err(|cause| Error::System { action: "start a thread".into(), cause: cause.to_string() })
}

impl Watchdog {
    pub fn start(watch: Watch, ward: Box<dyn Ward>) -> crate::Result<Self> {
        let ((bequest, heir), (alive, ended)) = (channel(), channel());
        let own = watch.clone();
        let run = move || {
            driver::beside_captures(|| own.run(ward, &heir));
            drop(alive);
        };
        spawn("tutti-gpu-watch", run)?;
        Ok(Self { watch, bequest, ended })
    }

    /// Frees `estate` once the stream has drained. If it has, this waits briefly for that, so that a
    /// process which goes on to exit does not tear the driver down under the thread.
    pub fn bequeath(&self, stream: Arc<CudaStream>, estate: Box<dyn Send>) {
        let is_idle = driver::capture_of(stream.cu_stream()).is_ok_and(|capture| capture == 0)
            && driver::is_idle(&stream);
        if self.bequest.send((stream, estate)).is_ok() && is_idle {
            _ = self.ended.recv_timeout(Duration::from_secs(2));
        }
    }
}

impl Watch {
    fn seat(&self) -> usize {
        if self.mates.is_some() { self.rank } else { 0 }
    }

    /// Fails the communicator if a kernel has given up.
    pub fn pass_on_verdict(&self) {
        let verdict = self.board.load(VERDICT) as usize;
        let (rank, awaited) = (verdict >> 8 & 0xff, verdict & 0xff);
        if verdict != 0 {
            self.monitor.fail(self.loss_of(awaited).unwrap_or_else(|| self.timeout(rank, vec![awaited])));
        }
    }

    fn timeout(&self, rank: usize, missing: Vec<usize>) -> Error {
        Error::Timeout { rank, missing, waited: self.timeout, during: "a collective on the GPU".into() }
    }

    fn loss_of(&self, rank: usize) -> Option<Error> {
        let [gone, retired] = [GONE, RETIRED].map(|word| self.board.load(word) >> rank & 1 == 1);
        gone.then_some(if retired { Error::PeerLeft { rank } } else { Error::PeerDied { rank } })
    }

    fn run(self, ward: Box<dyn Ward>, heir: &Receiver<Estate>) {
        let (mut waiting_since, mut has_failed) = (None, false);
        let mut tick = || has_failed = has_failed || self.look(&*ward, &mut waiting_since);
        let (stream, estate) = loop {
            match heir.recv_timeout(TICK) {
                Ok(estate) => break estate,
                Err(RecvTimeoutError::Timeout) => tick(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        };
        // The caller may go on using the stream, so only what is in it now counts.
        let is_captured = || {
            stream.context().bind_to_thread().is_ok()
                && driver::capture_of(stream.cu_stream()).is_ok_and(|id| id != 0)
        };
        while is_captured() {
            std::thread::sleep(TICK);
            tick();
        }
        let drained = stream.record_event(None);
        while drained.as_ref().is_ok_and(driver::is_pending) {
            std::thread::sleep(Duration::from_millis(1));
            tick();
        }
        [RETIRED, GONE].into_iter().for_each(|word| self.board.set_bits(word, 1 << self.seat()));
        drop(estate);
    }

    /// Returns true once it has ended all waits.
    fn look(&self, ward: &dyn Ward, waiting_since: &mut Option<Instant>) -> bool {
        let ended = self.monitor.ended();
        if self.mates.is_some() {
            ended.iter().for_each(|&(rank, _)| self.board.set_bits(GONE, 1 << rank));
        }
        // The stream writes 0 or 1, so a 2 that is still there shows that it has not moved.
        let stamped = self.board[index(self.seat(), Word::Waiting)].compare_exchange(
            1,
            2,
            Ordering::AcqRel,
            Ordering::Acquire,
        );
        *waiting_since = waiting_since.filter(|_| stamped == Err(2)).or(stamped.ok().map(|_| Instant::now()));
        let stalled = waiting_since.map(|since| since.elapsed()).filter(|&waited| waited > STALL);
        self.pass_on_verdict();
        if let Some(error) =
            stalled.and_then(|waited| self.explain(waited, &ended)).or_else(|| ward.trouble())
        {
            self.monitor.fail(error);
            self.board.set_bits(ALARM, 1);
        }
        if !self.monitor.has_failed() && self.board.load(ALARM) == 0 {
            return false;
        }
        self.pass_on_verdict();
        self.board.set_bits(ALARM, 1);
        std::thread::sleep(WIND_DOWN);
        self.board.force_gates_open();
        ward.abort();
        true
    }

    /// Why the stream will never go on, if that is so.
    fn explain(&self, waited: Duration, ended: &[(usize, bool)]) -> Option<Error> {
        let death = ended.iter().find(|(_, had_left)| !had_left).map(|&(rank, _)| Error::PeerDied { rank });
        let loss = self.mates.iter().flatten().find_map(|&mate| self.loss_of(mate)).or(death);
        loss.or_else(|| {
            let peers = self.mates.clone().unwrap_or_else(|| (0..self.ranks).collect());
            let is_missing = |&peer: &usize| {
                peer != self.rank
                    && (self.mates.is_none() || self.board.load(index(peer, Word::Waiting)) == 0)
            };
            let missing: Vec<_> = peers.into_iter().filter(is_missing).collect();
            // If all of this launch have come, its kernel is about to name who has not.
            let patience = if missing.is_empty() { self.timeout + 4 * STALL } else { self.timeout };
            (waited > patience).then(|| self.timeout(self.rank, missing))
        })
    }
}
