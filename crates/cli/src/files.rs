//! Reading and writing users' files.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tutti_bench::Algo;
use tutti_schedule::{Schedule, Verified, limits};

use crate::failure::{Failure, Result};

pub fn about(path: &Path, problem: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("{}: {problem}", path.display()))
}

pub fn read_schedule(path: &Path) -> Result<Schedule> {
    let too_large =
        || std::io::Error::other(format!("it is past the limit of {} GiB", limits::FILE_BYTES >> 30));
    let read = || {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        // A pipe has no length, so the reading has a limit too.
        let fits = file.metadata()?.len() <= limits::FILE_BYTES
            && file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 <= limits::FILE_BYTES;
        if fits { Ok(bytes) } else { Err(too_large()) }
    };
    let bytes = read().map_err(|error| about(path, error))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Schedule::from_json(&text).map_err(|error| about(path, error))
}

pub fn read_verified(path: &Path) -> Result<Verified> {
    read_schedule(path)?.verify().map_err(|error| about(path, error))
}

/// Replaces the file in one step, so that a failure leaves the old one whole.
pub fn write_atomically(path: &Path, text: &str) -> Result {
    let write = || {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return std::fs::write(path, text);
        }
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let mut file = tempfile::Builder::new()
            .permissions(permissions)
            .tempfile_in(target.parent().unwrap_or(&target))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(target).map(drop).map_err(|error| error.error)
    };
    write().map_err(|error| about(path, format_args!("cannot write it: {}", error.kind())))
}

/// What `--algo` names: a built-in algorithm, or else a file with a schedule, which is verified.
pub fn algorithm_or_schedule(text: &str) -> Result<Algo> {
    let path = Path::new(text);
    match text.parse() {
        Ok(algorithm) => Ok(Algo::BuiltIn(algorithm)),
        Err(unknown) if !path.exists() && !text.contains(['.', '/']) => {
            Err(Failure::usage(format!("{unknown}, or name a file")))
        }
        Err(_) => Ok(Algo::Schedule(read_verified(path)?.into())),
    }
}
