//! How ranks agree on what only some of them know.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_ccl::{Communicator, Op};

use crate::{Error, Result};

/// The lowest rank that has a text, and its text.
pub(crate) fn first_text(comm: &Communicator, own: Option<String>) -> Result<Option<(usize, String)>> {
    let mut first = [own.as_ref().map_or(u64::MAX, |text| (comm.rank() as u64) << 32 | text.len() as u64)];
    comm.allreduce(&mut first, Op::Min)?;
    if first == [u64::MAX] {
        return Ok(None);
    }
    let (rank, mut bytes) = ((first[0] >> 32) as usize, own.unwrap_or_default().into_bytes());
    bytes.resize(first[0] as u32 as usize, 0);
    comm.broadcast(&mut bytes, rank)?;
    Ok(Some((rank, String::from_utf8_lossy(&bytes).into())))
}

/// Gives all ranks the same error if any has been asked for what it cannot have.
pub(crate) fn together<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    if outcome.as_ref().is_err_and(|error| !error.is_bad_request()) {
        return outcome;
    }
    match first_text(comm, outcome.as_ref().err().map(Error::to_string))? {
        None => outcome,
        Some((0, problem)) => Err(Error::Usage(problem)),
        Some((rank, problem)) => Err(Error::Usage(format!("on rank {rank}, {problem}"))),
    }
}

/// Each rank's value, on rank 0.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(comm: &Communicator, own: &T) -> Result<Vec<T>> {
    let own = serde_json::to_vec(own).map_err(std::io::Error::from)?;
    let mut lengths = vec![own.len() as u64; comm.size()];
    comm.allgather(&mut lengths)?;
    let counts: Vec<_> = lengths.into_iter().map(|len| len as usize).collect();
    let mut all = vec![0; if comm.rank() == 0 { counts.iter().sum() } else { 0 }];
    comm.gatherv_into(&own, &mut all, &counts, 0)?;
    let values = serde_json::Deserializer::from_slice(&all).into_iter().collect::<serde_json::Result<_>>();
    Ok(values.map_err(std::io::Error::from)?)
}
