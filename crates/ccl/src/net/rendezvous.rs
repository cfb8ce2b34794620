//! Every rank tells rank 0 about itself, and gets the roster of the whole job.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tutti_schedule::Hosts;

use super::handshake::{self, Key, Nonce};
use super::invitation::listen;
use super::{Carrier, Equipment, Invitation, Node, TransportKind, Venue};
use crate::start::{RELEASE, allowed_cores, check_hello};
use crate::{Error, Placement, Result, Settings};

#[derive(Serialize, Deserialize)]
struct Hello {
    release: String,
    rank: usize,
    size: usize,
    /// Where it takes calls from other ranks.
    address: SocketAddr,
    host: String,
    /// Its kernel, and the cores that it may use there.
    machine: (String, Vec<usize>),
    equipment: Equipment,
    inbox: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Tells this start of the job from any other.
    pub session: Nonce,
    pub addresses: Vec<SocketAddr>,
    pub hosts: Vec<u32>,
    /// The number by which each process knows the world.
    pub inboxes: Vec<u32>,
    /// The hosts whose machines have more ranks than cores.
    pub crowded: BTreeSet<u32>,
    pub transport: (TransportKind, String),
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// Ranks can share memory if they have one kernel, one user and, to find each other, one network
/// namespace. Host names prove nothing.
pub(crate) fn host_identity(settings: &Settings) -> String {
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    format!(
        "{} {namespace} {} {}",
        boot_id(),
        rustix::process::geteuid().as_raw(),
        settings.host.as_deref().unwrap_or_default()
    )
}

/// The interfaces that are up with their addresses, IPv4 first.
pub(crate) fn interfaces() -> std::io::Result<Vec<(String, IpAddr)>> {
    let usable = if_addrs::get_if_addrs()?
        .into_iter()
        .filter(|it| (it.is_oper_up() || it.is_loopback() || it.is_p2p()) && !it.is_link_local());
    let mut found: Vec<_> = usable.map(|interface| (interface.name.clone(), interface.ip())).collect();
    found.sort_by_key(|(_, ip)| ip.is_ipv6());
    Ok(found)
}

fn address_of_interface(name: &str) -> Result<IpAddr> {
    let all = interfaces().map_err(Error::system("list the network interfaces"))?;
    all.iter().find(|(known, _)| known == name).map(|&(_, ip)| ip).ok_or_else(|| {
        let names: BTreeSet<_> = all.iter().map(|(name, _)| name.as_str()).collect();
        Error::Invalid(format!(
            "TUTTI_INTERFACE is {name:?}, but those that are up are {}",
            Vec::from_iter(names).join(", ")
        ))
    })
}

/// Meets the other ranks, and starts this one's node.
pub(crate) fn meet(placement: &Placement, settings: &Settings, invitation: Invitation) -> Result<Arc<Node>> {
    let chosen_ip = settings.interface.as_deref().map(address_of_interface).transpose()?;
    let allowed = allowed_cores()?;
    let hello = Hello {
        release: RELEASE.into(),
        rank: placement.rank,
        size: placement.size,
        address: ([0; 4], 0).into(),
        host: host_identity(settings),
        inbox: Node::new_inbox(),
        machine: (boot_id(), (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()),
        equipment: Equipment::here(settings.transport, placement.venue == Venue::Mpi),
    };
    let (key, patience) = (invitation.key.clone(), settings.timeout);
    let runner = super::node::Runner::start()?;
    let (roster, listener) = runner.wait_for(async move {
        match invitation.listener {
            Some(_) => lead(hello, invitation, chosen_ip, patience).await,
            None => follow(hello, &invitation, chosen_ip, patience).await,
        }
    })?;
    let carrier = Carrier::open(roster.transport.0, placement)?;
    Node::start(runner, placement.rank, key.derive(&roster.session), roster, listener, carrier, patience)
}

async fn lead(
    mut own: Hello,
    invitation: Invitation,
    chosen_ip: Option<IpAddr>,
    patience: Duration,
) -> Result<(Roster, std::net::TcpListener)> {
    let Invitation { listener: Some(door), key, mut posted, .. } = invitation else {
        unreachable!("only rank 0 leads")
    };
    let open = || -> std::io::Result<_> {
        let ip = chosen_ip.or(Some(door.local_addr()?.ip()).filter(|ip| !ip.is_unspecified()));
        let listener = listen(ip, 0)?;
        Ok((listener.local_addr()?, listener, TcpListener::from_std(door)?))
    };
    let (address, listener, door) = open().map_err(Error::system("listen for ranks"))?;
    own.address = address;

    let (sender, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let (size, mut hellos, mut guests) = (own.size, BTreeMap::from([(0, own)]), Vec::new());
    let gather = async {
        while hellos.len() < size {
            let Some((stream, hello @ Hello { rank, .. })) = arrivals.recv().await else { break };
            guests.push(stream);
            check_hello(size, &hello.release, rank, hello.size, hellos.contains_key(&rank))
                .map_err(Error::Start)?;
            hellos.insert(rank, hello);
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = timeout(patience, gather) => outcome,
        never = handshake::serve(&door, &key, move |stream, hello| std::future::ready(sender.send((stream, hello)).is_ok())) => never,
    };
    drop(door);
    posted.iter_mut().for_each(|entry| _ = entry.delete());
    let missing = (0..size).filter(|rank| !hellos.contains_key(rank)).collect();
    let outcome = outcome.unwrap_or(Err(Error::Timeout {
        rank: 0,
        missing,
        waited: patience,
        during: "start-up".into(),
    }));
    let outcome = outcome.and_then(|()| draw_up(&hellos.into_values().collect::<Vec<_>>()));

    let (answer, mut answers) = (Arc::new(handshake::encode(&outcome)), JoinSet::new());
    for (mut guest, answer) in guests.into_iter().zip(std::iter::repeat(answer)) {
        answers.spawn(async move { timeout(patience, guest.write_all(&answer)).await });
    }
    answers.join_all().await;
    Ok((outcome?, listener))
}

fn draw_up(hellos: &[Hello]) -> Result<Roster> {
    let hosts = Hosts::new(hellos.iter().map(|hello| &hello.host));
    let machines = Hosts::new(hellos.iter().map(|hello| &hello.machine.0));
    let is_crowded = |ranks: &&[usize]| {
        ranks.iter().flat_map(|&rank| &hellos[rank].machine.1).collect::<BTreeSet<_>>().len() < ranks.len()
    };
    let crowded_ranks =
        (0..machines.count()).map(|machine| machines.ranks_of(machine)).filter(is_crowded).flatten();
    let equipment: Vec<_> = hellos.iter().map(|hello| hello.equipment).collect();
    let transport = Equipment::choose(&equipment, hosts.count() == 1).map_err(Error::Start)?;
    // A transport that is asked for on one host is used between all of its ranks.
    let apart = hosts.count() == 1 && transport.0 != TransportKind::Shm;
    let host_of = |rank| if apart { rank } else { hosts.host_of(rank) } as u32;
    Ok(Roster {
        session: handshake::random().map_err(Error::system("get random bytes"))?,
        addresses: hellos.iter().map(|hello| hello.address).collect(),
        hosts: (0..hellos.len()).map(host_of).collect(),
        inboxes: hellos.iter().map(|hello| hello.inbox).collect(),
        crowded: crowded_ranks.map(|&rank| host_of(rank)).collect(),
        transport,
    })
}

/// Tries all candidates until one answers with the job's key. Each starts a little after the one before.
async fn find_leader(
    candidates: &[(String, u16)],
    key: &Key,
    patience: Duration,
) -> Result<TcpStream, Option<(String, std::io::Error)>> {
    let (began, mut last_failure) = (Instant::now(), None);
    while began.elapsed() < patience {
        let mut attempts = JoinSet::new();
        for (index, ((host, port), key)) in
            candidates.iter().cloned().zip(std::iter::repeat(key.clone())).enumerate()
        {
            let attempt = async move |host: &str| {
                sleep(Duration::from_millis(20) * index as u32).await;
                let mut outcome = Err(ErrorKind::NotFound.into());
                for address in tokio::net::lookup_host((host, port)).await? {
                    outcome = timeout(Duration::from_secs(10), handshake::dial(address, &key))
                        .await
                        .unwrap_or(Err(ErrorKind::TimedOut.into()));
                    if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::PermissionDenied)
                    {
                        break;
                    }
                }
                outcome
            };
            attempts.spawn(
                async move { attempt(&host).await.map_err(|error| (format!("{host}:{port}"), error)) },
            );
        }
        while let Ok(Some(Ok(outcome))) =
            timeout(patience.saturating_sub(began.elapsed()), attempts.join_next()).await
        {
            match outcome {
                Ok(stream) => return Ok(stream),
                // With one candidate, waiting will not change the secret.
                Err(failure) if failure.1.kind() == ErrorKind::PermissionDenied && candidates.len() == 1 => {
                    return Err(Some(failure));
                }
                Err(failure) if failure.1.kind() == ErrorKind::PermissionDenied => {
                    last_failure = Some(failure)
                }
                Err(failure) => _ = last_failure.get_or_insert(failure),
            }
        }
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500))).await;
    }
    Err(last_failure)
}

async fn follow(
    mut hello: Hello,
    invitation: &Invitation,
    chosen_ip: Option<IpAddr>,
    patience: Duration,
) -> Result<(Roster, std::net::TcpListener)> {
    let rank = hello.rank;
    let timed_out = |detail: String| Error::Timeout {
        rank,
        missing: vec![0],
        waited: patience,
        during: format!("start-up{detail}"),
    };
    let mut stream = find_leader(&invitation.candidates, &invitation.key, patience).await.map_err(|failure| match failure {
        Some((place, error)) if error.kind() == ErrorKind::PermissionDenied => Error::Start(format!(
            "what listens at {place} refused rank {rank}: {error}; all hosts need the same TUTTI_SECRET or key file"
        )),
        Some((place, error)) => timed_out(format!(" ({place}: {error})")),
        None => timed_out(String::new()),
    })?;
    let open = || -> std::io::Result<_> {
        let [own, leader] =
            [stream.local_addr()?, stream.peer_addr()?].map(|address| address.ip().to_canonical());
        // Other hosts may know rank 0's by another address, unless all were given this very one.
        let is_the_only_way = invitation.candidates.iter().all(|(host, _)| host.parse() == Ok(leader));
        let ip = chosen_ip.or((is_the_only_way || own != leader && !own.is_loopback()).then_some(own));
        let listener = listen(ip, 0)?;
        Ok((SocketAddr::new(ip.unwrap_or([0; 4].into()), listener.local_addr()?.port()), listener, leader))
    };
    let (address, listener, leader) = open().map_err(Error::system("listen for ranks"))?;
    hello.address = address;

    let exchange = async {
        handshake::send(&mut stream, &hello).await?;
        handshake::receive::<Result<Roster>>(&mut stream).await
    };
    // A little longer than rank 0 waits, because only it knows who is missing.
    let answer = timeout(patience.saturating_add(Duration::from_millis(500)), exchange)
        .await
        .map_err(|_| timed_out(String::new()))?;
    let mut roster = answer.map_err(|_| Error::PeerDied { rank: 0 })??;
    // Such addresses stand for rank 0's host.
    for address in roster
        .addresses
        .iter_mut()
        .filter(|address| address.ip().is_loopback() || address.ip().is_unspecified())
    {
        if !(leader.is_loopback() && address.ip().is_loopback()) {
            address.set_ip(leader);
        }
    }
    Ok((roster, listener))
}
