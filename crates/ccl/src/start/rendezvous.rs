//! Rank 0 hands the job's memory to the others over an abstract Unix socket, which has no file to
//! leave behind and no network port. The kernel vouches for the user at each end.
//!
//! A rank says hello, gets the memory, signs in to it, and says that it is ready. When all are,
//! rank 0 stops listening and tells them to go.

use std::hash::BuildHasher;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::{Placement, RELEASE, check_hello};
use crate::shm::{Extent, JobMemory, Layout, NAP};
use crate::{Error, Result, interrupt};

#[derive(Serialize, Deserialize)]
enum Note {
    Hello { release: String, job: String, rank: usize, size: usize },
    Memory { offset: u64, len: usize },
    Ready,
    Go,
    Failed(Error),
}

pub(super) fn meet(placement: &Placement, timeout: Duration) -> Result<(Arc<JobMemory>, Extent)> {
    let name =
        format!("tutti/{}/{:016x}", geteuid().as_raw(), rustc_hash::FxBuildHasher.hash_one(&placement.job));
    let address =
        SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(Error::system("name a socket"))?;
    if placement.rank == 0 { host(placement, &address, timeout) } else { visit(placement, &address, timeout) }
}

fn socket(flags: SocketFlags) -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)
        .map_err(Error::system("open a Unix socket"))
}

fn is_same_user(connection: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(connection).is_ok_and(|peer| peer.uid == geteuid())
}

/// A note that cannot be sent shows as a closed connection when the answer is read.
fn send(connection: &OwnedFd, note: &Note, files: &[BorrowedFd]) {
    let bytes = serde_json::to_vec(note).expect("notes are plain data");
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::SendAncillaryBuffer::new(&mut room);
    control.push(net::SendAncillaryMessage::ScmRights(files));
    _ = net::sendmsg(
        connection,
        &[IoSlice::new(&bytes)],
        &mut control,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    );
}

/// `None` if the connection is closed or says something else than a note.
fn receive(connection: &OwnedFd) -> Option<(Note, Option<OwnedFd>)> {
    let mut bytes = vec![0; 16 << 10];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let len = net::recvmsg(connection, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).ok()?.bytes;
    let file = control.drain().find_map(|message| match message {
        net::RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Some((serde_json::from_slice(&bytes[..len]).ok()?, file))
}

/// Which of the sockets have something to read, or `None` once `timeout` has passed since `began`.
fn readable<'a>(
    sockets: impl Iterator<Item = &'a OwnedFd>,
    began: Instant,
    timeout: Duration,
) -> Result<Option<Vec<bool>>> {
    let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    while let Some(left) = timeout.checked_sub(began.elapsed()) {
        if poll(&mut polled, left.min(NAP).try_into().ok().as_ref()).is_ok_and(|ready| ready > 0) {
            return Ok(Some(polled.iter().map(|socket| !socket.revents().is_empty()).collect()));
        }
        interrupt::check()?;
    }
    Ok(None)
}

struct Guest {
    connection: OwnedFd,
    rank: Option<usize>,
    ready: bool,
}

fn host(
    placement: &Placement,
    address: &SocketAddrUnix,
    timeout: Duration,
) -> Result<(Arc<JobMemory>, Extent)> {
    let listener = socket(SocketFlags::NONBLOCK)?;
    match net::bind(&listener, address) {
        Err(Errno::ADDRINUSE) => {
            return Err(Error::Start("another process is already rank 0 of this job".into()));
        }
        bound => {
            bound.and_then(|()| net::listen(&listener, 4096)).map_err(Error::system("listen for ranks"))?
        }
    }
    let memory = JobMemory::create()?;
    let extent = memory.reserve(Layout::bytes(placement.size))?;
    memory.sign_in(0)?;

    let mut guests = Vec::new();
    let outcome = admit_all(placement, &listener, &mut guests, (&memory, extent), timeout);
    // Closed first, so that the ranks' next job cannot reach this listener.
    drop(listener);
    let verdict = outcome.clone().map_or_else(Note::Failed, |()| Note::Go);
    guests
        .iter()
        .filter(|guest| guest.rank.is_some())
        .for_each(|guest| send(&guest.connection, &verdict, &[]));
    outcome.map(|()| (memory, extent))
}

fn admit_all(
    placement: &Placement,
    listener: &OwnedFd,
    guests: &mut Vec<Guest>,
    (memory, Extent { offset, len }): (&JobMemory, Extent),
    timeout: Duration,
) -> Result<()> {
    let began = Instant::now();
    while guests.iter().filter(|guest| guest.ready).count() + 1 < placement.size {
        let sockets = guests.iter().map(|guest| &guest.connection).chain([listener]);
        let Some(active) = readable(sockets, began, timeout)? else {
            let came = |rank: &usize| guests.iter().any(|guest| guest.ready && guest.rank == Some(*rank));
            let missing = (1..placement.size).filter(|rank| !came(rank)).collect();
            return Err(Error::Timeout { rank: 0, missing, waited: timeout, during: "start-up".into() });
        };
        for index in (0..guests.len()).rev().filter(|&index| active[index]) {
            match (receive(&guests[index].connection), guests[index].rank) {
                (Some((Note::Hello { release, job, rank, size }, _)), None) if job == placement.job => {
                    let duplicate = guests.iter().any(|guest| guest.rank == Some(rank));
                    guests[index].rank = Some(rank);
                    check_hello(placement.size, &release, rank, size, duplicate).map_err(Error::Start)?;
                    send(&guests[index].connection, &Note::Memory { offset, len }, &[memory.file()]);
                }
                (Some((Note::Ready, _)), Some(_)) => guests[index].ready = true,
                (_, Some(rank)) => return Err(Error::PeerDied { rank }),
                (_, None) => drop(guests.swap_remove(index)),
            }
        }
        match net::accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(connection) if is_same_user(&connection) => {
                guests.push(Guest { connection, rank: None, ready: false })
            }
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => return Err(Error::system("accept a rank")(error)),
        }
    }
    Ok(())
}

fn visit(
    placement: &Placement,
    address: &SocketAddrUnix,
    timeout: Duration,
) -> Result<(Arc<JobMemory>, Extent)> {
    let Placement { rank, size, .. } = *placement;
    let timed_out = || Error::Timeout { rank, missing: vec![0], waited: timeout, during: "start-up".into() };
    let began = Instant::now();
    let connection = loop {
        let connection = socket(SocketFlags::NONBLOCK)?;
        match net::connect(&connection, address) {
            Ok(()) if is_same_user(&connection) => break connection,
            Ok(()) => return Err(Error::Start("another user's process poses as rank 0".into())),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) if began.elapsed() >= timeout => {
                return Err(timed_out());
            }
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => {
                interrupt::check()?;
                std::thread::sleep(
                    (began.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)),
                );
            }
            Err(error) => return Err(Error::system("connect to rank 0")(error)),
        }
    };
    // A little longer than rank 0 waits, because only it knows who is missing.
    let (began, patience) = (Instant::now(), timeout.saturating_add(Duration::from_millis(500)));
    let ask = |note: Note| {
        send(&connection, &note, &[]);
        readable([&connection].into_iter(), began, patience)?.ok_or_else(timed_out)?;
        match receive(&connection).ok_or(Error::PeerDied { rank: 0 })? {
            (Note::Failed(error), _) => Err(error),
            answer => Ok(answer),
        }
    };
    let hello = Note::Hello { release: RELEASE.into(), job: placement.job.clone(), rank, size };
    let (Note::Memory { offset, len }, Some(file)) = ask(hello)? else {
        return Err(Error::Start("rank 0 did not send the job's memory".into()));
    };
    let memory = JobMemory::open(file)?;
    memory.sign_in(rank)?;
    ask(Note::Ready)?;
    Ok((memory, Extent { offset, len }))
}
