//! Tells a slowdown between two runs from noise.

use std::collections::HashMap;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::print::figure;
use crate::samples::median;
use crate::sizes::format_size;
use crate::{Document, Error, Result, Row};

/// What has changed between two runs.
#[derive(Debug, Serialize)]
pub struct Comparison {
    compared: usize,
    /// The geometric mean of the new times over the old.
    mean_ratio: f64,
    slower: Vec<Change>,
    faster: Vec<Change>,
    /// The cells of the new run with a wrong result.
    wrong: Vec<String>,
    /// Whether the new run has reached its end.
    complete: bool,
    /// The unchanged cells in which a slowdown by half would pass for noise.
    too_noisy: usize,
    only_old: usize,
    only_new: usize,
}

#[derive(Debug, Clone, Serialize)]
struct Change {
    cell: String,
    old_us: f64,
    new_us: f64,
    ratio: f64,
    /// The largest ratio that is put down to noise.
    allowed: f64,
}

fn cell(row: &Row) -> String {
    format!("{}: {} by {}", row.heading(), format_size(row.bytes), row.contestant())
}

/// The time of a cell, and its noise as a share of that: the larger of the spread within a run and that between repeats.
fn time_and_noise(rows: &[&Row]) -> (f64, f64) {
    let times = rows.iter().map(|row| row.compared_us());
    let (time, within) = (median(times.clone()), median(rows.iter().map(|row| row.iqr_us)));
    let between = times.minmax().into_option().map_or(0.0, |(least, most)| (most - least) / 2.0);
    (time, within.max(between) / time)
}

/// How far cells drift between the runs for no reason: four standard deviations of their ratios. It is judged by the
/// quarter of them that are most alike, which a real change in many cells leaves alone.
fn drift(ratios: impl Iterator<Item = f64>) -> f64 {
    const FEWEST_CELLS: usize = 40;
    /// The width of a normal distribution's middle quarter.
    const QUARTER: f64 = 0.637;
    let logs = ratios.map(f64::ln).sorted_by(f64::total_cmp).collect_vec();
    let widths = logs.windows(logs.len() / 4 + 1).map(|quarter| quarter[quarter.len() - 1] - quarter[0]);
    if logs.len() < FEWEST_CELLS { 0.0 } else { (4.0 * widths.fold(f64::MAX, f64::min) / QUARTER).exp_m1() }
}

impl Comparison {
    /// A cell has changed if it is off by more than the noise of both runs and `tolerance`, a share, together.
    pub fn new(old: &Document, new: &Document, tolerance: f64) -> Result<Self> {
        if old.results.is_empty() || new.results.is_empty() {
            return Err(Error::Usage(
                "links are not compared; `tutti report` shows those of several runs".into(),
            ));
        }
        let [olds, news]: [HashMap<_, _>; 2] =
            [old, new].map(|run| run.results.iter().into_group_map_by(|row| cell(row)));
        let change = |(cell, rows): (&String, &Vec<&Row>)| {
            let ((old_us, old_noise), (new_us, new_noise)) =
                (time_and_noise(olds.get(cell)?), time_and_noise(rows));
            Some(Change {
                cell: cell.clone(),
                old_us,
                new_us,
                ratio: new_us / old_us,
                allowed: 1.0 + tolerance + old_noise + new_noise,
            })
        };
        let worst_first =
            |a: &Change, b: &Change| b.ratio.total_cmp(&a.ratio).then_with(|| a.cell.cmp(&b.cell));
        let mut changes = news.iter().filter_map(change).sorted_by(worst_first).collect_vec();
        let least_allowed = 1.0 + tolerance + drift(changes.iter().map(|change| change.ratio));
        changes.iter_mut().for_each(|change| change.allowed = change.allowed.max(least_allowed));
        if changes.is_empty() {
            let [old, new] = [old, new].map(|run| cell(&run.results[0]));
            return Err(Error::Usage(format!(
                "the runs have no result in common: the old one begins with {old:?}, and the new with {new:?}"
            )));
        }
        Ok(Self {
            compared: changes.len(),
            mean_ratio: geometric_mean(changes.iter().map(|change| change.ratio)),
            slower: changes.iter().filter(|change| change.ratio > change.allowed).cloned().collect(),
            faster: changes
                .iter()
                .rev()
                .filter(|change| 1.0 / change.ratio > change.allowed)
                .cloned()
                .collect(),
            wrong: new.results.iter().filter(|row| row.wrong > 0).map(cell).unique().collect(),
            complete: new.complete,
            too_noisy: changes
                .iter()
                .filter(|change| change.allowed > change.ratio.max(1.0 / change.ratio).max(1.5 + tolerance))
                .count(),
            only_old: olds.len() - changes.len(),
            only_new: news.len() - changes.len(),
        })
    }

    /// Whether any cell has become slower or is wrong, or the new run has broken off.
    pub fn is_worse(&self) -> bool {
        !self.slower.is_empty() || !self.wrong.is_empty() || !self.complete
    }
}

pub(crate) fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { compared, mean_ratio, slower, faster, wrong, complete, too_noisy, only_old, only_new } =
            self;
        wrong.iter().try_for_each(|cell| writeln!(f, "wrong   {}", cell.escape_debug()))?;
        for (verdict, changes) in [("slower", slower), ("faster", faster)] {
            for Change { cell, old_us, new_us, ratio, allowed } in changes {
                let ([old, new], factor, cell) =
                    ([*old_us, *new_us].map(figure), ratio.max(1.0 / ratio), cell.escape_debug());
                writeln!(
                    f,
                    "{verdict}  {factor:.2}x (noise {allowed:.2}x)  {old:>7} us to {new:>7} us  {cell}"
                )?;
            }
        }
        write!(f, "{compared} cells: {} slower, {} faster. ", slower.len(), faster.len())?;
        writeln!(f, "The new times are {mean_ratio:.3} of the old in the geometric mean.")?;
        if *too_noisy > 0 {
            writeln!(f, "{too_noisy} cells are so noisy that a slowdown by half would not show.")?;
        }
        if !complete {
            writeln!(f, "The new run did not reach its end.")?;
        }
        if only_old + only_new > 0 {
            writeln!(
                f,
                "Not compared: {only_old} that only the old run has, and {only_new} that only the new one has."
            )?;
        }
        Ok(())
    }
}
