//! A job's address and secret in 128 bytes, which the program passes round itself.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use super::handshake::random;
use super::invitation::{Card, Invitation, listen};
use super::rendezvous::interfaces;
use crate::{Error, Result};

const MARK: [u8; 13] = *b"tutti job id1";
const MOST_ADDRESSES: usize = 5;

/// All that ranks need to meet, like NCCL's unique id; see [`Communicator::join_by_id`](crate::Communicator::join_by_id).
/// It holds the job's secret. It is plain data, for [`bytemuck`] to turn into bytes and back.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct JobId {
    mark: [u8; 13],
    address_count: u8,
    port: [u8; 2],
    secret: [u8; 32],
    addresses: [[u8; 16]; MOST_ADDRESSES],
}

impl JobId {
    /// An id for a job whose rank 0 will be on this host. It opens nothing yet.
    pub fn new() -> Result<Self> {
        let make = || {
            let mut ips: Vec<_> = interfaces()?.into_iter().map(|(_, ip)| ip).collect();
            ips.sort_by_key(IpAddr::is_loopback);
            ips.truncate(MOST_ADDRESSES);
            // Below the ports that Linux hands out, so that it is still free when rank 0 comes.
            let mut ports =
                (20_000..30_000).cycle().skip(usize::from(u16::from_ne_bytes(random()?))).take(10_000);
            let port: u16 =
                ports.find(|&port| listen(None, port).is_ok()).ok_or(std::io::ErrorKind::AddrInUse)?;
            let mut id = Self {
                mark: MARK,
                address_count: ips.len() as u8,
                port: port.to_be_bytes(),
                ..Self::zeroed()
            };
            id.secret = random()?;
            for (address, ip) in id.addresses.iter_mut().zip(ips) {
                *address = match ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                    IpAddr::V6(ip) => ip.octets(),
                };
            }
            Ok::<_, std::io::Error>(id)
        };
        make().map_err(Error::system("make a job id"))
    }

    pub(crate) fn invitation(&self, leads: bool) -> Result<Invitation> {
        let addresses = self.addresses.get(..self.address_count.into()).filter(|_| self.mark == MARK);
        let addresses = addresses.ok_or_else(|| Error::Invalid("this is not a job id of Tutti".into()))?;
        let port = u16::from_be_bytes(self.port);
        let listener = leads.then(|| listen(None, port)).transpose().map_err(|error| {
            Error::Start(format!("rank 0 cannot listen at port {port}: {error}; is another process rank 0?"))
        })?;
        let addresses = addresses.iter().map(|&address| Ipv6Addr::from(address).to_canonical()).collect();
        Ok(Card { addresses, port, secret: self.secret }.invitation(listener))
    }
}
