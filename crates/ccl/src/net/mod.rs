//! Jobs on several hosts: how their ranks meet, prove who they are, and keep watch on each other.
//! The data itself travels by [`transport`](crate::transport).

mod carrier;
mod handshake;
mod invitation;
mod job_id;
mod node;
mod rendezvous;
mod secret;
mod service;
mod store;
mod team;
mod vigil;

pub(crate) use carrier::Carrier;
pub(crate) use carrier::{Equipment, mpi_candidates, rdma_ports};
pub use carrier::{TransportKind, open_mpi};
pub(crate) use handshake::random;
pub(crate) use invitation::{Invitation, Venue};
pub use job_id::JobId;
pub(crate) use node::{Node, SharedWorker, WORLD};
pub(crate) use rendezvous::{host_identity, interfaces, meet};
pub(crate) use secret::key_file;
pub(crate) use service::means_gone;
pub(crate) use team::{Team, broken, vendor_failed};
pub(crate) use vigil::{Vigil, Wait};
