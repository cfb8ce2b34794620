//! What `tutti synth` prints, as lines and as JSON.

use std::io::{Write, stdout};

use serde_json::{Value, json};
use tutti_schedule::Topology;
use tutti_synth::{Best, Bounds, Front, Model, Problem, Ratio, Solution, Verdict};

use crate::Format;
use crate::failure::Result;

pub struct Answer {
    pub title: String,
    bounds: Bounds,
    /// Where the model makes a difference.
    model: Option<Model>,
    lines: Vec<String>,
    fields: serde_json::Map<String, Value>,
}

fn decimal(ratio: Ratio) -> f64 {
    *ratio.numer() as f64 / *ratio.denom() as f64
}

fn numbers(Solution { chunks, steps, rounds, .. }: &Solution) -> Value {
    json!({"chunks": chunks, "steps": steps, "rounds": rounds, "rounds_per_chunk": *rounds as f64 / *chunks as f64})
}

impl Answer {
    pub fn new(problem: &Problem, topology: &Topology, model: Model) -> Self {
        let (collective, bounds) = (problem.collective(), problem.bounds().clone());
        let title = format!("{collective}, {}", topology.to_string().escape_debug());
        let mut answer = Self {
            lines: vec![title.clone()],
            title,
            bounds,
            model: problem.depends_on_model().then_some(model),
            fields: Default::default(),
        };
        answer.lines.extend(answer.model.map(|model| match model {
            Model::Accumulator => "model: one accumulator per rank and chunk".into(),
            Model::Scratch => "model: scratch, in which a rank keeps any partial sums".into(),
        }));
        answer.add(json!({
            "status": "found", "collective": collective.kind().to_string(), "topology": topology.to_string(), "ranks": collective.ranks(),
            "model": model.to_string(), "rounds_per_chunk_bound": decimal(answer.bounds.rounds_per_chunk),
        }));
        answer
    }

    fn add(&mut self, fields: Value) {
        self.fields.extend(fields.as_object().cloned().unwrap_or_default());
    }

    /// By how much a schedule's rounds for each chunk are above the bound, as a share of it.
    fn gap(&self, solution: &Solution) -> f64 {
        if solution.rounds == 0 {
            0.0
        } else {
            decimal(solution.rounds_per_chunk() / self.bounds.rounds_per_chunk) - 1.0
        }
    }

    fn found(&mut self, solution: &Solution) {
        let (Solution { chunks, steps, rounds, schedule, model }, gap) = (solution, self.gap(solution));
        self.lines.push(format!("found: {steps} steps, {rounds} rounds, {chunks} chunk(s), verified"));
        if self.model.is_some_and(|asked| asked != *model) {
            self.lines.push("no schedule with one accumulator was found, so this one uses scratch".into());
        }
        if !schedule.same_bits() {
            self.lines.push("ranks sum in different orders, so floats can differ".into());
        }
        let Bounds { rounds_per_chunk, bottleneck, .. } = &self.bounds;
        self.lines.push(format!(
            "bandwidth: {} rounds a chunk, {:.1}% above the bound of {rounds_per_chunk} ({bottleneck})",
            solution.rounds_per_chunk(),
            100.0 * gap
        ));
        self.add(numbers(solution));
        self.add(json!({"model": model.to_string(), "same_bits": schedule.same_bits(), "above_bound": gap}));
    }

    fn hint(&mut self, hint: String) {
        self.add(json!({"hint": hint}));
        self.lines.push(hint);
    }

    pub fn verdict(&mut self, verdict: &Verdict, [chunks, steps, rounds]: [usize; 3]) {
        let (status, reason) = match verdict {
            Verdict::Found(solution) => return self.found(solution),
            Verdict::Impossible(refutation) => ("impossible", &*refutation.reason),
            Verdict::Undecided => ("timeout", "the search ended before it could tell"),
            Verdict::OutOfReach => {
                ("timeout", "the heuristics found none, and the exact search would be too large")
            }
        };
        self.lines.push(format!("{status}: {steps} steps, {rounds} rounds, {chunks} chunk(s): {reason}"));
        self.add(
            json!({"status": status, "chunks": chunks, "steps": steps, "rounds": rounds, "reason": reason}),
        );
        if matches!(verdict, Verdict::Impossible(refutation) if refutation.needs_one_accumulator) {
            self.hint("with --scratch it may be possible".into());
        }
    }

    pub fn least_steps(&mut self, best: &Best) {
        let Best { solution, least_steps, refutation, least_steps_with_scratch, .. } = best;
        self.found(solution);
        let proof = refutation.as_ref().map_or(String::new(), |refutation| {
            format!("; {} is impossible: {}", least_steps - 1, refutation.reason)
        });
        self.lines.push(match best.is_proven() {
            true => format!("steps: optimal{proof}"),
            false => format!("steps: not proven optimal; the bound is {least_steps}{proof}"),
        });
        self.add(json!({"optimal": best.is_proven(), "steps_bound": least_steps, "reason": refutation.as_ref().map(|refutation| &refutation.reason)}));
        if self.model == Some(Model::Accumulator) && *least_steps_with_scratch < solution.steps {
            self.hint(format!("with --scratch, ranks keep more partial sums, and as few as {least_steps_with_scratch} steps may do"));
        }
    }

    pub fn heuristic(&mut self, solution: &Solution) {
        self.found(solution);
        self.lines.push(format!(
            "steps: the bound is {}; this schedule is a heuristic's, made for bandwidth",
            self.bounds.steps
        ));
        self.add(json!({"optimal": solution.rounds_per_chunk() == self.bounds.rounds_per_chunk, "steps_bound": self.bounds.steps, "heuristic": true}));
    }

    pub fn front(&mut self, Front { points, is_complete }: &Front, most_chunks: usize) {
        self.lines.push("chunks  steps  rounds  rounds a chunk  above the bound".into());
        for point @ Solution { chunks, steps, rounds, .. } in points {
            let ratio = decimal(point.rounds_per_chunk());
            let bar = "#".repeat((30.0 * ratio / decimal(points[0].rounds_per_chunk())).round() as usize);
            self.lines.push(format!(
                "{chunks:>6} {steps:>6} {rounds:>7} {ratio:>15.3} {:>15.1}%  {bar}",
                100.0 * self.gap(point)
            ));
        }
        let Bounds { steps, rounds_per_chunk, bottleneck, .. } = &self.bounds;
        self.lines
            .push(format!("bounds: {steps} steps, and {rounds_per_chunk} rounds a chunk ({bottleneck})"));
        let proven =
            if *is_complete { "is proven complete" } else { "may lack points: the search ended first" };
        self.lines.push(format!("the front for up to {most_chunks} chunk(s) {proven}"));
        self.add(json!({"optimal": is_complete, "steps_bound": steps, "front": points.iter().map(numbers).collect::<Vec<_>>()}));
        points.iter().take(1).for_each(|first| self.add(numbers(first)));
    }

    pub fn print(self, format: Format) -> Result {
        Ok(match format {
            Format::Text => writeln!(stdout(), "{}", self.lines.join("\n")),
            Format::Json => writeln!(stdout(), "{:#}", Value::Object(self.fields)),
        }?)
    }
}
