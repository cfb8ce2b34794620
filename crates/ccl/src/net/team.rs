//! The part of a group that spans hosts.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tutti_schedule::Hosts;

use super::node::{Link, News, Node, SharedWorker};
use super::service::means_gone;
use super::{Carrier, TransportKind};
use crate::group::Group;
use crate::protocol::frames::Frame;
use crate::shm::{Awaited, Visitor};
use crate::sync::lock;
use crate::{Error, Result};

pub(crate) struct Team {
    pub node: Arc<Node>,
    /// The same on all ranks, and different for every group of the job.
    pub id: u64,
    pub hosts: Arc<Hosts>,
    /// For each rank, its rank in the job and the number by which its process knows this group.
    pub(super) ranks: Arc<[(u32, u32)]>,
    pub(super) bulletin: Arc<Bulletin>,
}

/// How a rank stands in a team, as it tells those who ask.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Standing {
    pub finished: u64,
    /// The last collective call that it has begun.
    pub call: Option<Frame>,
    pub awaited: Option<Awaited>,
    pub failure: Option<(u64, Error)>,
    pub left: bool,
}

/// What the node's thread and the rank's tell each other about a team.
#[derive(Default)]
pub(super) struct Bulletin {
    /// The earliest frame that has failed, inverted so that zero means none.
    failed: AtomicU64,
    standing: Mutex<Standing>,
    keep_from: Mutex<Option<usize>>,
}

impl Bulletin {
    /// Says whether that is news.
    pub fn record_failure(&self, frame: u64, error: &Error) -> bool {
        lock(&self.standing).failure.get_or_insert_with(|| (frame, error.clone()));
        self.failed.fetch_max(!frame, Ordering::Release) < !frame
    }

    pub fn standing(&self) -> Standing {
        lock(&self.standing).clone()
    }

    pub fn finished(&self) -> u64 {
        lock(&self.standing).finished
    }

    pub fn set_awaited(&self, awaited: Option<Awaited>) {
        lock(&self.standing).awaited = awaited;
    }

    pub fn ask_to_keep(&self, sender: usize) {
        *lock(&self.keep_from) = Some(sender);
    }

    pub fn take_request_to_keep(&self) -> Option<usize> {
        lock(&self.keep_from).take()
    }
}

impl Team {
    /// `ranks` are the job's ranks that take part, each with its inbox number.
    pub fn new(node: Arc<Node>, id: u64, ranks: Arc<[(u32, u32)]>) -> Self {
        let hosts = Arc::new(Hosts::new(ranks.iter().map(|&(rank, _)| node.roster().hosts[rank as usize])));
        let bulletin = lock(&node.post.state).bulletin(id).clone();
        Self { node, id, hosts, ranks, bulletin }
    }

    /// For the transports, which only a group with a team has.
    pub fn of(group: &Group) -> &Self {
        group.team.as_ref().expect("the group spans hosts")
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn job_rank(&self, rank: usize) -> usize {
        self.ranks[rank].0 as usize
    }

    pub fn inbox_of(&self, rank: usize) -> u32 {
        self.ranks[rank].1
    }

    pub fn carrier(&self) -> Carrier {
        self.node.post.carrier
    }

    /// The transport, and why it was chosen.
    pub fn transport(&self) -> &(TransportKind, String) {
        &self.node.roster().transport
    }

    pub fn check_threads(&self) -> Result<()> {
        match self.carrier() {
            Carrier::Mpi(mpi) if !mpi.allows_any_thread() => Err(Error::Invalid(
                "over MPI, non-blocking calls need it initialized with MPI_THREAD_MULTIPLE".into(),
            )),
            _ => Ok(()),
        }
    }

    pub fn note_call(&self, call: Frame) {
        lock(&self.bulletin.standing).call = Some(call);
    }

    pub fn note_finished(&self, frame: u64) {
        lock(&self.bulletin.standing).finished = frame;
    }

    #[inline]
    pub fn has_failed_by(&self, frame: u64) -> bool {
        self.bulletin.failed.load(Ordering::Acquire) >= (!frame).max(1)
    }

    pub fn failure(&self) -> Option<Error> {
        self.bulletin.standing().failure.map(|(_, error)| error)
    }

    pub fn fail(&self, frame: u64, error: &Error) {
        self.node.post.spread(News::Failed { team: self.id, frame, error: error.clone() });
    }

    /// The error for a rank of this team whose death is known.
    pub fn death(&self) -> Option<Error> {
        let state = lock(&self.node.post.state);
        let rank_of = |&dead: &usize| self.ranks.iter().position(|&(rank, _)| rank as usize == dead);
        state.dead.iter().find_map(rank_of).map(|rank| Error::PeerDied { rank })
    }

    pub fn leave(&self) {
        lock(&self.node.post.state).forget(self.id);
    }

    /// Takes the link to a peer if it is ready, and otherwise asks for it if `request`.
    fn take_link(&self, user: Visitor, peer: usize, request: bool) -> std::io::Result<Option<Link>> {
        let (post, id) = (&self.node.post, (self.id, user as u8, self.job_rank(peer)));
        let mut state = lock(&post.state);
        match state.links.get_mut(&id) {
            None if request => {
                state.links.insert(id, Link::Requested);
                self.node.runner.handle.spawn(post.clone().fetch(id));
                Ok(None)
            }
            None | Some(Link::Requested) => Ok(None),
            Some(link) => match std::mem::replace(link, Link::InUse) {
                Link::Broken(error) => Err(error),
                link => Ok(Some(link)),
            },
        }
    }

    /// The connection with a peer, once there is one. Only a rank that `sends` makes it.
    pub fn socket(
        &self,
        user: Visitor,
        peer: usize,
        sends: bool,
    ) -> std::io::Result<Option<std::net::TcpStream>> {
        Ok(self
            .take_link(user, peer, sends)?
            .and_then(|link| if let Link::Socket(socket) = link { Some(socket) } else { None }))
    }

    /// The address of a peer's UCX worker, once it has told.
    pub fn worker_address(&self, user: Visitor, peer: usize) -> std::io::Result<Option<Vec<u8>>> {
        Ok(self
            .take_link(user, peer, true)?
            .and_then(|link| if let Link::WorkerAddress(address) = link { Some(address) } else { None }))
    }

    pub fn worker(&self, user: Visitor) -> Result<SharedWorker> {
        self.node.post.worker(self.id, user as u8)
    }
}

/// The error for a connection that has ended or could not be made.
#[cold]
pub(crate) fn broken(group: &Group, peer: usize, error: std::io::Error) -> Error {
    let team = Team::of(group);
    let unreachable =
        || Error::Unreachable { rank: peer, cause: team.node.post.describe(team.job_rank(peer), &error) };
    group.explain(peer, if means_gone(&error) { Error::PeerLeft { rank: peer } } else { unreachable() })
}

/// The error for a transfer that MPI or UCX has refused or given up on.
#[cold]
pub(crate) fn vendor_failed(group: &Group, peer: usize, error: tutti_vendor::Error) -> Error {
    match error {
        tutti_vendor::Error::Failed(cause) => group.explain(peer, Error::Unreachable { rank: peer, cause }),
        _ => error.into(),
    }
}
