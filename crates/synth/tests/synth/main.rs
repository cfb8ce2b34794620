//! Tests of synthesis, against brute force and against published results.

mod brute_force;
mod known;

use tutti_schedule::{Collective, Topology};
use tutti_synth::{Control, Model, Problem, Verdict};

fn problem(topology: &str, kind: &str, model: Model) -> Problem {
    let topology: Topology = topology.parse().unwrap();
    Problem::new(&topology, Collective::new(kind.parse().unwrap(), topology.nodes()).unwrap(), model).unwrap()
}

fn is_possible(problem: &Problem, [chunks, steps, rounds]: [usize; 3]) -> bool {
    match problem.instance(chunks, steps, rounds, &Control::default()).unwrap() {
        Verdict::Found(found) => {
            assert!(
                found.chunks == chunks
                    && found.steps <= steps
                    && found.rounds - found.steps <= rounds - steps
            );
            true
        }
        Verdict::Impossible(_) => false,
        open => panic!("{open:?}"),
    }
}
