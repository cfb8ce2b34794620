//! A process's place in a job on several hosts, and the thread that looks after it.
//!
//! Each rank stays connected to a few neighbours, at distances that are powers of four. News of a
//! failure or a death floods over those connections. Each rank passes news on in the order in which
//! it hears it, so everybody learns of a cause before the exits that follow from it.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::runtime::Handle;
use tutti_vendor::ucx::Worker;

use super::Carrier;
use super::handshake::{self, Key};
use super::rendezvous::Roster;
use super::service::{self, Request};
use super::team::Bulletin;
use crate::fork::{Birthplace, NotInherited};
use crate::sync::lock;
use crate::{Error, Result};

/// The id of the team of all ranks.
pub(crate) const WORLD: u64 = 0;

/// A UCX worker, until it is closed.
pub(crate) type SharedWorker = Arc<Mutex<Option<Worker>>>;

/// The thread on which all of a node's connections are made and watched. It ends with this.
pub(super) struct Runner {
    pub handle: Handle,
    _stop: tokio::sync::oneshot::Sender<()>,
}

impl Runner {
    pub fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Error::system("start the network"))?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), tokio::sync::oneshot::channel());
        let thread = std::thread::Builder::new().name("tutti-network".into());
        thread.spawn(move || runtime.block_on(stopped)).map_err(Error::system("start a thread"))?;
        Ok(Self { handle, _stop: stop })
    }

    /// Unlike `block_on`, this also works for a caller that is inside a runtime of its own.
    pub fn wait_for<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        self.handle.spawn(async move { _ = sender.send(work.await) });
        loop {
            match receiver.recv_timeout(crate::shm::NAP) {
                Err(mpsc::RecvTimeoutError::Timeout) => crate::interrupt::check()?,
                outcome => return outcome.map_err(Error::system("run the network"))?,
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Failed {
        team: u64,
        frame: u64,
        error: Error,
    },
    Died {
        rank: usize,
    },
    /// For the neighbours alone: the end of this connection is no death.
    Goodbye,
}

/// A team, one of its two uses, and a peer's rank in the job.
pub(super) type LinkId = (u64, u8, usize);

pub(super) enum Link {
    Requested,
    Socket(std::net::TcpStream),
    WorkerAddress(Vec<u8>),
    Broken(std::io::Error),
    InUse,
}

#[derive(Default)]
pub(super) struct State {
    neighbours: Vec<OwnedWriteHalf>,
    /// News of a team may come before this rank has joined it.
    bulletins: FxHashMap<u64, Arc<Bulletin>>,
    /// The teams that this rank has left, and how many calls it had finished.
    pub departures: FxHashMap<u64, u64>,
    /// In the order in which they became known.
    pub dead: Vec<usize>,
    pub links: BTreeMap<LinkId, Link>,
    pub workers: BTreeMap<(u64, u8), SharedWorker>,
    said_goodbye: bool,
}

/// What the rank's threads and the node's own share.
pub(super) struct Post {
    pub rank: usize,
    pub key: Key,
    pub roster: Roster,
    pub carrier: Carrier,
    pub state: Mutex<State>,
    birthplace: Birthplace,
}

pub(crate) struct Node {
    pub(super) post: Arc<Post>,
    pub(super) runner: Runner,
}

impl State {
    pub fn bulletin(&mut self, team: u64) -> &Arc<Bulletin> {
        self.bulletins.entry(team).or_default()
    }

    pub fn forget(&mut self, team: u64) {
        let finished = self.bulletins.remove(&team).map_or(0, |bulletin| bulletin.finished());
        self.departures.entry(team).or_insert(finished);
        self.links.retain(|id, _| id.0 != team);
        self.workers.retain(|id, _| id.0 != team);
    }

    /// Notes are far smaller than a socket's buffer, so they go out at once, even if the process then exits.
    fn tell_neighbours(&mut self, news: &News) {
        let bytes = handshake::encode(news);
        self.neighbours
            .retain(|neighbour| rustix::net::send(neighbour.as_ref(), &bytes, SendFlags::NOSIGNAL).is_ok());
    }
}

impl Post {
    /// Takes note of news and, if it is new, passes it on.
    pub fn spread(&self, news: News) {
        let mut state = lock(&self.state);
        let is_new = match &news {
            News::Failed { team, frame, error } => state.bulletin(*team).record_failure(*frame, error),
            News::Died { rank } => {
                let is_new = !state.dead.contains(rank);
                state.dead.extend(is_new.then_some(rank));
                is_new
            }
            News::Goodbye => false,
        };
        if is_new && !state.said_goodbye {
            state.tell_neighbours(&news);
        }
    }

    /// Adds a neighbour, and returns the task that listens to it.
    pub fn befriend(self: Arc<Self>, rank: usize, stream: TcpStream) -> impl Future<Output = ()> {
        let not_inherited = NotInherited::new(&stream);
        let (mut reader, writer) = stream.into_split();
        lock(&self.state).neighbours.push(writer);
        async move {
            let _not_inherited = not_inherited;
            loop {
                match handshake::receive(&mut reader).await {
                    Ok(News::Goodbye) => return,
                    Ok(news) => self.spread(news),
                    // A link that has gone silent says nothing about the rank behind it.
                    Err(error) if !service::means_gone(&error) => return,
                    Err(_) => return self.spread(News::Died { rank }),
                }
            }
        }
    }

    fn say_goodbye(&self) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.said_goodbye, true) {
            return;
        }
        let workers: Vec<_> = state.workers.values().cloned().collect();
        state.bulletins.keys().copied().collect::<Vec<_>>().into_iter().for_each(|team| state.forget(team));
        state.tell_neighbours(&News::Goodbye);
        drop(state);
        for worker in workers {
            lock(&worker).iter_mut().for_each(|worker| worker.flush(Duration::from_millis(500)));
        }
    }
}

/// A program may exit without dropping its communicators, and that is no death.
fn say_goodbye_at_exit(post: &Arc<Post>) {
    static POSTS: Mutex<Vec<Weak<Post>>> = Mutex::new(Vec::new());
    extern "C" fn at_exit() {
        // The lock may have been held by another thread when this process was forked.
        let posts: Vec<_> = POSTS
            .try_lock()
            .map(|posts| posts.iter().filter_map(Weak::upgrade).collect())
            .unwrap_or_default();
        posts.iter().filter(|post| post.birthplace.is_here()).for_each(|post| post.say_goodbye());
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is an ordinary function that does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut posts = lock(&POSTS);
    posts.retain(|post| post.strong_count() > 0);
    posts.push(Arc::downgrade(post));
}

impl Node {
    /// Takes calls from now on, and connects to the neighbours after this rank.
    pub(super) fn start(
        runner: Runner,
        rank: usize,
        key: Key,
        roster: Roster,
        listener: TcpListener,
        carrier: Carrier,
        patience: Duration,
    ) -> Result<Arc<Self>> {
        let size = roster.addresses.len();
        let post = Arc::new(Post {
            rank,
            key,
            roster,
            carrier,
            state: Mutex::default(),
            birthplace: Birthplace::here(),
        });
        say_goodbye_at_exit(&post);
        runner.handle.spawn(service::serve(post.clone(), listener));
        let node = Arc::new(Self { post: post.clone(), runner });
        let connected = node.runner.wait_for(async move {
            for distance in std::iter::successors(Some(1), |distance| Some(distance * 4))
                .take_while(|&distance| distance < size)
            {
                let peer = (rank + distance) % size;
                let timed_out = |_| Error::Timeout {
                    rank,
                    missing: vec![peer],
                    waited: patience,
                    during: "start-up".into(),
                };
                let answer =
                    tokio::time::timeout(patience, post.ask::<()>(peer, &Request::Neighbour { rank }))
                        .await
                        .map_err(timed_out)?;
                let (stream, ()) = answer
                    .map_err(|error| Error::Unreachable { rank: peer, cause: post.describe(peer, &error) })?;
                tokio::spawn(post.clone().befriend(peer, stream));
            }
            Ok(())
        });
        // Otherwise the others would only see this rank leave.
        connected.inspect_err(|error| {
            node.post.spread(News::Failed { team: WORLD, frame: 1, error: error.clone() })
        })?;
        Ok(node)
    }

    pub fn roster(&self) -> &Roster {
        &self.post.roster
    }

    /// A number that no other group of this process has, in any job. It is not 0.
    pub fn new_inbox() -> u32 {
        static INBOXES: AtomicU32 = AtomicU32::new(1);
        INBOXES.fetch_add(1, Ordering::Relaxed)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.post.say_goodbye();
    }
}
