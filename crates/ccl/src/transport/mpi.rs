//! MPI's point-to-point calls, on a copy of its world. The tag says which of the receiver's groups
//! a message is for.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tutti_vendor::mpi::{Mode, Mpi, Request};

use super::Wakers;
use super::batched::{Io, MAX_MESSAGE, Wire};
use crate::Result;
use crate::group::Group;
use crate::net::{Team, vendor_failed};
use crate::shm::Visitor;

pub(super) struct MpiWire {
    mpi: &'static Mpi,
    user: Visitor,
    /// By peer, and whether it receives.
    requests: FxHashMap<(usize, bool), Request>,
    /// The peers that have been sent to.
    met: FxHashSet<usize>,
}

impl MpiWire {
    pub fn new(mpi: &'static Mpi, user: Visitor) -> Self {
        Self { mpi, user, requests: FxHashMap::default(), met: FxHashSet::default() }
    }

    unsafe fn transfer(
        &mut self,
        group: &Group,
        peer: usize,
        buffer: *mut [u8],
        receives: bool,
    ) -> Result<Io> {
        let (team, len) = (Team::of(group), buffer.len().min(MAX_MESSAGE));
        let tag = team.inbox_of(if receives { group.rank } else { peer }) * 2 + self.user as u32;
        // MPI may hold back a first message until it is called again, unless told to wait for the receive.
        let mode = match receives {
            true => Mode::Receive,
            false if self.met.insert(peer) => Mode::SendSynchronously,
            false => Mode::Send,
        };
        let failed = |error| vendor_failed(group, peer, error);
        let mut request = match self.requests.remove(&(peer, receives)) {
            Some(request) => request,
            // SAFETY: a wire may use its buffer until it has reported the bytes, or has been closed.
            None => unsafe {
                self.mpi.post(
                    std::ptr::slice_from_raw_parts_mut(buffer.cast(), len),
                    team.job_rank(peer),
                    tag,
                    mode,
                )
            }
            .map_err(failed)?,
        };
        let outcome = self.mpi.test(&mut request);
        if !matches!(outcome, Ok(Some(_))) {
            self.requests.insert((peer, receives), request);
        }
        Ok(outcome
            .map_err(failed)?
            .map_or(Io::Blocked, |received| Io::Bytes(if receives { received } else { len })))
    }
}

impl Wire for MpiWire {
    const INLINE: usize = 32 << 10;

    unsafe fn write(&mut self, group: &Group, peer: usize, [buffer, _]: [*const [u8]; 2]) -> Result<Io> {
        // SAFETY: the caller's promise, and a send only reads.
        unsafe { self.transfer(group, peer, buffer.cast_mut(), false) }
    }

    unsafe fn read(&mut self, group: &Group, peer: usize, buffer: *mut [u8]) -> Result<Io> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(group, peer, buffer, true) }
    }

    fn add_wakers(&mut self, wakers: &mut Wakers) {
        wakers.must_poll = true;
    }

    /// Transfers between living ranks get a moment to end. The rest cannot be taken back from MPI.
    fn close(&mut self, _failed: bool) -> bool {
        let began = Instant::now();
        self.requests.values_mut().for_each(|request| self.mpi.cancel(request));
        while !self.requests.is_empty() && began.elapsed() < Duration::from_millis(200) {
            self.requests.retain(|_, request| !matches!(self.mpi.test(request), Ok(Some(_))));
            std::thread::yield_now();
        }
        let all_ended = std::mem::take(&mut self.requests).is_empty();
        if !all_ended {
            Mpi::expect_no_orderly_end();
        }
        all_ended
    }
}
