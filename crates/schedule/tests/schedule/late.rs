//! Schedules for late ranks.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use fastrand::Rng;
use tutti_schedule::simulate::Network;
use tutti_schedule::{Action, Algorithm, Arrival, Collective, Hosts, Kind, Recipe, Schedule, Slot};

fn allreduce(ranks: usize) -> Collective {
    Collective::new(Kind::Allreduce, ranks).unwrap()
}

/// The transfers between ranks after the arrival, as `from>to:chunk`, with `+` for an add.
fn rounds(schedule: &Schedule) -> Vec<String> {
    let steps = schedule.steps[schedule.late.as_ref().unwrap().step..].iter();
    let round = |step: &tutti_schedule::Step| {
        let sent = step.transfers.iter().filter(|sent| sent.from != sent.to).map(|sent| {
            let plus = if sent.action == Action::Add { "+" } else { "" };
            format!("{}>{}:{}{plus}", sent.from, sent.to, sent.dst.index())
        });
        Vec::from_iter(sent.collect::<BTreeSet<_>>()).join(" ")
    };
    steps.map(round).collect()
}

#[test]
fn four_ranks_take_the_published_rounds() {
    assert_eq!(
        rounds(&Algorithm::Stragglar.generate(allreduce(4)).unwrap()),
        ["0>3:0+ 3>0:0+", "0>2:0 1>3:1+ 3>1:1+", "0>1:0 1>0:1 2>3:2+ 3>2:2+", "0>2:1 2>0:2 3>1:2"]
    );
}

#[test]
fn stragglar_meets_the_bound_with_one_port_for_any_ranks_chunks_and_late_rank() {
    let mut rng = Rng::with_seed(1);
    let sizes = [(1, 130), (2, 66), (3, 40), (7, 24), (40, 10)];
    let small = sizes.into_iter().flat_map(|(each, most)| (2..=most).map(move |ranks| (ranks, each)));
    for (ranks, each) in small.chain([(255usize, 1), (256, 1), (257, 1), (384, 2)]) {
        let (chunks, late) = (each * (ranks - 1), rng.usize(..ranks));
        let recipe = Recipe::from(Algorithm::Stragglar).with_late(&[late]).with_chunks(chunks);
        let schedule = recipe.generate(allreduce(ranks)).unwrap().verify();
        let schedule = schedule.unwrap_or_else(|error| panic!("{ranks} ranks, {chunks} chunks: {error}"));
        assert_eq!(schedule.late, Some(Arrival { ranks: vec![late], step: 1 }));
        assert_eq!(
            schedule.rounds_after_arrival(),
            Some(chunks - 1 + ranks.next_power_of_two().ilog2() as usize)
        );
        assert!(schedule.same_bits());
        assert!((0..ranks).all(|rank| schedule.shelf(rank).0.len() == if rank == late { 0 } else { each }));
        for step in &schedule.steps[1..] {
            let mut ports = BTreeSet::new();
            let mut sent = step.transfers.iter().filter(|sent| sent.from != sent.to);
            assert!(sent.all(|sent| ports.insert((sent.from, true)) && ports.insert((sent.to, false))));
        }
    }
}

/// Each sum of rank 0's output, written out with brackets.
fn formulas(schedule: &Schedule) -> BTreeSet<String> {
    fn tree(terms: &[(u32, String)]) -> String {
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        if left.is_empty() { right[0].1.clone() } else { format!("({}+{})", tree(left), tree(right)) }
    }
    let mut held = HashMap::<(u32, Slot), (u32, String)>::new();
    for step in &schedule.steps {
        let mut landing = HashMap::<_, (bool, Vec<_>)>::new();
        for sent in &step.transfers {
            let value =
                held.get(&(sent.from, sent.src)).cloned().unwrap_or((sent.from, sent.from.to_string()));
            let (replaces, terms) = landing.entry((sent.to, sent.dst)).or_default();
            *replaces |= sent.action != Action::Add;
            terms.push(value);
        }
        for (site, (replaces, mut terms)) in landing {
            terms.extend(held.remove(&site).filter(|_| !replaces));
            terms.sort();
            held.insert(site, (terms[0].0, tree(&terms)));
        }
    }
    (0..schedule.chunks as u32).map(|chunk| held[&(0, Slot::Output(chunk))].1.clone()).collect()
}

#[test]
fn two_hop_adds_as_two_shot_does_whoever_is_late() {
    let mut rng = Rng::with_seed(2);
    for ranks in (3..=20).flat_map(|ranks| [ranks; 12]) {
        let count = rng.usize(2..=2 * ranks);
        let hosts = Arc::new(Hosts::new(
            (0..ranks).map(|rank| if count > ranks { rank } else { rng.usize(..count) }),
        ));
        let mut late: Vec<_> =
            (0..ranks).filter(|&rank| hosts.host_of(rank) != hosts.host_of(ranks / 2)).collect();
        if late.is_empty() {
            continue;
        }
        rng.shuffle(&mut late);
        late.truncate(rng.usize(1..5));
        let among = |algorithm| Recipe::across(algorithm, Kind::Allreduce, &hosts, true);
        let schedule =
            among(Algorithm::TwoHop).with_late(&late).generate(allreduce(ranks)).unwrap().verify().unwrap();
        let ordinary = among(Algorithm::TwoShot).generate(allreduce(ranks)).unwrap();
        assert_eq!(formulas(&schedule), formulas(&ordinary), "{late:?} on {hosts:?}");
    }
}

#[test]
fn after_the_arrival_two_hop_sends_one_buffer_over_each_link() {
    for ranks in 2..=33 {
        let schedule =
            Recipe::from(Algorithm::TwoHop).with_late(&[ranks / 2]).generate(allreduce(ranks)).unwrap();
        let mut load = HashMap::<_, usize>::new();
        for sent in
            schedule.steps[1..].iter().flat_map(|step| &step.transfers).filter(|sent| sent.from != sent.to)
        {
            [(sent.from, true), (sent.to, false)]
                .into_iter()
                .for_each(|port| *load.entry(port).or_default() += 1);
        }
        assert!(load.len() == 2 * ranks && load.values().all(|&chunks| chunks == schedule.chunks));
    }
}

#[test]
fn the_verifier_keeps_late_ranks_out_of_the_early_steps_also_from_a_file() {
    let schedule = Algorithm::Stragglar.generate(allreduce(5)).unwrap();
    assert_eq!(Schedule::from_json(&schedule.to_json()).unwrap(), schedule);
    for (ranks, step, cause) in [
        (vec![4], 2, "rank 4, step 1, input chunk 0: this rank is late, and arrives only at step 2"),
        (vec![2], 1, "rank 2, step 0, input chunk 1: this rank is late"),
        (vec![5], 1, "late rank 5 is out of range"),
        (vec![4, 4], 1, "late rank 4 is named twice"),
        (vec![], 1, "some must be late and some early"),
        (vec![4], 7, "arrive at step 7, but the last is 6"),
    ] {
        let text = Schedule { late: Some(Arrival { ranks, step }), ..schedule.clone() }.to_json();
        let error = Schedule::from_json(&text).unwrap().verify().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_simulated_break_even_delay_is_that_of_the_formula() {
    let network =
        Network { topology: "hub:8".parse().unwrap(), ranks_per_node: 1, latency: 0.0, bandwidth: 56_000.0 };
    let time = |algorithm: Algorithm| network.time_recipe(&algorithm.into(), allreduce(8), 56_000).unwrap();
    let (ring, stragglar) = (time(Algorithm::Ring), time(Algorithm::Stragglar));
    let near =
        |seconds: f64, expected: f64| assert!((seconds - expected).abs() < 1e-4, "{seconds}, not {expected}");
    near(stragglar.after_arrival(1.0), 9.0 / 7.0);
    near(stragglar.break_even(ring).unwrap(), 22.0 / 56.0);
    assert_eq!(time(Algorithm::LateBroadcast).break_even(ring), None);
}
