//! What ranks ask of each other's nodes. Each request has a connection of its own.

use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};

use super::Carrier;
use super::handshake::{self, send};
use super::node::{Link, LinkId, Post, SharedWorker};
use super::team::Standing;
use crate::fork::NotInherited;
use crate::sync::lock;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Keep this connection, for news.
    Neighbour { rank: usize },
    /// Hand this connection to a team. The answer says whether it was taken.
    Socket(LinkId),
    /// Tell the address of a team's UCX worker.
    WorkerAddress { team: u64, user: u8 },
    /// Tell how this rank stands in a team.
    Standing { team: u64 },
    /// Take the messages of `sender` into memory, because the team's ranks wait for each other.
    Keep { team: u64, sender: usize },
}

/// Whether an error shows that the process at the other end is no longer there.
pub(crate) fn means_gone(error: &std::io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        ConnectionRefused
            | ConnectionReset
            | ConnectionAborted
            | BrokenPipe
            | UnexpectedEof
            | PermissionDenied
    )
}

pub(super) async fn serve(post: Arc<Post>, listener: std::net::TcpListener) -> Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let _not_inherited = NotInherited::new(&listener);
    if let Carrier::Ucx(_) = post.carrier {
        tokio::spawn(post.clone().keep_workers_moving());
    }
    let key = post.key.clone();
    handshake::serve(&listener, &key, move |stream, request| post.clone().answer(stream, request)).await
}

impl Post {
    pub async fn ask<T: DeserializeOwned>(&self, peer: usize, request: &Request) -> Result<(TcpStream, T)> {
        let attempt = async || {
            let mut stream = handshake::dial(self.roster.addresses[peer], &self.key).await?;
            send(&mut stream, request).await?;
            let answer = handshake::receive(&mut stream).await?;
            Ok((stream, answer))
        };
        // The peer hangs up on a caller that is too slow, as one is that was suspended.
        match attempt().await {
            Err(error) if means_gone(&error) && error.kind() != ErrorKind::ConnectionRefused => {
                attempt().await
            }
            outcome => outcome,
        }
    }

    pub fn describe(&self, peer: usize, error: &std::io::Error) -> String {
        format!("{}: {error}", self.roster.addresses[peer])
    }

    async fn answer(self: Arc<Self>, mut stream: TcpStream, request: Request) -> Result<()> {
        match request {
            Request::Neighbour { rank } => {
                send(&mut stream, &()).await?;
                self.befriend(rank, stream).await;
            }
            Request::Socket(id @ (team, _, caller)) => {
                let mut state = lock(&self.state);
                // If both ranks call at once, the lower one's connection is used.
                let free = state
                    .links
                    .get(&id)
                    .is_none_or(|link| matches!(link, Link::Requested) && caller < self.rank);
                let taken = free && !state.departures.contains_key(&team);
                let socket = stream.into_std()?;
                std::io::Write::write_all(&mut &socket, &handshake::encode(&taken))?;
                state.links.extend(taken.then_some((id, Link::Socket(socket))));
            }
            Request::WorkerAddress { team, user } => {
                let address =
                    self.worker(team, user).ok().and_then(|worker| lock(&worker).as_mut()?.address().ok());
                send(&mut stream, &address).await?;
            }
            Request::Standing { team } => {
                let standing = {
                    let mut state = lock(&self.state);
                    let departed = state.departures.get(&team).map(|&finished| Standing {
                        left: true,
                        finished,
                        ..Standing::default()
                    });
                    departed.unwrap_or_else(|| state.bulletin(team).standing())
                };
                send(&mut stream, &standing).await?;
            }
            Request::Keep { team, sender } => {
                lock(&self.state).bulletin(team).ask_to_keep(sender);
                send(&mut stream, &()).await?;
            }
        }
        Ok(())
    }

    /// Fetches a socket or a worker's address from a peer, and leaves the outcome in `links`.
    pub async fn fetch(self: Arc<Self>, id @ (team, user, peer): LinkId) {
        let fetched = async {
            Ok(match self.carrier {
                Carrier::Ucx(_) => {
                    let (_, address) =
                        self.ask::<Option<_>>(peer, &Request::WorkerAddress { team, user }).await?;
                    Link::WorkerAddress(address.ok_or(ErrorKind::ConnectionRefused)?)
                }
                _ => match self.ask(peer, &Request::Socket((team, user, self.rank))).await? {
                    (stream, true) => Link::Socket(stream.into_std()?),
                    (_, false) => Link::Requested,
                },
            })
        };
        let fetched = fetched.await.unwrap_or_else(Link::Broken);
        if let Some(link @ Link::Requested) = lock(&self.state).links.get_mut(&id) {
            *link = fetched;
        }
    }

    /// A team's worker, made when this rank or a peer first needs it. It is empty if the rank has left.
    pub fn worker(&self, team: u64, user: u8) -> crate::Result<SharedWorker> {
        let mut state = lock(&self.state);
        if let Some(worker) = state.workers.get(&(team, user)) {
            return Ok(worker.clone());
        }
        let (Carrier::Ucx(ucx), false) = (self.carrier, state.departures.contains_key(&team)) else {
            return Ok(Arc::default());
        };
        Ok(state.workers.entry((team, user)).or_insert(Arc::new(Some(ucx.worker()?).into())).clone())
    }

    /// UCX connects, and sends what it has buffered, only while it is called.
    async fn keep_workers_moving(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let workers: Vec<_> = lock(&self.state).workers.values().cloned().collect();
            for mut worker in workers.iter().filter_map(|worker| worker.try_lock().ok()) {
                (0..100).all(|_| worker.as_mut().is_some_and(|worker| worker.progress()));
            }
        }
    }
}
