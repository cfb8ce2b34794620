//! Results as one HTML page, with no script and nothing to fetch.

mod chart;
mod matrix;
mod section;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::compare::geometric_mean;
use crate::print::LEGEND;
use crate::sizes::format_size;
use crate::{Document, Row};
use section::{Section, Series};

const MOST_ALERTS: usize = 20;

/// Some runs, arranged by what they have measured.
pub struct Page<'a> {
    runs: &'a [(String, Document)],
    sections: Vec<Section<'a>>,
}

fn median_row(mut repeats: Vec<&Row>) -> &Row {
    repeats.sort_by(|a, b| a.compared_us().total_cmp(&b.compared_us()));
    repeats[repeats.len() / 2]
}

impl<'a> Page<'a> {
    /// Each run has a name.
    pub fn new(runs: &'a [(String, Document)]) -> Self {
        let (mut contestants, mut grouped) = (IndexSet::new(), IndexMap::<_, IndexMap<_, Vec<&Row>>>::new());
        for (run, row) in runs
            .iter()
            .enumerate()
            .flat_map(|(run, (_, document))| document.results.iter().map(move |row| (run, row)))
        {
            let (index, _) = contestants.insert_full((run, row.contestant()));
            grouped.entry(row.heading()).or_default().entry(index).or_default().push(row);
        }
        let series = |(index, rows): (usize, Vec<&'a Row>)| {
            let (run, ref contestant) = contestants[index];
            let name =
                if runs.len() > 1 { format!("{contestant} ({})", runs[run].0) } else { contestant.clone() };
            let (is_tutti, by_size) =
                (rows[0].backend == "tutti", rows.into_iter().into_group_map_by(|row| row.bytes));
            Series {
                name,
                index,
                run,
                is_tutti,
                rows: by_size.into_iter().map(|(bytes, repeats)| (bytes, median_row(repeats))).collect(),
            }
        };
        let section = |(heading, all): (String, IndexMap<_, _>)| Section {
            heading,
            series: all.into_iter().map(series).collect(),
        };
        Self { runs, sections: grouped.into_iter().map(section).collect() }
    }

    /// The times of the first operation, as a picture of its own. `None` if there are only links.
    pub fn to_svg(&self) -> Option<String> {
        self.sections.first().map(|section| {
            section.time_chart(&format!("{}: time in µs", section.heading)).into_string() + "\n"
        })
    }

    /// The page.
    pub fn to_html(&self) -> String {
        let matrices =
            self.runs.iter().flat_map(|(name, run)| run.links.iter().map(move |matrix| (name, matrix)));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "Tutti benchmark: " (self.runs.iter().map(|(name, _)| name).join(", ")) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    h1 { "Tutti benchmark" }
                    (self.alerts())
                    @for (name, run) in self.runs { (describe(name, run)) }
                    @if !self.sections.is_empty() { (self.overview()) }
                    @for (name, matrix) in matrices {
                        section { h2 { "Links" @if self.runs.len() > 1 { " (" (name) ")" } } (matrix::links(matrix)) }
                    }
                    @for (index, section) in self.sections.iter().enumerate() {
                        section #{ "part-" (index) } { h2 { (section.heading) } (section.body()) }
                    }
                }
            }
        };
        page.into_string() + "\n"
    }

    fn alerts(&self) -> Markup {
        let rows = self.runs.iter().flat_map(|(name, run)| run.results.iter().map(move |row| (name, row)));
        html! {
            @for (name, _) in self.runs.iter().filter(|(_, run)| !run.complete) {
                p.alert { (name) " is from a run that did not reach its end." }
            }
            @for (name, row) in rows.filter(|(_, row)| row.wrong > 0).take(MOST_ALERTS) {
                p.alert {
                    (name) ": " (row.contestant()) " got " (row.wrong) " elements wrong in " (row.heading()) ", size " (format_size(row.bytes))
                    @if let Some(first) = &row.first_wrong { ", first on " (first) } "."
                }
            }
        }
    }

    fn overview(&self) -> Markup {
        html! {
            section {
                h2 { "Speed-ups" }
                p.note { "A speed-up is the second's time over the first's, so above 1 the first is faster. Means are geometric, over the sizes." }
                table.overview {
                    tr { th.name { "Operation" } th.name { "Of" } th { "Mean" } th { "Worst" } th { "Best" } }
                    @for (index, section) in self.sections.iter().enumerate() {
                        @let (speed_ups, link) = (section.speed_ups(), html! { a href={ "#part-" (index) } { (section.heading) } });
                        @if speed_ups.is_empty() { tr { td.name { (link) } td.name colspan="4" { "nothing to compare with" } } }
                        @for speed_up in speed_ups {
                            @let mean = geometric_mean(speed_up.ratios.iter().map(|&(_, ratio)| ratio));
                            @let extremes = speed_up.ratios.iter().minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option();
                            tr {
                                td.name { (link) } td.name { (speed_up.name) }
                                td.bad[mean < 1.0] { b { (format!("{mean:.2}x")) } }
                                @for &(bytes, ratio) in extremes.into_iter().flat_map(<[_; 2]>::from) {
                                    td.bad[ratio < 1.0] { (format!("{ratio:.2}x")) " " span.size { "at " (format_size(bytes)) } }
                                }
                            }
                        }
                    }
                }
                p.note { (LEGEND.join(" ")) }
            }
        }
    }
}

fn describe(name: &str, Document { environment, .. }: &Document) -> Markup {
    html! {
        section.run {
            b { (name) } " " span.note { (environment.started) }
            @for line in environment.summary() { div { (line) } }
            details {
                summary { "Where the ranks ran" }
                table {
                    tr { th { "Rank" } th.name { "Host" } th.name { "Cores" } th { "GPU" } }
                    @for (rank, place) in environment.places.iter().enumerate() {
                        tr { td { (rank) } td.name { (place.host) } td.name { (place.pinning) } td { @if let Some(gpu) = place.gpu { (gpu) } } }
                    }
                }
            }
        }
    }
}
