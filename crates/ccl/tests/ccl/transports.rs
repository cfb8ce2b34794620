//! One conformance suite, for every transport.

use std::path::Path;

use tutti_ccl::{Communicator, Settings, Survey};

use crate::job::{Job, if_rank, own_rank, say};
use crate::peers::{installed, mpi_environment};
use crate::skip::skip;
use crate::{late, messages, mismatches, nonblocking, results};

pub fn is_installed(transport: &str) -> bool {
    let ucx = || Survey::take(&Settings::default()).unwrap().ucx;
    transport != "ucx" || ucx().starts_with("UCX") || (skip("ucx", ucx()), false).1
}

/// A name, a test, and the layouts at which it runs, with a letter for each rank's host.
type Part = (&'static str, fn(Communicator), &'static [&'static str]);

/// A second job of the same processes has streams of its own.
fn two_worlds(first: Communicator) {
    let second = Communicator::world().unwrap();
    let mut got = [[0u8]; 2];
    if first.rank() == 0 {
        first.send(&[1u8], 1, 0).and_then(|()| second.send(&[2u8], 1, 0)).unwrap();
    } else {
        let early = first.irecv([0u8], 0, 9);
        second.recv(&mut got[1], 0, 0).and_then(|_| first.recv(&mut got[0], 0, 0)).unwrap();
        first.send(&[0u8], 0, 0).unwrap();
        assert_eq!((got, early.wait().unwrap().0), ([[1], [2]], [3]));
        return;
    }
    first.recv(&mut got[0], 1, 0).and_then(|_| first.send(&[3u8], 1, 9)).unwrap();
}
const SUITE: [Part; 9] = [
    ("two worlds", two_worlds, &["ab"]),
    ("collectives", |comm| results::random_calls(&comm, 150, 8), &["ab", "abc", "abcde", "aabb", "abacbac"]),
    ("sub-groups", results::sub_groups, &["aabbbca"]),
    ("messages", messages::all_patterns, &["ab", "abbca"]),
    ("any rank", messages::from_any_rank, &["abca"]),
    ("mismatches", mismatches::all_mismatches, &["ab", "abbca"]),
    ("background", nonblocking::work_finishes_while_the_caller_does_nothing, &["aba"]),
    ("late ranks", late::the_default_has_the_same_bits_whoever_is_late, &["abc", "abcde", "abacbdc"]),
    ("past 2 GiB", results::counts_past_two_to_the_31, &["ab"]),
];

/// Runs the suite. `start` starts the ranks of a job.
fn conform(transport: &'static str, start: impl Fn(&mut Job, usize, &[(&str, &str)])) {
    if_rank(|case| {
        let (part, layout) = case.split_once(':').unwrap();
        let mut settings = Settings::from_env().unwrap();
        let placement = tutti_ccl::Placement::from_env().unwrap().unwrap();
        settings.host = (transport != "shm").then(|| layout[placement.rank..][..1].to_owned());
        let comm = Communicator::join(&placement, &settings).unwrap();
        assert_eq!(comm.transport().0.to_string(), transport);
        let hosts = comm.hosts();
        assert!(
            transport == "shm"
                || layout
                    .bytes()
                    .enumerate()
                    .all(|(rank, host)| hosts.host_of(rank) == usize::from(host - b'a'))
        );
        let last = comm.split(0, 0).unwrap();
        SUITE.iter().find(|(name, ..)| *name == part).unwrap().1(comm);
        // An mpirun ends the job when a rank exits after a failure, even an intended one.
        last.barrier().unwrap();
        say("passed");
        last.barrier().unwrap();
    });
    static ONE_LARGE_JOB_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    for (part, _, layouts) in SUITE {
        let _turn = part.contains("GiB").then(|| ONE_LARGE_JOB_AT_A_TIME.lock());
        for layout in layouts {
            let mut job = Job::new(&format!("{part}:{layout}"));
            start(
                &mut job,
                layout.len(),
                &[
                    ("TUTTI_TRANSPORT", transport),
                    ("TUTTI_SINGLE_COPY", if part == "background" { "off" } else { "on" }),
                ],
            );
            println!("{part} at {layout}");
            assert_eq!(job.hear(0), "passed");
            if part == "mismatches" && transport == "mpi" { job.abandon() } else { job.succeed() }
        }
    }
}

fn by_hand(job: &mut Job, ranks: usize, variables: &[(&str, &str)]) {
    (0..ranks).for_each(|rank| job.add(rank, ranks, variables));
}

pub fn add_under_mpirun(job: &mut Job, prefix: &Path, ranks: usize, variables: &[(&str, &str)]) {
    let mpi = mpi_environment(prefix);
    let variables: Vec<_> =
        mpi.iter().map(|(name, value)| (*name, value.as_str())).chain(variables.iter().copied()).collect();
    job.add_under(&["mpirun", "-n", &ranks.to_string()], &variables);
}

fn under_mpirun(package: &str) {
    let Some(prefix) = installed("mpi", package) else { return };
    conform("mpi", |job, ranks, variables| add_under_mpirun(job, &prefix, ranks, variables));
}

#[test]
fn shared_memory_conforms() {
    conform("shm", by_hand);
}

#[test]
fn tcp_conforms() {
    conform("tcp", by_hand);
}

#[test]
fn ucx_conforms() {
    if is_installed("ucx") {
        conform("ucx", by_hand);
    }
}

#[test]
fn open_mpi_conforms() {
    under_mpirun("openmpi");
}

#[test]
fn mpich_conforms() {
    under_mpirun("mpich");
}

#[test]
fn ranks_that_ask_for_different_transports_are_named() {
    if_rank(|_| {
        let transport = [tutti_ccl::TransportKind::Tcp, tutti_ccl::TransportKind::Ucx][own_rank()];
        let placement = tutti_ccl::Placement::from_env().unwrap().unwrap();
        say(Communicator::join(&placement, &Settings::default().with_transport(transport)).unwrap_err());
    });
    for heard in Job::start(2, "", &[]).hear_all() {
        assert!(heard.ends_with("rank 0 asks for the tcp transport, but rank 1 for ucx"), "{heard}");
    }
}

#[test]
fn tutti_lives_beside_a_program_that_uses_mpi_itself() {
    if_rank(|_| {
        // SAFETY: these are MPICH's functions and handles, called in a valid order.
        unsafe {
            let library = libloading::Library::new(std::env::var("TEST_LIBRARY").unwrap()).unwrap();
            let init = library.get::<unsafe extern "C" fn(usize, usize) -> i32>(b"MPI_Init").unwrap();
            let send = library
                .get::<unsafe extern "C" fn(*const u8, i32, i32, i32, i32, i32) -> i32>(b"MPI_Send")
                .unwrap();
            let recv = library
                .get::<unsafe extern "C" fn(*mut u8, i32, i32, i32, i32, i32, usize) -> i32>(b"MPI_Recv")
                .unwrap();
            let (world, byte) = (0x4400_0000, 0x4c00_010d);
            init(0, 0);
            let comm = Communicator::world().unwrap();
            let (peer, mut got) = (1 - comm.rank() as i32, 0u8);
            // With the very tag that Tutti uses, on the program's own communicator.
            send(&42, 1, byte, peer, 0, world);
            results::random_calls(&comm, 20, 9);
            recv(&raw mut got, 1, byte, peer, 0, world, 1);
            assert_eq!(got, 42);
            assert!(
                comm.split(0, 0)
                    .unwrap()
                    .ibarrier()
                    .wait()
                    .unwrap_err()
                    .to_string()
                    .contains("MPI_THREAD_MULTIPLE")
            );
            assert_eq!(library.get::<unsafe extern "C" fn() -> i32>(b"MPI_Finalize").unwrap()(), 0);
            assert!(comm.barrier().unwrap_err().to_string().contains("finalized"));
            std::mem::forget(library);
        }
    });
    let Some(prefix) = installed("mpi", "mpich") else { return };
    let (mut job, library, mpi) = (Job::new(""), prefix.join("lib/libmpi.so.12"), mpi_environment(&prefix));
    let own = [("TUTTI_TRANSPORT", "mpi"), ("TEST_LIBRARY", library.to_str().unwrap())];
    job.add_under(
        &["mpirun", "-n", "2"],
        &mpi.iter().map(|(name, value)| (*name, value.as_str())).chain(own).collect::<Vec<_>>(),
    );
    job.succeed();
}
