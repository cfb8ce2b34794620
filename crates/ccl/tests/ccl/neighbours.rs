//! Promises 4 and 5: a good neighbour, closed to strangers.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::Signal;
use seccompiler::{SeccompAction, SeccompFilter};
use tutti_ccl::{Communicator, Op};

use crate::job::{Job, hold, if_rank, own_rank, processes, say};
use crate::skip::skip;

fn on_one_host_and_several(ranks: usize, rank: impl FnOnce(Communicator)) {
    processes(&[ranks], &[], rank);
    Job::start(ranks, "", &[("TUTTI_TRANSPORT", "tcp")]).succeed();
}

pub fn kibibytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse()
        .unwrap()
}

pub fn open_files(pid: impl std::fmt::Display) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    entries
        .filter_map(|entry| Some(std::fs::read_link(entry.ok()?.path()).ok()?.to_str()?.to_owned()))
        .collect()
}

#[test]
fn a_waiting_rank_sleeps() {
    on_one_host_and_several(2, |comm| {
        let used = || {
            Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)).unwrap()
        };
        let before = used();
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(1));
            comm.barrier().unwrap();
            std::thread::sleep(Duration::from_secs(1));
            comm.send(&[1u8], 0, 0).unwrap();
        } else {
            let receive = comm.irecv([0u8], 1, 0);
            comm.barrier().unwrap();
            receive.wait().unwrap();
        }
        assert!(used() - before < Duration::from_millis(100), "more than 5% of a core");
    });
}

#[test]
fn a_rank_needs_at_most_16_mib_beyond_its_buffers() {
    on_one_host_and_several(8, |comm| {
        let (input, mut output) = (vec![1f32; 8 << 20], vec![1f32; 8 << 20]);
        let (next, previous) = ((comm.rank() + 1) % 8, (comm.rank() + 7) % 8);
        let before = kibibytes("VmRSS:") - kibibytes("RssFile:");
        comm.allreduce_into(&input, &mut output, Op::Sum).unwrap();
        for late in [5, 0] {
            std::thread::sleep(Duration::from_millis(if comm.rank() == late { 400 } else { 0 }));
            comm.allreduce(&mut output, Op::Sum).unwrap();
        }
        comm.alltoall_into(&input, &mut output).unwrap();
        comm.alltoall(&mut output).unwrap();
        comm.allgather(&mut output).unwrap();
        comm.broadcast(&mut output, 3).unwrap();
        comm.scan(&mut output, Op::Max).unwrap();
        comm.sendrecv(&input, next, &mut output, previous, 0).unwrap();
        // This counts the peers' shared pages as well as the rank's own.
        let grown = kibibytes("VmHWM:") - kibibytes("RssFile:") - before;
        assert!(grown < 16 << 10, "{grown} KiB");
    });
}

#[test]
fn groups_and_buffers_give_back_all_that_they_took() {
    processes(&[2], &[], |comm| {
        let usage = || {
            let memory = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
            let memory = memory
                .into_iter()
                .find(|path| path.read_link().is_ok_and(|file| file.starts_with("/memfd:tutti (deleted)")));
            let blocks = std::os::unix::fs::MetadataExt::blocks(&memory.unwrap().metadata().unwrap());
            (
                blocks / 2048,
                open_files("self").len(),
                std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd").count(),
            )
        };
        let before = usage();
        for _ in 0..100 {
            let group = comm.split(0, 0).unwrap();
            group.allreduce(&mut vec![0f32; 1 << 18], Op::Sum).unwrap();
            group.allreduce(&mut group.alloc::<f32>(1 << 18).unwrap(), Op::Sum).unwrap();
        }
        comm.barrier().unwrap();
        assert_eq!(usage(), before);
    });
}

#[test]
fn a_job_has_no_socket_and_no_named_file() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        comm.allreduce(&mut comm.alloc::<f32>(1 << 20).unwrap(), Op::Sum).unwrap();
        say("running");
        hold();
    });
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::start(3, "", &[("TMPDIR", folder.path().to_str().unwrap())]);
    job.hear_all();
    for rank in 0..3 {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", job.pid(rank))).unwrap();
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(shared.clone().count() > 0 && shared.all(|line| line.ends_with("/memfd:tutti (deleted)")));
        let inherited = open_files("self");
        assert!(
            !open_files(job.pid(rank))
                .iter()
                .any(|file| file.starts_with("socket:") && !inherited.contains(file))
        );
        job.signal(rank, Signal::KILL);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn all_ranks_fall_back_together_if_one_may_not_read_the_others() {
    if_rank(|case| {
        if let Ok(errno) = case.parse()
            && own_rank() == 1
        {
            let (rules, arch) =
                ([(libc::SYS_process_vm_readv, vec![])].into(), std::env::consts::ARCH.try_into().unwrap());
            let filter =
                SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno), arch).unwrap();
            seccompiler::apply_filter(&seccompiler::BpfProgram::try_from(filter).unwrap()).unwrap();
        }
        let comm = Communicator::world().unwrap();
        let mut data = vec![comm.rank() as u32; 1 << 20];
        comm.allreduce(&mut data, Op::Sum).unwrap();
        let mut received = vec![0; 1 << 20];
        comm.sendrecv(&data, (comm.rank() + 1) % 3, &mut received, (comm.rank() + 2) % 3, 0).unwrap();
        assert!(received.iter().all(|&element| element == 3));
        say(comm.last_route().unwrap().transfer);
    });
    let transfers = |case: &str| Job::start(3, case, &[("TUTTI_SINGLE_COPY", "on")]).hear_all();
    for errno in [libc::EPERM, libc::ENOSYS] {
        assert_eq!(transfers(&errno.to_string()), ["staged"; 3]);
    }
    if transfers("") != ["single-copy"; 3] {
        skip("single-copy", "this kernel does not allow process_vm_readv");
    }
}

/// The name on which a waiting rank 0 listens.
fn listener_of(pid: u32) -> SocketAddrUnix {
    let find = || {
        let sockets: BTreeSet<_> = open_files(pid).into_iter().collect();
        std::fs::read_to_string("/proc/net/unix").unwrap().lines().find_map(|line| {
            let [_, _, _, "00010000", _, _, inode, name] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(name.strip_prefix("@")?.to_owned())
                .filter(|_| sockets.contains(&format!("socket:[{inode}]")))
        })
    };
    let name =
        (0..3000).find_map(|_| find().or_else(|| (std::thread::sleep(Duration::from_millis(10)), None).1));
    SocketAddrUnix::new_abstract_name(name.unwrap().as_bytes()).unwrap()
}

fn connect(address: &SocketAddrUnix) -> std::os::fd::OwnedFd {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)
            .unwrap();
    net::connect(&socket, address).unwrap();
    socket
}

#[test]
fn stray_connections_get_nothing_and_the_job_still_starts() {
    if_rank(|_| Communicator::world().unwrap().barrier().unwrap());
    let mut job = Job::new("");
    job.add(0, 2, &[]);
    let address = listener_of(job.pid(0));
    let answer_to = |socket, text: &str| {
        _ = net::send(&socket, text.as_bytes(), net::SendFlags::NOSIGNAL);
        net::recv(&socket, &mut [0; 100], net::RecvFlags::empty()).map_or(0, |(len, _)| len)
    };
    let hello = |job: &str| {
        format!(
            r#"{{"Hello":{{"release":"{}","job":"{job}","rank":1,"size":2}}}}"#,
            env!("CARGO_PKG_VERSION")
        )
    };
    let _silent = connect(&address);
    drop(connect(&address));
    assert_eq!(answer_to(connect(&address), "junk"), 0);
    assert_eq!(answer_to(connect(&address), &hello("another job")), 0);

    if rustix::process::geteuid().is_root() {
        let as_nobody = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            connect(&address)
        };
        let stranger = std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
        assert_eq!(answer_to(stranger, &hello(&format!("{} 0", job.name))), 0);
    } else {
        skip("root", "only root can act as another user");
    }
    job.add(1, 2, &[]);
    job.succeed();
}
