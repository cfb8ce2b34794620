//! Starting a job: finding this process's place in it, and meeting the other ranks.

mod launcher;
mod rendezvous;
mod store;

pub use launcher::{Launcher, Placement};
pub use store::Store;
pub(crate) use store::through;

use rustix::process::{PTracer, Resource, Rlimit, getpid, getppid, getrlimit, set_ptracer, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::call::Form;
use crate::group::{Abilities, Group, Member};
use crate::net::{self, Invitation, Team, Venue};
use crate::shm::{Heap, JobMemory, Layout, MAX_RANKS, read_process_memory};
use crate::{Communicator, Error, Op, Result, Settings, SingleCopy, TransportKind};

/// Ranks share memory layouts and plans, so they must run the same release.
pub(crate) const RELEASE: &str = env!("CARGO_PKG_VERSION");

fn check_size(size: usize, most: usize, place: &str) -> Result<()> {
    if (1..=most).contains(&size) {
        return Ok(());
    }
    Err(Error::Invalid(format!("the number of ranks {place} must be from 1 to {most}, not {size}")))
}

/// Why rank 0, which expects so many ranks, cannot take one that has introduced itself.
pub(crate) fn check_hello(
    expected: usize,
    release: &str,
    rank: usize,
    size: usize,
    duplicate: bool,
) -> Result<(), String> {
    if release != RELEASE {
        Err(format!("rank 0 runs Tutti {RELEASE}, but rank {rank} runs {release}"))
    } else if size != expected {
        Err(format!("rank 0 expects {expected} ranks, but rank {rank} expects {size}"))
    } else if duplicate {
        Err(format!("two processes are both rank {rank}"))
    } else {
        Ok(())
    }
}

/// Lifts the limit on descriptors, usually 1,024, as far as is allowed, if so many ranks could reach it.
pub(crate) fn allow_descriptors(ranks: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 4 * ranks as u64 + 64) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

pub(crate) fn allowed_cores() -> Result<CpuSet> {
    sched_getaffinity(None).map_err(Error::system("read the CPU affinity"))
}

pub(crate) fn threads(size: usize, settings: &Settings) -> Result<Vec<Communicator>> {
    check_size(size, MAX_RANKS, "on a host")?;
    let memory = JobMemory::create()?;
    let extent = memory.reserve(Layout::bytes(size))?;
    let members: Vec<_> =
        (0..size).map(|rank| Member { rank, signed_in_as: None, pid: getpid().as_raw_pid() }).collect();
    let crowded = std::thread::available_parallelism().map_or(true, |cores| cores.get() < size);
    let join = |rank| {
        let group =
            Group::join(Heap::new(memory.clone()), extent, rank, members.clone(), None, settings.clone())?;
        group.learn(Abilities { single_copy: settings.single_copy != SingleCopy::Never, crowded });
        Ok(Communicator::new(group))
    };
    (0..size).map(join).collect()
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    check_size(size, tutti_schedule::limits::RANKS, "in a job")?;
    if rank >= size {
        return Err(Error::Invalid(format!("rank {rank} is out of range: ranks are 0 to {}", size - 1)));
    }
    Ok(())
}

/// An invitation takes the place of the placement's venue.
pub(crate) fn process(
    placement: &Placement,
    settings: &Settings,
    invitation: Option<Invitation>,
) -> Result<Communicator> {
    let Placement { rank, size, .. } = *placement;
    check_place(rank, size)?;
    allow_descriptors(size);
    let comm = if placement.venue == Venue::Here && invitation.is_none() || size == 1 {
        let comm = on_this_host(placement, settings)?;
        let wants_network =
            settings.transport.is_some_and(|kind| kind != TransportKind::Shm) || settings.host.is_some();
        if size > 1 && comm.exchange(Form::StartUp, [wants_network.into()])?.contains(&[1]) {
            let invitation = Invitation::on_loopback(&comm)?;
            across_hosts(placement, settings, invitation)?
        } else {
            comm
        }
    } else {
        across_hosts(
            placement,
            settings,
            invitation.map_or_else(|| Invitation::new(placement, settings), Ok)?,
        )?
    };
    comm.group().log(|| {
        format!(
            "{size} ranks on {} host(s), over {}, because {}",
            comm.hosts().count(),
            comm.transport().0,
            comm.transport().1
        )
    });
    comm.begin()?;
    Ok(comm)
}

fn on_this_host(placement: &Placement, settings: &Settings) -> Result<Communicator> {
    check_size(placement.size, MAX_RANKS, "on a host")?;
    if placement.size == 1 {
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
        Some(pid) => Ok(Member { rank, signed_in_as: (pid != getpid().as_raw_pid()).then_some(rank), pid }),
        None => Err(Error::PeerDied { rank }),
    };
    let members = (0..placement.size).map(member).collect::<Result<_>>()?;
    let comm = Communicator::new(Group::join(
        Heap::new(memory),
        extent,
        placement.rank,
        members,
        None,
        settings.clone(),
    )?);
    comm.group().learn(compare_notes(&comm)?);
    Ok(comm)
}

/// Meets all ranks over the network, and then those of this host in shared memory.
fn across_hosts(placement: &Placement, settings: &Settings, invitation: Invitation) -> Result<Communicator> {
    let node = net::meet(placement, settings, invitation)?;
    let team =
        Team::new(node.clone(), net::WORLD, (0..).zip(node.roster().inboxes.iter().copied()).collect());
    let ranks = team.hosts.ranks_of(team.hosts.host_of(placement.rank)).to_vec();
    let name = format!("{:x?} {}", &node.roster().session[..16], ranks[0]);
    let seat = ranks.partition_point(|&rank| rank < placement.rank);
    let by_rank = |error| match error {
        Error::PeerDied { rank } => Error::PeerDied { rank: ranks[rank] },
        Error::Timeout { missing, waited, during, .. } => Error::Timeout {
            rank: placement.rank,
            missing: missing.iter().map(|&seat| ranks[seat]).collect(),
            waited,
            during,
        },
        other => other,
    };
    let host = on_this_host(&Placement::new(seat, ranks.len(), name), settings)
        .map_err(by_rank)
        .inspect_err(|error| team.fail(1, error))?;
    if ranks.len() == placement.size {
        return Ok(host);
    }
    let members =
        host.group().members.iter().zip(&ranks).map(|(&member, &rank)| Member { rank, ..member }).collect();
    let crowded = node.roster().crowded.contains(&node.roster().hosts[placement.rank]);
    let group = host.form_group(
        placement.rank,
        members,
        0,
        Some(team),
        Abilities { crowded, ..host.group().abilities() },
    )?;
    let comm = Communicator::new(group);
    // Nobody exits before all have found their neighbours.
    comm.barrier()?;
    Ok(comm)
}

/// Has every rank try to read every other, and counts the cores that they have between them.
fn compare_notes(comm: &Communicator) -> Result<Abilities> {
    let group = comm.group();
    let token = net::random::<8>().map_err(Error::system("get random bytes"))?;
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

    let cores = allowed_cores()?;
    let mut flags: Vec<u8> =
        (0..CpuSet::MAX_CPU).map(|core| cores.is_set(core)).chain([denied]).map(u8::from).collect();
    comm.allreduce(&mut flags, Op::Or)?;
    let single_copy = flags.pop() == Some(0);
    Ok(Abilities { single_copy, crowded: flags.iter().filter(|&&used| used != 0).count() < group.size() })
}
