//! How ranks learn where rank 0 listens, and the job's secret.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use serde::{Deserialize, Serialize};

use super::handshake::{Key, random};
use super::rendezvous::interfaces;
use super::store::Entry;
use super::{open_mpi, secret};
use crate::{Communicator, Error, Placement, Result, Settings};

/// Where the ranks of a job meet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Venue {
    /// On this host, without the network.
    Here,
    /// At a host that all know, on the first of these ports that is free there.
    Address { host: String, ports: std::ops::RangeInclusive<u16> },
    /// Where rank 0 says in torchrun's store, which is here.
    Store { host: String, port: u16 },
    /// Where rank 0 says through the launcher's MPI.
    Mpi,
}

pub(crate) struct Invitation {
    /// Rank 0's.
    pub(super) listener: Option<TcpListener>,
    /// Where rank 0 may be, the likeliest first.
    pub(super) candidates: Vec<(String, u16)>,
    pub(super) key: Key,
    /// Rank 0 removes this once it has served.
    pub(super) posted: Option<Entry>,
}

/// What rank 0 passes round.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub secret: [u8; 32],
}

impl Card {
    pub fn invitation(self, listener: Option<TcpListener>) -> Invitation {
        // Whoever can read the launcher's channel has the card, but not this.
        let key = Key::new(&self.secret).derive(&secret::from_environment().unwrap_or_default());
        let candidates = self.addresses.iter().map(|ip| (ip.to_string(), self.port)).collect();
        Invitation { listener, candidates, key, posted: None }
    }
}

/// A card with some dozens of addresses fits.
const CARD_BYTES: usize = 4096;

/// Listens on one address, or on all of the host's. The queue has room for all ranks at once.
pub(super) fn listen(ip: Option<IpAddr>, port: u16) -> std::io::Result<TcpListener> {
    let bind = |ip| TcpListener::bind(SocketAddr::new(ip, port));
    let listener = match ip {
        Some(ip) => bind(ip)?,
        None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))?,
    };
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true).map(|()| listener)
}

impl Invitation {
    pub fn new(placement: &Placement, settings: &Settings) -> Result<Self> {
        let (leads, job) = (placement.rank == 0, &placement.job);
        match &placement.venue {
            Venue::Here => unreachable!("such ranks meet through shared memory first"),
            Venue::Address { host, ports } => {
                let key = Key::new(&secret::standing()?).derive(job.as_bytes());
                // A name may resolve differently on other hosts, even to loopback on this one.
                let ip = host.parse().ok();
                let first_free =
                    || ports.clone().map(|port| listen(ip, port)).reduce(|found, next| found.or(next));
                let listener = leads.then(first_free).flatten().transpose().map_err(|error| {
                    let hint = if error.kind() == ErrorKind::AddrInUse {
                        "; is another process rank 0?"
                    } else {
                        ""
                    };
                    Error::Start(format!("rank 0 cannot listen at {host}:{}: {error}{hint}", ports.start()))
                })?;
                Ok(Self {
                    listener,
                    candidates: ports.clone().map(|port| (host.clone(), port)).collect(),
                    key,
                    posted: None,
                })
            }
            Venue::Store { host, port } => {
                let failed = |error: std::io::Error| match error.kind() {
                    ErrorKind::TimedOut => Error::Timeout {
                        rank: placement.rank,
                        missing: vec![0],
                        waited: settings.timeout,
                        during: "start-up".into(),
                    },
                    ErrorKind::Interrupted => Error::Interrupted,
                    _ => Error::Start(format!("cannot use torchrun's store at {host}:{port}: {error}")),
                };
                let mut entry =
                    Entry::open(host, *port, &format!("tutti/{job}"), settings.timeout).map_err(failed)?;
                let first = entry.own_address().map_err(failed)?;
                let invitation = Self::passed_round(leads, None, Some(first), |card| match leads {
                    true => entry.set(card).map_err(failed),
                    false => entry.get().map(|posted| *card = posted).map_err(failed),
                })?;
                Ok(Self { posted: leads.then_some(entry), ..invitation })
            }
            Venue::Mpi => {
                let mpi = open_mpi(placement, true)?;
                Self::passed_round(leads, None, None, |card| Ok(mpi.broadcast(card)?))
            }
        }
    }

    /// For ranks that have met on one host, and are to use its network all the same.
    pub fn on_loopback(comm: &Communicator) -> Result<Self> {
        Self::passed_round(comm.rank() == 0, Some(Ipv4Addr::LOCALHOST.into()), None, |card| {
            comm.broadcast(card, 0)
        })
    }

    /// Rank 0 listens on a free port and makes up a secret, and `share` gives its card to the others.
    pub fn passed_round(
        leads: bool,
        only: Option<IpAddr>,
        likeliest: Option<IpAddr>,
        share: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<Self> {
        let prepare = || -> std::io::Result<_> {
            let listener = listen(only, 0)?;
            let mut addresses: Vec<_> = match only {
                Some(ip) => vec![ip],
                None => likeliest.into_iter().chain(interfaces()?.into_iter().map(|(_, ip)| ip)).collect(),
            };
            addresses.sort_by_key(IpAddr::is_loopback);
            addresses.truncate(64);
            let card = serde_json::to_vec(&Card {
                addresses,
                port: listener.local_addr()?.port(),
                secret: random()?,
            })?;
            Ok((listener, card))
        };
        let (listener, card) =
            leads.then(prepare).transpose().map_err(Error::system("listen for ranks"))?.unzip();
        let mut card = card.unwrap_or_default();
        card.resize(CARD_BYTES, b' ');
        share(&mut card)?;
        let card: Card = serde_json::from_slice(&card)
            .map_err(|_| Error::Start("rank 0's address arrived garbled".into()))?;
        Ok(card.invitation(listener))
    }
}
