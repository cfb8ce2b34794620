//! The Pareto front as a picture.

use tutti_schedule::draw::{canvas, label, line};

use crate::{Bounds, Front, Ratio};

const LEFT: usize = 70;
const TOP: usize = 50;
const WIDTH: usize = 520;
const HEIGHT: usize = 320;

impl Front {
    /// Draws rounds for each chunk against steps, with the bounds of both.
    pub fn to_svg(&self, title: &str, bounds: &Bounds) -> String {
        let most_steps = self.points.last().map_or(0, |point| point.steps) + 1;
        let most_rounds = self.points.first().map_or(0, |point| point.rounds_per_chunk().to_integer()) + 1;
        let x = |steps: usize| LEFT + WIDTH * steps / most_steps;
        let y = |ratio: Ratio| TOP + HEIGHT - (ratio * HEIGHT / most_rounds).to_integer().min(HEIGHT);
        let (bottom, floor) = (TOP + HEIGHT, y(bounds.rounds_per_chunk));
        let mut picture = canvas(LEFT + WIDTH + 90, bottom + 50, title)
            .add(line((LEFT, TOP), (LEFT, bottom), "black"))
            .add(line((LEFT, bottom), (LEFT + WIDTH, bottom), "black"))
            .add(label(10, TOP - 10, "rounds a chunk (bandwidth)"))
            .add(label(LEFT + WIDTH / 2 - 40, bottom + 38, "steps (latency)"))
            .add(line((LEFT, floor), (LEFT + WIDTH, floor), "#999").set("stroke-dasharray", 4))
            .add(line((x(bounds.steps), TOP), (x(bounds.steps), bottom), "#999").set("stroke-dasharray", 4))
            .add(label(LEFT + WIDTH + 4, floor + 4, format!("bound {}", bounds.rounds_per_chunk)));
        for steps in (0..=most_steps).step_by(most_steps.div_ceil(12)) {
            picture = picture.add(label(x(steps) - 4, bottom + 18, steps.to_string()));
        }
        for rounds in (0..=most_rounds).step_by(most_rounds.div_ceil(8)) {
            picture = picture.add(label(LEFT - 30, y(rounds.into()) + 4, rounds.to_string()));
        }
        for (index, point) in self.points.iter().enumerate() {
            let here = (x(point.steps), y(point.rounds_per_chunk()));
            let next = self
                .points
                .get(index + 1)
                .map_or((LEFT + WIDTH, here.1), |next| (x(next.steps), y(next.rounds_per_chunk())));
            picture = picture
                .add(line(here, (next.0, here.1), "#2166ac"))
                .add(line((next.0, here.1), next, "#2166ac"))
                .add(line(here, here, "#2166ac").set("stroke-width", 9).set("stroke-linecap", "round"))
                .add(label(here.0 + 6, here.1 - 8, format!("{}/{}", point.rounds, point.chunks)));
        }
        format!("{picture}\n")
    }
}
