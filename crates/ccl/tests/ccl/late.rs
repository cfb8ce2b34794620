//! Allreduces with late ranks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use tutti_ccl::schedule::{Collective, Recipe};
use tutti_ccl::{Algorithm, Communicator, Element, Error, Kind, LateRanks, Op, bf16};

use crate::job::{Job, hold, if_rank, processes, say};
use crate::{settings, threads, threads_with};

/// Values of very different sizes, so that any other order of adding shows.
fn floats(seed: u64, rank: usize, len: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed * 1000 + rank as u64);
    let period: Vec<_> = (0..1009).map(|_| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-3..4))).collect();
    period.into_iter().cycle().take(len).collect()
}

fn tree(terms: &[f32]) -> f32 {
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    if left.is_empty() { right[0] } else { tree(left) + tree(right) }
}

/// The sums of one period: first within each host, then over the hosts.
fn sums(comm: &Communicator, input: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    let (hosts, inputs) = (comm.hosts(), (0..comm.size()).map(input).collect::<Vec<_>>());
    let of_host = |host, at: usize| {
        tree(&hosts.ranks_of(host).iter().map(|&rank| inputs[rank][at]).collect::<Vec<_>>())
    };
    (0..1009).map(|at| tree(&(0..hosts.count()).map(|host| of_host(host, at)).collect::<Vec<_>>())).collect()
}

/// Calls in place or not, in ordinary or shared memory, after a delay. Returns who was taken for late.
fn check<T: Element + PartialEq>(
    comm: &Communicator,
    (input, op): (Vec<T>, Op),
    delay: Duration,
    form: u8,
    period: &[T],
) -> Vec<usize> {
    let (mut ordinary, mut shared) = (vec![T::zeroed(); input.len()], comm.alloc::<T>(input.len()).unwrap());
    let output = if form & 1 == 0 { &mut ordinary[..] } else { &mut shared[..] };
    if form & 2 == 0 {
        output.copy_from_slice(&input);
    }
    comm.barrier().unwrap();
    std::thread::sleep(delay);
    if form & 2 == 0 { comm.allreduce(output, op) } else { comm.allreduce_into(&input, output, op) }.unwrap();
    let late = comm.last_route().unwrap().late_ranks;
    let wrong = || (0..output.len()).filter(|&at| output[at] != period[at % period.len()]);
    let call = format!("{} x {} in form {form}, without {late:?}", input.len(), T::DTYPE);
    assert!(
        output.chunks(period.len()).all(|part| *part == period[..part.len()]),
        "{call}: {} are wrong, from {:?} to {:?}",
        wrong().count(),
        wrong().next(),
        wrong().next_back()
    );
    late
}

/// Random ranks are late by random times up to `longest`, and in each of the first calls just one, by that.
fn random_delays(
    comm: &Communicator,
    calls: u64,
    lens: std::ops::Range<usize>,
    longest: Duration,
) -> BTreeSet<Vec<usize>> {
    let call = |seed: u64| {
        let mut rng = Rng::with_seed(seed);
        let (len, rank, n) = (rng.usize(lens.clone()), comm.rank(), comm.size());
        let mut delays = vec![Duration::ZERO; n];
        match seed {
            0..3 => delays[seed as usize * (n - 1) / 2] = longest,
            _ => {
                (0..rng.usize(..4)).for_each(|_| delays[rng.usize(..n)] = longest.mul_f64(rng.f64().powi(2)))
            }
        }
        // The ranks mix forms in half of the calls.
        let form = rng.u8(..) >> if rng.bool() { rank % 7 } else { 0 };
        let narrow = |values: Vec<f32>| values.into_iter().map(bf16::from_f32).collect::<Vec<_>>();
        let bytes =
            |rank, len| floats(seed, rank, len).iter().map(|value| value.to_bits() as u8).collect::<Vec<_>>();
        match seed % 4 {
            0 => check(
                comm,
                (floats(seed, rank, len), Op::Sum),
                delays[rank],
                form,
                &sums(comm, |rank| floats(seed, rank, 1009)),
            ),
            1 => {
                let averages: Vec<_> =
                    sums(comm, |rank| floats(seed, rank, 1009)).iter().map(|sum| sum / n as f32).collect();
                check(comm, (floats(seed, rank, len), Op::Avg), delays[rank], form, &averages)
            }
            2 => {
                let sums =
                    sums(comm, |rank| narrow(floats(seed, rank, 1009)).into_iter().map(f32::from).collect());
                check(comm, (narrow(floats(seed, rank, 2 * len)), Op::Sum), delays[rank], form, &narrow(sums))
            }
            // Partial sums of these are eight times as wide, and soon find no room.
            _ => {
                let sums = sums(comm, |rank| bytes(rank, 1009).into_iter().map(f32::from).collect());
                let averages: Vec<_> = sums.into_iter().map(|sum| (sum as usize / n) as u8).collect();
                check(comm, (bytes(rank, 4 * len), Op::Avg), delays[rank], form, &averages)
            }
        }
    };
    (0..calls).map(call).collect()
}

pub fn the_default_has_the_same_bits_whoever_is_late(comm: Communicator) {
    let (hosts, n) = (comm.hosts().count(), comm.size());
    let len = if hosts == 1 { 8 << 20 } else { hosts << 18 };
    let seen = random_delays(&comm, 8, len..len + 300_000, Duration::from_millis(250));
    let found = |rank| seen.iter().any(|late| late.contains(&rank));
    assert!(hosts == 1 && n < 7 || [0, (n - 1) / 2, n - 1].into_iter().any(found), "{seen:?}");
}

#[test]
fn two_hop_has_the_same_bits_whoever_is_late_and_whenever() {
    let run = |comm: Communicator| {
        comm.use_algorithm(Kind::Allreduce, Algorithm::TwoHop).unwrap();
        let seen = random_delays(&comm, 60, 5000..200_000, Duration::from_millis(25));
        assert!(seen.len() > 2 && (comm.size() < 5 || seen.iter().any(|late| late.len() > 1)), "{seen:?}");
    };
    processes(&[3, 8], &[], run);
    processes(&[5], &[("TUTTI_SINGLE_COPY", "off")], run);
    threads(6, run);
}

#[test]
fn the_other_algorithms_for_late_ranks_find_them_are_told_them_or_have_them_written_in() {
    for n in [2, 3, 4, 5, 8] {
        threads(n, |comm| {
            let input: Vec<_> = (0..100_003).map(|at| (at % 1009 * (comm.rank() + 1)) as i64).collect();
            let sums: Vec<_> = (0..1009).map(|at| (at * n * (n + 1) / 2) as i64).collect();
            let call = |late: usize, form| {
                let delay = Duration::from_millis(if comm.rank() == late { 60 } else { 0 });
                check(&comm, (input.clone(), Op::Sum), delay, form, &sums)
            };
            for algorithm in [Algorithm::Stragglar, Algorithm::LateBroadcast] {
                comm.use_algorithm(Kind::Allreduce, algorithm).unwrap();
                comm.expect_late(LateRanks::Detect).unwrap();
                assert!((0..4).map(|form| call(1, form)).collect::<Vec<_>>().contains(&vec![1]));
                comm.expect_late(LateRanks::Known(vec![0])).unwrap();
                assert_eq!([call(0, 0), call(1, 3)], [[0], [0]], "a wrong hint only costs time");
            }
            let recipe = Recipe::from(Algorithm::Stragglar).with_late(&[n / 2]).with_chunks(3 * (n - 1));
            comm.use_schedule(
                recipe.generate(Collective::new(Kind::Allreduce, n).unwrap()).unwrap().verify().unwrap(),
            )
            .unwrap();
            assert_eq!(call(n / 2, 0), [n / 2]);
        });
    }
}

#[test]
fn a_late_rank_that_dies_or_never_comes_is_named() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        comm.use_algorithm(Kind::Allreduce, Algorithm::TwoHop).unwrap();
        let mut data = vec![1f32; 1 << 20];
        comm.allreduce(&mut data, Op::Sum).unwrap();
        say("ready");
        if comm.rank() == 0 {
            hold();
        }
        say(comm.allreduce(&mut data, Op::Sum).unwrap_err());
        hold();
    });
    for (transport, dies) in [("shm", true), ("shm", false), ("tcp", true), ("tcp", false)] {
        let mut job = Job::start(
            4,
            "",
            &[("TUTTI_TRANSPORT", transport), ("TUTTI_TIMEOUT", if dies { "60" } else { "3" })],
        );
        job.hear_all();
        std::thread::sleep(Duration::from_millis(100));
        job.signal(0, if dies { Signal::KILL } else { Signal::STOP });
        let began = Instant::now();
        for heard in (1..4).map(|rank| job.hear(rank)) {
            assert!(heard.contains(if dies { "rank 0 died" } else { "for rank 0" }), "{transport}: {heard}");
        }
        assert!(began.elapsed() < Duration::from_secs(10));
    }
}

#[test]
fn a_late_rank_with_another_call_fails_all_at_once() {
    type Call = fn(&Communicator) -> tutti_ccl::Result<()>;
    let others: [Call; 3] = [
        |comm| comm.allreduce(&mut vec![1f32; 99_999], Op::Sum),
        |comm| comm.barrier(),
        |comm| {
            comm.expect_late(LateRanks::Ignore)
                .and_then(|()| comm.allreduce(&mut vec![1f32; 100_000], Op::Sum))
        },
    ];
    for (other, delay) in others.into_iter().flat_map(|other| [(other, 0), (other, 50)]) {
        let errors = threads_with(5, &settings(), |comm| {
            comm.use_algorithm(Kind::Allreduce, Algorithm::TwoHop).unwrap();
            if comm.rank() != 2 {
                return comm.allreduce(&mut vec![1f32; 100_000], Op::Sum);
            }
            std::thread::sleep(Duration::from_millis(delay));
            other(&comm)
        });
        assert!(
            errors.iter().all(|error| matches!(error, Err(Error::Mismatch { sequence: 1, .. }))),
            "{errors:?}"
        );
    }
}

#[test]
fn every_rank_is_told_who_came_last_and_how_long_the_others_waited() {
    let run = |comm: Communicator| {
        comm.barrier().unwrap();
        comm.reset_lateness();
        for (late, len) in [(3, 1), (3, 1 << 21), (0, 5000), (3, 0)] {
            let mut data = vec![1f32; len];
            std::thread::sleep(Duration::from_millis(if comm.rank() == late { 200 } else { 0 }));
            comm.allreduce(&mut data, Op::Sum).unwrap();
        }
        let lateness = comm.lateness().unwrap();
        assert_eq!(lateness.iter().map(|rank| rank.times_last).collect::<Vec<_>>(), [1, 0, 0, 3, 0]);
        assert!((400..1500).contains(&lateness[3].others_waited.as_millis()), "{lateness:?}");
        assert_eq!(comm.lateness().unwrap(), lateness, "asking does not count");
    };
    processes(&[5], &[], run);
    processes(&[5], &[("TUTTI_TRANSPORT", "tcp")], run);
}

#[test]
fn a_paced_rank_sends_all_even_if_what_it_waited_for_comes_at_once() {
    processes(&[3], &[("TUTTI_TRANSPORT", "tcp"), ("TUTTI_TIMEOUT", "10")], |comm| {
        comm.use_algorithm(Kind::Allreduce, Algorithm::TwoShot).unwrap();
        // The sums of these are wide, so their segments are short, and several are received in one turn.
        for kibibytes in (100..1100).step_by(5) {
            let mut data = vec![7u8; kibibytes << 10];
            comm.allreduce(&mut data, Op::Avg).unwrap();
            assert!(data.iter().all(|&average| average == 7));
        }
    });
}
