//! The secret of a job whose launcher has no way to pass one round.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::handshake::random;
use crate::settings::text_of;
use crate::{Error, Result};

/// `TUTTI_SECRET`. It is kept out of [`Settings`](crate::Settings), which programs print.
pub(super) fn from_environment() -> Option<Vec<u8>> {
    text_of("TUTTI_SECRET").map(String::into_bytes)
}

/// Where the user's key is. Hosts that share home folders share it.
pub(crate) fn key_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".config/tutti/key"))
}

/// `TUTTI_SECRET`, or else the user's key, which is made if there is none.
pub(super) fn standing() -> Result<Vec<u8>> {
    if let Some(secret) = from_environment() {
        return Ok(secret);
    }
    let path = key_file()
        .ok_or_else(|| Error::Start("there is no home folder for a key; set TUTTI_SECRET".into()))?;
    let key = read(&path).or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            create(&path).and_then(|()| read(&path))
        } else {
            Err(error)
        }
    });
    key.map_err(|error| {
        Error::Start(format!(
            "cannot use the key in {}: {error}; mend that or set TUTTI_SECRET",
            path.display()
        ))
    })
}

fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let (mut file, mut key) = (std::fs::File::open(path)?, Vec::new());
    let about = file.metadata()?;
    if about.mode() & 0o077 != 0 || about.uid() != rustix::process::geteuid().as_raw() {
        return Err(std::io::Error::other("it must belong to you and be closed to others, as by chmod 600"));
    }
    file.read_to_end(&mut key)?;
    if key.trim_ascii().is_empty() {
        Err(std::io::Error::other("it is empty"))
    } else {
        Ok(key.trim_ascii().to_vec())
    }
}

/// Ranks that start together all try this. The first one wins, and the file is never seen half written.
fn create(path: &Path) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    random::<32>()?.iter().try_for_each(|byte| write!(file, "{byte:02x}"))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}
