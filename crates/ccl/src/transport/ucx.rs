//! UCX's tagged messages, tagged with the sender's rank. Each use has a worker of its own, because
//! closing that is the one way to get buffers back without harming other groups.

use std::time::Duration;

use rustc_hash::FxHashMap;
use tutti_vendor::ucx::{Endpoint, Request, Worker};

use super::Wakers;
use super::batched::{Io, MAX_MESSAGE, Wire};
use crate::Result;
use crate::group::Group;
use crate::net::{SharedWorker, Team, broken, vendor_failed};
use crate::shm::Visitor;
use crate::sync::lock;

pub(super) struct UcxWire {
    user: Visitor,
    worker: Option<SharedWorker>,
    endpoints: FxHashMap<usize, Endpoint>,
    /// By peer, and whether it receives.
    requests: FxHashMap<(usize, bool), Request>,
}

impl UcxWire {
    pub fn new(user: Visitor) -> Self {
        Self { user, worker: None, endpoints: FxHashMap::default(), requests: FxHashMap::default() }
    }

    /// Starts the transfer if it is new, and moves it on.
    fn transfer(
        &mut self,
        group: &Group,
        (peer, receives): (usize, bool),
        len: usize,
        start: impl FnOnce(&mut Worker, &mut FxHashMap<usize, Endpoint>) -> Result<Request, tutti_vendor::Error>,
    ) -> Result<Io> {
        let shared = match &self.worker {
            Some(worker) => worker,
            None => self.worker.insert(Team::of(group).worker(self.user)?),
        };
        let advance = || {
            let mut worker = lock(shared);
            let Some(worker) = worker.as_mut() else { return Ok(Io::Blocked) };
            let known = self.requests.remove(&(peer, receives));
            let mut request = known.map_or_else(|| start(worker, &mut self.endpoints), Ok)?;
            let mut ended = worker.test(&mut request)?;
            while ended.is_none() && worker.progress() {
                ended = worker.test(&mut request)?;
            }
            let Some(received) = ended else {
                self.requests.insert((peer, receives), request);
                return Ok(Io::Blocked);
            };
            Ok(Io::Bytes(if receives { received } else { len }))
        };
        advance().map_err(|error| vendor_failed(group, peer, error))
    }
}

impl Wire for UcxWire {
    const INLINE: usize = 7 << 10;

    unsafe fn write(&mut self, group: &Group, peer: usize, [buffer, _]: [*const [u8]; 2]) -> Result<Io> {
        let buffer = std::ptr::slice_from_raw_parts(buffer.cast(), buffer.len().min(MAX_MESSAGE));
        let mut address = Vec::new();
        if !self.endpoints.contains_key(&peer) {
            match Team::of(group)
                .worker_address(self.user, peer)
                .map_err(|error| broken(group, peer, error))?
            {
                Some(answer) => address = answer,
                None => return Ok(Io::Blocked),
            }
        }
        // SAFETY: the address is that of the peer's worker, from an authenticated connection. A wire
        // may use its buffer until it has reported the bytes, or has been closed.
        self.transfer(group, (peer, false), buffer.len(), |worker, endpoints| unsafe {
            if !address.is_empty() {
                endpoints.insert(peer, worker.connect(&address)?);
            }
            worker.send(endpoints[&peer], group.rank as u64, buffer)
        })
    }

    unsafe fn read(&mut self, group: &Group, peer: usize, buffer: *mut [u8]) -> Result<Io> {
        let buffer = std::ptr::slice_from_raw_parts_mut(buffer.cast(), buffer.len().min(MAX_MESSAGE));
        // SAFETY: a wire may use its buffer until it has reported the bytes, or has been closed.
        self.transfer(group, (peer, true), buffer.len(), |worker, _| unsafe {
            worker.receive(peer as u64, buffer)
        })
    }

    fn add_wakers(&mut self, wakers: &mut Wakers) {
        wakers.must_poll = true;
    }

    fn close(&mut self, failed: bool) -> bool {
        self.worker.as_ref().and_then(|worker| lock(worker).take()).is_none_or(|mut worker| {
            worker.flush(Duration::from_millis(if failed { 20 } else { 500 }));
            worker.close()
        })
    }
}
