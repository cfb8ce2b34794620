//! One operation under one set of conditions: its charts and its figures.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::chart::{Line, Point, Scale, chart};
use crate::Row;
use crate::print::figure;
use crate::sizes::format_size;

/// One contestant of one run.
pub(super) struct Series<'a> {
    pub name: String,
    /// Its number on the whole page.
    pub index: usize,
    pub run: usize,
    pub is_tutti: bool,
    /// By size. Of repeats, it has the one with the median time.
    pub rows: BTreeMap<usize, &'a Row>,
}

pub(super) struct Section<'a> {
    pub heading: String,
    pub series: Vec<Series<'a>>,
}

/// How many times as fast one series is as another.
pub(super) struct SpeedUp {
    pub name: String,
    index: usize,
    /// At each size that both have.
    pub ratios: Vec<(usize, f64)>,
}

impl Section<'_> {
    /// Each series against Tutti in its own run, or else against the first of all.
    pub fn speed_ups(&self) -> Vec<SpeedUp> {
        let against = |other: &Series| {
            let own_run =
                self.series.iter().find(|it| it.is_tutti && it.run == other.run && it.index != other.index);
            let base = match own_run {
                Some(tutti) if !other.is_tutti || tutti.index < other.index => tutti,
                _ => self.series.iter().find(|it| it.is_tutti).or(self.series.first())?,
            };
            let ratio = |(&bytes, row): (&usize, &&Row)| {
                Some((bytes, row.compared_us() / base.rows.get(&bytes)?.compared_us()))
            };
            let ratios: Vec<_> = other.rows.iter().filter_map(ratio).collect();
            let name = format!("{} over {}", base.name, other.name);
            (base.index != other.index && !ratios.is_empty()).then_some(SpeedUp {
                name,
                index: other.index,
                ratios,
            })
        };
        self.series.iter().filter_map(against).collect()
    }

    fn lines(&self, point: impl Fn(&Row) -> (f64, Option<[f64; 2]>)) -> Vec<Line<'_>> {
        let point = |row: &&Row| {
            let (value, band) = point(row);
            Point { bytes: row.bytes, value, band }
        };
        self.series
            .iter()
            .map(|it| Line { name: &it.name, index: it.index, points: it.rows.values().map(point).collect() })
            .collect()
    }

    pub fn time_chart(&self, title: &str) -> Markup {
        let lines =
            self.lines(|row| (row.compared_us(), (row.min_us > 0.0).then_some([row.min_us, row.p99_us])));
        chart(title, " us", Scale::Logarithmic, &lines)
    }

    fn charts(&self) -> Markup {
        let speed_ups = self.speed_ups();
        let points = |speed_up: &SpeedUp| {
            speed_up.ratios.iter().map(|&(bytes, value)| Point { bytes, value, band: None }).collect()
        };
        let ratios: Vec<_> =
            speed_ups.iter().map(|it| Line { name: &it.name, index: it.index, points: points(it) }).collect();
        html! {
            .charts {
                (self.time_chart("Time in µs, shaded from the minimum to p99"))
                (chart("Bus bandwidth in GB/s", " GB/s", Scale::Linear, &self.lines(|row| (row.busbw_gbps, None))))
                @if !ratios.is_empty() { (chart("Speed-up", "x", Scale::Ratio, &ratios)) }
                (chart("Spread: p99 over the median", "x", Scale::Ratio, &self.lines(|row| ((row.p99_us / row.compared_us()).max(1.0), None))))
            }
        }
    }

    fn rows(&self) -> impl Iterator<Item = (&str, &Row)> {
        self.series.iter().flat_map(|series| series.rows.values().map(|&row| (&*series.name, row)))
    }

    /// Summed over the sizes.
    fn lateness(&self) -> Markup {
        let mut ranks = BTreeMap::<_, [f64; 2]>::new();
        for (name, late) in
            self.rows().flat_map(|(name, row)| row.lateness.iter().map(move |late| (name, late)))
        {
            let [times, waited] = ranks.entry((name, late.rank)).or_default();
            (*times, *waited) =
                (*times + late.times_last as f64, *waited + late.others_waited_us as f64 / 1e3);
        }
        let longest = ranks.values().map(|[_, waited]| *waited).fold(f64::MIN_POSITIVE, f64::max);
        html! {
            @if !ranks.is_empty() {
                h3 { "Lateness per rank" }
                table.lateness {
                    tr { th.name { "Back end" } th { "Rank" } th { "Came last" } th { "Others waited (ms)" } th {} }
                    @for ((name, rank), [times, waited]) in &ranks {
                        tr {
                            td.name { (name) } td { (rank) } td { (times) } td { (figure(*waited)) }
                            td { .bar style=(format!("width: {:.0}px", 240.0 * waited / longest)) {} }
                        }
                    }
                }
            }
        }
    }

    pub fn body(&self) -> Markup {
        let has_curves = self.series.iter().any(|series| series.rows.len() > 1);
        let mut rows: Vec<_> = self.rows().collect();
        rows.sort_by_key(|(_, row)| row.bytes);
        html! {
            @if rows.iter().any(|(_, row)| row.late.is_some()) { p { "Times run from the last rank's arrival." } }
            @if has_curves { (self.charts()) }
            (self.lateness())
            details open[!has_curves] {
                summary { "All figures" }
                table {
                    tr {
                        th { "Size" } th.name { "Back end" }
                        @for column in ["Time (µs)", "Min", "p99", "Max", "algbw (GB/s)", "busbw (GB/s)", "Calls", "Wrong"] { th { (column) } }
                        th.name { "Algorithm" }
                    }
                    @for (name, row) in rows {
                        tr.bad[row.wrong > 0] {
                            td { (format_size(row.bytes)) } td.name { (name) }
                            @for value in [row.compared_us(), row.min_us, row.p99_us, row.max_us, row.algbw_gbps, row.busbw_gbps] { td { (figure(value)) } }
                            td { (row.iters) } td { (row.wrong) }
                            td.name { (row.algo) @if !row.transfer.is_empty() { ", " (row.transfer) } }
                        }
                    }
                }
            }
        }
    }
}
