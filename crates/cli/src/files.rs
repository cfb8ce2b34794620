//! Reading and writing users' files.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tutti_bench::Algo;
use tutti_schedule::{Collective, Schedule, Topology, Verified, limits};

pub use tutti_join::files::has_ending;

use crate::failure::{Failure, Result};

pub fn about(path: &Path, problem: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("{}: {problem}", path.display()))
}

pub fn read_text(path: &Path) -> Result<String> {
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
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn read_schedule(path: &Path) -> Result<Schedule> {
    Schedule::from_text(&read_text(path)?).map_err(|error| about(path, error))
}

pub fn read_collective(path: &Path) -> Result<Collective> {
    Collective::from_json(&read_text(path)?).map_err(|error| about(path, error))
}

pub fn read_topology(path: &Path) -> Result<Topology> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    Topology::from_text(&name, &read_text(path)?).map_err(|error| about(path, error))
}

/// Whether a word that is no known name is meant as a file.
pub fn is_path(text: &str) -> bool {
    Path::new(text).exists() || text.contains(['.', '/'])
}

/// What `--topology` names: a built-in one, or else a file.
pub fn topology(text: &str) -> Result<Topology> {
    match text.parse() {
        Ok(topology) => Ok(topology),
        Err(problem) if !is_path(text) => Err(Failure::usage(problem)),
        Err(_) => read_topology(text.as_ref()),
    }
}

/// For a command that would otherwise find out after long work.
pub fn check_writable(path: &Path) -> Result {
    let folder = std::path::absolute(path)
        .ok()
        .and_then(|path| Some(path.parent()?.to_owned()))
        .filter(|folder| folder.is_dir());
    let problem = match (path.metadata(), folder) {
        (Ok(old), _) if old.is_dir() => "it is a folder",
        (Ok(old), _) if !old.is_file() => return Ok(()),
        (_, Some(folder)) if tempfile::tempfile_in(&folder).is_ok() => return Ok(()),
        (_, Some(_)) => "its folder takes no new file",
        (_, None) => "there is no such folder",
    };
    Err(about(path, format_args!("cannot write it: {problem}")))
}

pub fn write_or_print(path: Option<&Path>, text: &str) -> Result {
    path.map_or_else(
        || Ok(std::io::stdout().write_all(text.as_bytes())?),
        |path| write_atomically(path, text),
    )
}

pub fn read_verified(path: &Path) -> Result<Verified> {
    read_schedule(path)?.verify().map_err(|error| about(path, error))
}

/// Replaces the file in one step, so that a failure leaves the old one whole.
pub fn write_atomically(path: &Path, content: impl AsRef<[u8]>) -> Result {
    let write = || {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return std::fs::write(path, &content);
        }
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let mut file = tempfile::Builder::new()
            .permissions(permissions)
            .tempfile_in(target.parent().unwrap_or(&target))?;
        file.write_all(content.as_ref())?;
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
        Err(unknown) if !is_path(text) => Err(Failure::usage(format!("{unknown}, or name a file"))),
        Err(_) => Ok(Algo::Schedule(read_verified(path)?.into())),
    }
}
