//! All the memory that a job shares is one anonymous, sparse file. It has no name, takes no room
//! in /dev/shm, and goes when the last process does. Parts are handed out at offsets that are
//! never used again, so a mapping can be cached without ever showing another part.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::sync::lock;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// A part of the job's file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[repr(C)]
pub(crate) struct Extent {
    pub offset: u64,
    pub len: usize,
}

/// An extent in this process's address space.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    pub extent: Extent,
}

// SAFETY: a mapping belongs to the process, and gives out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd, extent: Extent) -> Result<Self> {
        let (access, at) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        let failed = Error::system(format_args!("map shared memory"));
        // Huge pages need an aligned address, which the kernel does not pick for a shared file.
        let slack = if extent.len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        // SAFETY: only the range that is reserved here is mapped over or unmapped.
        let start = unsafe {
            rustix::mm::mmap_anonymous(at, extent.len + slack, ProtFlags::empty(), MapFlags::PRIVATE)
                .and_then(|room| {
                    let before = if slack == 0 { 0 } else { room.align_offset(HUGE_PAGE) };
                    let (start, flags) = (room.add(before), MapFlags::SHARED | MapFlags::FIXED);
                    _ = rustix::mm::munmap(room, before);
                    _ = rustix::mm::munmap(start.add(extent.len), slack - before);
                    rustix::mm::mmap(start, extent.len, access, flags, file, extent.offset)
                })
        };
        Ok(Self {
            start: NonNull::new(start.map_err(failed)?.cast()).expect("mmap does not return null"),
            extent,
        })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Fills the page tables in one go, which is much cheaper than a fault for each page.
    pub fn populate(&self) {
        self.advise(libc::MADV_POPULATE_WRITE);
    }

    /// Moves the memory into huge pages, where the kernel can.
    pub fn use_huge_pages(&self) {
        const MADV_COLLAPSE: i32 = 25;
        if self.extent.len >= HUGE_PAGE {
            self.advise(MADV_COLLAPSE);
        }
    }

    fn advise(&self, advice: i32) {
        // SAFETY: the range is this mapping, and these hints leave its contents alone. Kernels that
        // lack them only lose speed.
        unsafe { libc::madvise(self.start().cast(), self.extent.len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and its owner has given up all pointers into it.
        _ = unsafe { rustix::mm::munmap(self.start().cast(), self.extent.len) };
    }
}

pub(crate) struct JobMemory {
    file: OwnedFd,
    /// Its first word is the number of bytes handed out so far.
    header: Mapping,
    inode: u64,
    /// Closing any descriptor of the file would end all of this process's locks on it.
    duplicates: Mutex<Vec<OwnedFd>>,
}

/// Growing a file past the process's limit would raise a signal.
fn check_file_limit(len: u64) -> Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(limit) if len > limit => {
            Err(Error::system("make shared memory")("it counts as a sparse file; raise `ulimit -f`"))
        }
        _ => Ok(()),
    }
}

static JOBS: Mutex<Vec<Weak<JobMemory>>> = Mutex::new(Vec::new());

impl JobMemory {
    pub fn create() -> Result<Arc<Self>> {
        let file = rustix::fs::memfd_create("tutti", MemfdFlags::CLOEXEC)
            .map_err(Error::system("make shared memory"))?;
        check_file_limit(HUGE_PAGE as u64)?;
        rustix::fs::ftruncate(&file, HUGE_PAGE as u64).map_err(Error::system("make shared memory"))?;
        Self::open(file)
    }

    /// Ranks of one job that are threads of one process get the same object.
    pub fn open(file: OwnedFd) -> Result<Arc<Self>> {
        let inode = rustix::fs::fstat(&file).map_err(Error::system("inspect shared memory"))?.st_ino;
        let mut jobs = lock(&JOBS);
        jobs.retain(|job| job.strong_count() > 0);
        if let Some(job) = jobs.iter().filter_map(Weak::upgrade).find(|job| job.inode == inode) {
            lock(&job.duplicates).push(file);
            return Ok(job);
        }
        let header = Mapping::new(file.as_fd(), Extent { offset: 0, len: rustix::param::page_size() })?;
        let job = Arc::new(Self { file, header, inode, duplicates: Mutex::default() });
        jobs.push(Arc::downgrade(&job));
        Ok(job)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A new extent of zeros. Its pages take memory only when they are first touched.
    pub fn reserve(&self, bytes: usize) -> Result<Extent> {
        let len = bytes.max(1).next_multiple_of(rustix::param::page_size());
        // SAFETY: the header is an aligned page that lives as long as `self`, used only through this atomic.
        let handed_out = unsafe { AtomicU64::from_ptr(self.header.start().cast()) };
        let offset = HUGE_PAGE as u64
            + handed_out.fetch_add(len.next_multiple_of(HUGE_PAGE) as u64, Ordering::Relaxed);
        check_file_limit(offset + len as u64)?;
        // Unlike setting the length, this never shrinks the file when ranks do it at once.
        self.commit(Extent { offset: offset + len as u64 - 1, len: 1 })?;
        Ok(Extent { offset, len })
    }

    /// Gives an extent its memory now, so that a lack of it is an error rather than a signal.
    pub fn commit(&self, Extent { offset, len }: Extent) -> Result<()> {
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), offset, len as u64)
        })
        .map_err(Error::system(format_args!("allocate {len} bytes of shared memory")))
    }

    pub fn map(&self, extent: Extent) -> Result<Mapping> {
        Mapping::new(self.file(), extent)
    }

    /// Returns an extent's memory to the system, whoever has it mapped.
    pub fn release(&self, Extent { offset, len }: Extent) {
        _ = rustix::fs::fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            len as u64,
        );
    }

    /// Locks the byte that stands for `rank`. The kernel ends the lock when the process dies, and
    /// forked children do not inherit it, which makes it a true sign of life.
    pub fn sign_in(&self, rank: usize) -> Result<()> {
        self.byte_lock(libc::F_SETLK, rank).map(drop).map_err(Error::system("lock shared memory"))
    }

    /// The process that has signed in as `rank`, if it lives. The id is 0 if it cannot be seen from here.
    pub fn process_of(&self, rank: usize) -> Option<i32> {
        // This form of the question also reports the locks of the process that asks.
        let holder = self.byte_lock(libc::F_OFD_GETLK, rank).ok()?;
        (i32::from(holder.l_type) != libc::F_UNLCK).then_some(holder.l_pid)
    }

    fn byte_lock(&self, command: i32, byte: usize) -> std::io::Result<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut range = libc::flock { l_type, l_whence, l_start: byte as _, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a pointer to a `flock`, and keep none.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut range) } {
            -1 => Err(std::io::Error::last_os_error()),
            _ => Ok(range),
        }
    }
}
