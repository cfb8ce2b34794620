//! Starting a job: finding this process's place in it, and meeting the other ranks.

mod launcher;
mod rendezvous;

pub use launcher::{Launcher, Placement};

use rustix::process::{PTracer, getpid, getppid, set_ptracer};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::call::Form;
use crate::shm::{Abilities, Group, JobMemory, Layout, MAX_RANKS, Member, read_process_memory};
use crate::{Communicator, Error, Op, Result, Settings, SingleCopy};

fn check_size(size: usize) -> Result<()> {
    if (1..=MAX_RANKS).contains(&size) {
        return Ok(());
    }
    Err(Error::Invalid(format!("the number of ranks on a host must be from 1 to {MAX_RANKS}, not {size}")))
}

pub(crate) fn threads(size: usize, settings: &Settings) -> Result<Vec<Communicator>> {
    check_size(size)?;
    let memory = JobMemory::create()?;
    let extent = memory.reserve(Layout::bytes(size))?;
    let members = vec![Member { signed_in_as: None, pid: getpid().as_raw_pid() }; size];
    let crowded = std::thread::available_parallelism().map_or(true, |cores| cores.get() < size);
    let join = |rank| {
        let group = Group::first(memory.clone(), extent, rank, members.clone(), settings.clone())?;
        group.learn(Abilities { single_copy: settings.single_copy != SingleCopy::Never, crowded });
        Ok(Communicator::new(group))
    };
    (0..size).map(join).collect()
}

pub(crate) fn process(placement: &Placement, settings: &Settings) -> Result<Communicator> {
    let Placement { rank, size, .. } = *placement;
    check_size(size)?;
    if rank >= size {
        return Err(Error::Invalid(format!("rank {rank} is out of range: ranks are 0 to {}", size - 1)));
    }
    if size == 1 {
        return Ok(threads(1, settings)?.remove(0));
    }
    // Under Yama, siblings may read each other only if they let their parent's descendants do so.
    if let Some(parent) =
        getppid().filter(|parent| settings.single_copy != SingleCopy::Never && !parent.is_init())
    {
        _ = set_ptracer(PTracer::ProcessID(parent));
    }
    let (memory, extent) = rendezvous::meet(placement, settings.timeout)?;
    let member = |rank| match memory.process_of(rank) {
        Some(pid) => Ok(Member { signed_in_as: (pid != getpid().as_raw_pid()).then_some(rank), pid }),
        None => Err(Error::PeerDied { rank }),
    };
    let members = (0..size).map(member).collect::<Result<_>>()?;
    let comm = Communicator::new(Group::first(memory.clone(), extent, rank, members, settings.clone())?);
    let abilities = compare_notes(&comm)?;
    comm.begin(abilities)?;
    Ok(comm)
}

/// Has every rank try to read every other, and counts the cores that they have between them.
fn compare_notes(comm: &Communicator) -> Result<Abilities> {
    let group = comm.group();
    let mut token = [0u8; 8];
    rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())
        .map_err(Error::system("get random bytes"))?;
    let token = std::hint::black_box(&token);
    let notes = comm
        .exchange(Form::StartUp, [token.as_ptr().expose_provenance() as u64, u64::from_ne_bytes(*token)])?;
    let readable = |(member, &[address, expected]): (&Member, &[u64; 2])| {
        let mut found = 0u64;
        // SAFETY: the target is `found`.
        let read = unsafe { read_process_memory(member.pid, address as usize, (&raw mut found).cast(), 8) };
        read.is_ok() && found == expected
    };
    let denied =
        !(group.settings.single_copy != SingleCopy::Never && group.members.iter().zip(&notes).all(readable));

    let cores = sched_getaffinity(None).map_err(Error::system("read the CPU affinity"))?;
    let mut flags: Vec<u8> =
        (0..CpuSet::MAX_CPU).map(|core| cores.is_set(core)).chain([denied]).map(u8::from).collect();
    comm.allreduce(&mut flags, Op::Or)?;
    let single_copy = flags.pop() == Some(0);
    Ok(Abilities { single_copy, crowded: flags.iter().filter(|&&used| used != 0).count() < group.size() })
}
