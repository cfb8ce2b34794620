//! Schedules as pictures.

use std::collections::BTreeMap;

use svg::Document;
use svg::node::element::{Line, Marker, Path, Rectangle, Text, Title};

use crate::{Action, Error, Schedule, Transfer};

/// More arrows than this make a grey area, not a picture.
const MAX_ARROWS: usize = 50_000;
const COLUMN: usize = 110;
const ROW: usize = 36;
const LEFT: usize = 70;
const TOP: usize = 80;
const COLORS: [(&str, &str); 2] = [("copy", "#2166ac"), ("add", "#d6604d")];

/// An empty picture of this size, with a title.
pub fn canvas(width: usize, height: usize, title: &str) -> Document {
    let printable: String = title.chars().filter(|c| !c.is_control()).collect();
    let width = width.max(30 + 8 * printable.chars().count());
    Document::new()
        .set("viewBox", (0, 0, width, height))
        .set("width", width)
        .set("font-family", "sans-serif")
        .set("font-size", 12)
        .add(Rectangle::new().set("width", width).set("height", height).set("fill", "white"))
        .add(label(10, 20, printable).set("font-size", 14))
}

/// Text that begins at a point.
pub fn label(x: usize, y: usize, text: impl Into<String>) -> Text {
    Text::new(text).set("x", x).set("y", y)
}

/// A straight line.
pub fn line((x1, y1): (usize, usize), (x2, y2): (usize, usize), color: &str) -> Line {
    Line::new().set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2).set("stroke", color)
}

impl Schedule {
    /// Draws each rank as a line, and what each step sends as arrows between them.
    pub fn to_svg(&self) -> Result<String, Error> {
        let mut arrows = BTreeMap::<_, Vec<Transfer>>::new();
        self.visit(|step, _, sent| {
            if sent.from != sent.to {
                arrows.entry((step, sent.from as usize, sent.to as usize)).or_default().push(sent);
            }
        });
        let (ranks, steps) = (self.collective.ranks(), self.steps.len());
        Error::check_range("arrows, ranks and steps in a picture", arrows.len() + ranks + steps, MAX_ARROWS)?;
        let at = |step: usize, rank: usize| (LEFT + step * COLUMN, TOP + rank.min(ranks) * ROW);
        let (right, bottom) = at(steps, ranks);
        let mut picture = canvas(right + 30, bottom, &format!("{}: {}", self.name, self.collective));
        for ((name, color), x) in COLORS.into_iter().zip([10, 60]) {
            let head = Marker::new()
                .set("id", name)
                .set("viewBox", (0, 0, 10, 10))
                .set("refX", 10)
                .set("refY", 5)
                .set("orient", "auto");
            let head = head.set("markerUnits", "userSpaceOnUse").set("markerWidth", 9).set("markerHeight", 9);
            picture = picture
                .add(head.add(Path::new().set("d", "M0 0L10 5L0 10z").set("fill", color)))
                .add(label(x, 40, name).set("fill", color));
        }
        for rank in 0..ranks {
            picture = picture.add(label(10, at(0, rank).1 + 4, format!("rank {rank}"))).add(line(
                at(0, rank),
                at(steps, rank),
                "#ccc",
            ));
        }
        for step in 0..steps {
            let arrival =
                if self.late.as_ref().is_some_and(|late| late.step == step) { ", arrival" } else { "" };
            picture = picture
                .add(label(at(step, 0).0 + 10, TOP - 18, format!("step {step}{arrival}")))
                .add(line(at(step, 0), at(step, ranks - 1), "#eee"));
        }
        for ((step, from, to), transfers) in arrows {
            let (name, color) = COLORS[usize::from(transfers.iter().any(|sent| sent.action == Action::Add))];
            let details =
                Title::new(transfers.iter().map(Transfer::to_string).collect::<Vec<_>>().join("\n"));
            let arrow =
                line(at(step, from), at(step + 1, to), color).set("marker-end", format!("url(#{name})"));
            picture = picture.add(arrow.set("stroke-width", 1 + transfers.len().ilog2()).add(details));
        }
        Ok(format!("{picture}\n"))
    }
}
