//! TCP: one connection for each peer that is talked to, made when the first byte is sent.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use rustc_hash::FxHashMap;
use rustix::event::PollFlags;
use rustix::net::sockopt;

use super::Wakers;
use super::batched::{Io, Wire};
use crate::Result;
use crate::group::Group;
use crate::net::{Team, broken, means_gone};
use crate::shm::Visitor;

pub(super) struct Tcp {
    user: Visitor,
    /// Each with the directions in which it has blocked.
    sockets: FxHashMap<usize, (TcpStream, PollFlags)>,
    connecting: bool,
}

/// Both options only add speed, so a kernel that refuses them is not an error.
fn tune(socket: &TcpStream, user: Visitor) {
    // BBR paces each flow by its past, and leaves a sixth of a link idle when flows come in bursts.
    if sockopt::tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr")) {
        _ = sockopt::set_tcp_congestion(socket, "cubic")
            .or_else(|_| sockopt::set_tcp_congestion(socket, "reno"));
    }
    // What the kernel holds unsent goes cold in the cache. Tagged messages need the room, to return early.
    if user == Visitor::Collective {
        let most: libc::c_int = 128 << 10;
        // SAFETY: the option takes an int, which is read during the call.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_NOTSENT_LOWAT,
                (&raw const most).cast(),
                size_of_val(&most) as _,
            )
        };
    }
}

impl Tcp {
    pub fn new(user: Visitor) -> Self {
        Self { user, sockets: FxHashMap::default(), connecting: false }
    }

    fn transfer(
        &mut self,
        group: &Group,
        peer: usize,
        direction: PollFlags,
        call: impl FnOnce(&TcpStream) -> std::io::Result<usize>,
    ) -> Result<Io> {
        let (socket, blocked) = match self.sockets.get_mut(&peer) {
            Some(known) => known,
            None => {
                let connected = Team::of(group).socket(self.user, peer, direction == PollFlags::OUT);
                let Some(socket) = connected.map_err(|error| broken(group, peer, error))? else {
                    self.connecting = true;
                    return Ok(Io::Blocked);
                };
                tune(&socket, self.user);
                self.sockets.entry(peer).or_insert((socket, PollFlags::empty()))
            }
        };
        match call(socket) {
            Ok(0) => Err(broken(group, peer, ErrorKind::UnexpectedEof.into())),
            Ok(bytes) => Ok(Io::Bytes(bytes)),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                *blocked |= direction;
                Ok(Io::Blocked)
            }
            Err(error) => Err(broken(group, peer, error)),
        }
    }
}

impl Wire for Tcp {
    const INLINE: usize = 16 << 10;

    unsafe fn write(&mut self, group: &Group, peer: usize, buffers: [*const [u8]; 2]) -> Result<Io> {
        // SAFETY: the caller's promise.
        let buffers = buffers.map(|buffer| IoSlice::new(unsafe { &*buffer }));
        self.transfer(group, peer, PollFlags::OUT, |mut socket| match buffers[1].is_empty() {
            true => socket.write(&buffers[0]),
            // Unlike `write_vectored`, this raises no SIGPIPE.
            false => Ok(rustix::net::sendmsg(
                socket,
                &buffers,
                &mut Default::default(),
                rustix::net::SendFlags::NOSIGNAL,
            )?),
        })
    }

    unsafe fn read(&mut self, group: &Group, peer: usize, buffer: *mut [u8]) -> Result<Io> {
        // SAFETY: the caller's promise.
        self.transfer(group, peer, PollFlags::IN, |mut socket| socket.read(unsafe { &mut *buffer }))
    }

    fn may_be_readable(&mut self, group: &Group, peer: usize) -> Result<bool> {
        let mut has_bytes = false;
        self.transfer(group, peer, PollFlags::IN, |socket| {
            has_bytes =
                socket.peek(&mut [0]).or_else(|error| if means_gone(&error) { Ok(0) } else { Err(error) })?
                    > 0;
            Ok(1)
        })?;
        Ok(has_bytes)
    }

    fn add_wakers(&mut self, wakers: &mut Wakers) {
        wakers.must_poll |= std::mem::take(&mut self.connecting);
        for (socket, blocked) in self.sockets.values_mut().filter(|(_, blocked)| !blocked.is_empty()) {
            wakers.sockets.push((socket.as_raw_fd(), std::mem::replace(blocked, PollFlags::empty())));
        }
    }

    /// The kernel has its own copy of everything, and goes on delivering it.
    fn close(&mut self, _failed: bool) -> bool {
        true
    }
}
