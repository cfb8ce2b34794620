//! The links between all pairs, as heat maps.

use itertools::{Itertools, iproduct};
use maud::{Markup, html};

use crate::LinkMatrix;
use crate::print::figure;

/// With more ranks, a square stands for several and shows the worst.
const MOST_SQUARES: usize = 128;
const MOST_WITH_FIGURES: usize = 12;
const MARGIN: f64 = 48.0;

fn heat_map(
    title: &str,
    cells: &[Vec<Option<f64>>],
    high_is_bad: bool,
    is_outlier: impl Fn(usize, usize) -> bool,
) -> Markup {
    let group = cells.len().div_ceil(MOST_SQUARES).max(1);
    let squares = cells.len().div_ceil(group);
    let badness = |value: f64| if high_is_bad { value.ln() } else { -value.ln() };
    let worst = |(row, column): (usize, usize)| {
        let ranks = |square: usize| square * group..cells.len().min((square + 1) * group);
        let pairs = iproduct!(ranks(row), ranks(column))
            .filter_map(|(from, to)| Some((is_outlier(from, to), cells[from][to]?, from, to)));
        Some((row, column, pairs.max_by(|a, b| a.0.cmp(&b.0).then(badness(a.1).total_cmp(&badness(b.1))))?))
    };
    let shown = iproduct!(0..squares, 0..squares).filter_map(worst).collect_vec();
    let (best, poorest) =
        shown.iter().map(|(.., pair)| badness(pair.1)).minmax().into_option().unwrap_or_default();
    // A healthy matrix stays pale, since the scale spans at least a factor of four.
    let darkness = |value| (badness(value) - best) / (poorest - best).max(4f64.ln());
    let side = (480.0 / squares as f64).min(64.0);
    let (at, end) = (|square: f64| format!("{:.1}", MARGIN + square * side), MARGIN + side * squares as f64);
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={"0 0 540 " (end + 4.0)} role="img" aria-label=(title) font-size="12" text-anchor="middle" fill="#333" {
                text x=((MARGIN + end) / 2.0) y="16" fill="#666" { "to rank" }
                text transform={"translate(12 " ((MARGIN + end) / 2.0) ") rotate(-90)"} fill="#666" { "from rank" }
                @for square in (0..squares).step_by(squares.div_ceil(16).max(1)) {
                    text x=(at(square as f64 + 0.5)) y=(MARGIN - 8.0) { (square * group) }
                    text x=(MARGIN - 14.0) y=(at(square as f64 + 0.5)) dy="4" { (square * group) }
                }
                @for &(row, column, (is_outlier, value, from, to)) in &shown {
                    @let lightness = if is_outlier { 45.0 } else { 93.0 - 35.0 * darkness(value) };
                    rect.outlier[is_outlier] x=(at(column as f64)) y=(at(row as f64)) width=(format!("{:.1}", side * 0.96)) height=(format!("{:.1}", side * 0.96))
                        fill=(format!("hsl({} 65% {lightness:.0}%)", if is_outlier { 10 } else { 205 })) {
                        title { (from) " to " (to) ": " (figure(value)) }
                    }
                    @if squares <= MOST_WITH_FIGURES {
                        text x=(at(column as f64 + 0.48)) y=(at(row as f64 + 0.48)) dy="4" pointer-events="none" fill=[is_outlier.then_some("white")] { (figure(value)) }
                    }
                }
            }
        }
    }
}

pub(super) fn links(matrix: &LinkMatrix) -> Markup {
    let [latency, bandwidth] = matrix.titles();
    html! {
        ul { @for finding in &matrix.findings { li { (finding) } } }
        .charts {
            (heat_map(&bandwidth, &matrix.gbps, false, |from, to| matrix.is_slow(from, to)))
            (heat_map(&latency, &matrix.latency_us, true, |from, to| matrix.is_lagging(from, to)))
        }
    }
}
