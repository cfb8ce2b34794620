//! A file that appears only when it is whole. Ranks on its host append to it side by side, and the others send their bytes at the end.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};

use rustix::fs::{Advice, fadvise};
use tempfile::TempPath;
use tutti_ccl::Communicator;

use super::about;
use crate::team::{gather_bytes, together};
use crate::{Error, Result};

const MESSAGE_BYTES: usize = 4 << 20;

pub(super) struct Draft {
    file: File,
    /// Dropping it removes the file, so that any rank that outlives a failure does.
    name: Option<TempPath>,
    /// Whether this rank publishes it.
    pub is_own: bool,
    /// `None` if the file is only this rank's stand-in for one that is out of its reach.
    flusher: Option<SyncSender<()>>,
}

fn failure(cause: std::io::Error) -> Error {
    Error::System { action: "write the output".into(), cause }
}

/// Starts a thread that, when it is told to, hands a file's new pages to the disk and drops the old ones. The disk then
/// works while the join does, and the page cache does not grow with the output.
fn flusher(file: &File) -> std::io::Result<Option<SyncSender<()>>> {
    let (file, (sender, receiver)) = (file.try_clone()?, sync_channel(1));
    std::thread::Builder::new()
        .spawn(move || receiver.iter().for_each(|()| _ = fadvise(&file, 0, None, Advice::DontNeed)))?;
    Ok(Some(sender))
}

impl Draft {
    /// A collective call. The draft lies beside `path`. It is rank 0's if it `is_shared`, and otherwise each rank has its own.
    pub fn create(comm: &Communicator, path: &Path, is_shared: bool) -> Result<Self> {
        let own = || -> std::io::Result<Self> {
            let old = path.metadata().ok().filter(|old| old.is_file());
            let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
            let mut builder = tempfile::Builder::new();
            builder.prefix(".tutti").permissions(permissions).append(true);
            let (file, name) = builder.tempfile_in(path.parent().unwrap_or(path))?.into_parts();
            Ok(Self { flusher: flusher(&file)?, file, name: Some(name), is_own: true })
        };
        let refusal = |error| about(path, format_args!("cannot write it: {error}"));
        let own = together(comm, (!is_shared || comm.rank() == 0).then(own).transpose().map_err(refusal))?;
        let name = own.as_ref().and_then(|own| own.name.as_deref()).unwrap_or(Path::new(""));
        let names = gather_bytes(comm, name.as_os_str().as_bytes())?;
        // Only one kernel keeps appends apart.
        let is_near = comm.hosts().host_of(comm.rank()) == comm.hosts().host_of(0);
        let other = || match is_near.then(|| File::options().append(true).open(OsStr::from_bytes(&names[0])))
        {
            Some(Ok(file)) => Ok(Self {
                flusher: flusher(&file)?,
                file,
                name: Some(TempPath::try_from_path(OsStr::from_bytes(&names[0]))?),
                is_own: false,
            }),
            _ => tempfile::tempfile().map(|file| Self { file, name: None, is_own: false, flusher: None }),
        };
        together(comm, own.map_or_else(other, Ok).map_err(refusal))
    }

    /// Keeps the bytes together, and returns where they begin.
    pub fn append(&mut self, bytes: &[u8]) -> std::io::Result<u64> {
        if self.file.write(bytes)? < bytes.len() {
            return Err(std::io::Error::other("the disk has taken only a part of a write; it may be full"));
        }
        _ = self.flusher.as_ref().map(|flusher| flusher.try_send(()));
        Ok(self.file.stream_position()? - bytes.len() as u64)
    }

    /// A collective call for a shared draft, after the ranks' last appends. Returns by how much this rank's bytes have moved.
    pub fn gather(&mut self, comm: &Communicator) -> Result<u64> {
        let mut is_remote = vec![u8::from(self.flusher.is_none()); comm.size()];
        comm.allgather(&mut is_remote)?;
        let (mut message, mut starts) = (vec![0; MESSAGE_BYTES], vec![0; comm.size()]);
        if self.flusher.is_none() {
            self.file.rewind().map_err(failure)?;
            while let len @ 1.. = self.file.read(&mut message).map_err(failure)? {
                comm.send(&message[..len], 0, 0)?;
            }
            comm.send::<u8>(&[], 0, 0)?;
        }
        for rank in (0..comm.size()).filter(|&rank| comm.rank() == 0 && is_remote[rank] == 1) {
            starts[rank] = self.file.metadata().map_err(failure)?.len();
            while let len @ 1.. = comm.recv(&mut message, rank, 0)? {
                self.append(&message[..len]).map_err(failure)?;
            }
        }
        comm.broadcast(&mut starts, 0)?;
        Ok(starts[comm.rank()])
    }

    /// A collective call. No rank's draft gets its name before all are on disk.
    pub fn publish(mut self, comm: &Communicator, path: &Path) -> Result<()> {
        let failed = |cause| Error::System { action: format!("write {}", path.display()), cause };
        let own = self.name.take_if(|_| self.is_own);
        together(comm, own.iter().try_for_each(|_| self.file.sync_all()).map_err(failed))?;
        let rename = |name: TempPath| {
            std::fs::create_dir_all(path.parent().unwrap_or(path))?;
            Ok(name.persist(path)?)
        };
        together(comm, own.map_or(Ok(()), rename).map_err(failed))
    }
}
