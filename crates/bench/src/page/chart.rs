//! Lines against size, as SVG that needs no style sheet.

use itertools::Itertools;
use maud::{Markup, html};

use crate::print::figure;
use crate::sizes::format_size;

const WIDTH: f64 = 540.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 18.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 250.0;
const LEGEND_TOP: f64 = BOTTOM + 52.0;
const LINE_HEIGHT: f64 = 17.0;
const MOST_TICKS: usize = 8;
/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLORS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444"];
const DASHES: [&str; 3] = ["none", "7 4", "2 3"];

pub(super) struct Point {
    pub bytes: usize,
    pub value: f64,
    /// A range to shade.
    pub band: Option<[f64; 2]>,
}

pub(super) struct Line<'a> {
    pub name: &'a str,
    /// Picks the colour.
    pub index: usize,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// From 0.
    Linear,
    Logarithmic,
    /// Logarithmic, with a rule at 1.
    Ratio,
}

/// Round values that enclose a range.
fn ticks(scale: Scale, least: f64, most: f64) -> Vec<f64> {
    let (least, most) =
        if scale == Scale::Ratio { (least.min(1.0), most.max(1.01)) } else { (least, most * 1.001) };
    let round = |steps: &'static [f64]| {
        (-30..30).flat_map(move |power| steps.iter().map(move |step| step * 10f64.powi(power)))
    };
    if scale == Scale::Linear {
        let step = round(&[1.0, 2.0, 5.0]).find(|step| most / step <= 6.0).unwrap_or(most);
        return (0..=(most / step).ceil().max(1.0) as usize).map(|index| index as f64 * step).collect();
    }
    let enclosing = |steps| {
        let (first, last) =
            (round(steps).rfind(|&tick| tick <= least), round(steps).find(|&tick| tick >= most));
        round(steps).filter(|&tick| Some(tick) >= first && last.is_none_or(|last| tick <= last)).collect_vec()
    };
    let fine = [&[1.0, 1.2, 1.5, 2.0, 3.0, 5.0, 7.0][..], &[1.0, 2.0, 5.0]].map(enclosing);
    fine.into_iter().find(|ticks| ticks.len() <= MOST_TICKS).unwrap_or_else(|| enclosing(&[1.0]))
}

fn tick_label(value: f64) -> String {
    match figure(value) {
        _ if value >= 1e6 => format!("{value:.0e}"),
        text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
        text => text,
    }
}

/// Where a value lies between two others, on an axis between two coordinates.
fn place(value: f64, [least, most]: [f64; 2], [from, to]: [f64; 2]) -> f64 {
    let share = if most > least { (value - least) / (most - least) } else { 0.5 };
    ((from + share.clamp(0.0, 1.0) * (to - from)) * 10.0).round() / 10.0
}

/// `unit` follows a value where the pointer rests on it.
pub(super) fn chart(title: &str, unit: &str, scale: Scale, lines: &[Line]) -> Markup {
    let points = || lines.iter().flat_map(|line| &line.points);
    let values = points().flat_map(|point| point.band.into_iter().flatten().chain([point.value]));
    let (least, most) = values.filter(|&value| value > 0.0).minmax().into_option().unwrap_or((1.0, 1.0));
    let (levels, sizes) =
        (ticks(scale, least, most), points().map(|point| point.bytes).sorted().dedup().collect_vec());
    let (warp, octave) = (
        |value: f64| if scale == Scale::Linear { value } else { value.ln() },
        |bytes: usize| (bytes as f64).max(0.5).log2(),
    );
    let level_range = [levels.first(), levels.last()].map(|level| warp(*level.unwrap_or(&1.0)));
    let size_range = [sizes.first(), sizes.last()].map(|bytes| octave(*bytes.unwrap_or(&1)));
    let x = |bytes| place(octave(bytes), size_range, [LEFT + 8.0, RIGHT - 8.0]);
    let y = |value| place(warp(value), level_range, [BOTTOM, TOP]);
    let labelled = sizes
        .iter()
        .copied()
        .coalesce(|last, next| if x(next) - x(last) < 44.0 { Ok(last) } else { Err((last, next)) });
    let path = |points: Vec<(usize, f64)>| {
        points.into_iter().map(|(bytes, value)| format!("{},{}", x(bytes), y(value))).join(" ")
    };
    let edge = |line: &Line, side: usize| {
        line.points.iter().filter_map(|point| Some((point.bytes, point.band?[side]))).collect_vec()
    };
    let height = LEGEND_TOP + LINE_HEIGHT * lines.len() as f64 - 6.0;
    html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox={"0 0 " (WIDTH) " " (height)} role="img" aria-label=(title)
            font-family="system-ui, sans-serif" font-size="12" fill="#333" {
            rect width=(WIDTH) height=(height) fill="white" {}
            text x="8" y="18" font-size="14" font-weight="600" { (title) }
            @for &level in &levels {
                line x1=(LEFT) x2=(RIGHT) y1=(y(level)) y2=(y(level)) stroke=(if scale == Scale::Ratio && level == 1.0 { "#555" } else { "#e4e4e4" }) {}
                text x=(LEFT - 6.0) y=(y(level)) dy="4" text-anchor="end" { (tick_label(level)) }
            }
            @for bytes in labelled {
                line x1=(x(bytes)) x2=(x(bytes)) y1=(TOP) y2=(BOTTOM + 4.0) stroke="#efefef" {}
                text x=(x(bytes)) y=(BOTTOM + 18.0) text-anchor="middle" { (format_size(bytes)) }
            }
            text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 35.0) text-anchor="middle" fill="#666" { "size in bytes" }
            @for (row, line) in lines.iter().enumerate() {
                @let (color, dashes) = (COLORS[line.index % COLORS.len()], DASHES[line.index / COLORS.len() % DASHES.len()]);
                @let legend = LEGEND_TOP + LINE_HEIGHT * row as f64;
                polygon points=(path(edge(line, 0).into_iter().chain(edge(line, 1).into_iter().rev()).collect())) fill=(color) opacity="0.15" {}
                g stroke=(color) stroke-width="2" stroke-dasharray=(dashes) fill="none" {
                    polyline points=(path(line.points.iter().map(|point| (point.bytes, point.value)).collect())) {}
                    line x1=(LEFT) x2=(LEFT + 22.0) y1=(legend - 4.0) y2=(legend - 4.0) {}
                }
                text x=(LEFT + 28.0) y=(legend) { (line.name) }
                @for point in &line.points {
                    circle cx=(x(point.bytes)) cy=(y(point.value)) r="3" fill=(color) stroke="transparent" stroke-width="8" {
                        title { (line.name) ", " (format_size(point.bytes)) ": " (figure(point.value)) (unit) }
                    }
                }
            }
        }
    }
}
