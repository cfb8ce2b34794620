//! Result files: saving them, `tutti report` and `tutti compare`.

use std::io::{self, Write, stdout};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tutti_bench::{Case, Comparison, Document, Environment, LinkMatrix, Page, Row};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::{Format, files, named};

fn read(path: &Path) -> Result<Document> {
    Document::from_json(&files::read_text(path)?).map_err(|error| files::about(path, error))
}

#[derive(clap::Args)]
pub struct Report {
    /// Files from `tutti bench -o` or `--format json`
    #[arg(required = true)]
    results: Vec<PathBuf>,
    /// The page. A name that ends in .svg gets only the first chart [default: print it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Report {
    pub fn run(self) -> Result {
        let identity = |path: &PathBuf| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        if let Some(output) = self.output.as_ref().filter(|&output| {
            identity(output).is_some_and(|it| self.results.iter().any(|input| identity(input) == Some(it)))
        }) {
            return Err(files::about(output, "the page would replace these results"));
        }
        let name = |path: &PathBuf| {
            let is_clear =
                self.results.iter().all(|other| other == path || other.file_stem() != path.file_stem());
            path.file_stem().filter(|_| is_clear).unwrap_or(path.as_os_str()).display().to_string()
        };
        let runs =
            self.results.iter().map(|path| Ok((name(path), read(path)?))).collect::<Result<Vec<_>>>()?;
        let text = match &self.output {
            Some(path) if files::has_ending(path, ".svg") => Page::new(&runs)
                .to_svg()
                .ok_or_else(|| Failure::usage("links are drawn only on the HTML page"))?,
            Some(path)
                if [".json", ".csv", ".png", ".pdf"].iter().any(|ending| files::has_ending(path, ending)) =>
            {
                return Err(files::about(path, "a report is .html or .svg"));
            }
            _ => Page::new(&runs).to_html(),
        };
        files::write_or_print(self.output.as_deref(), &text)
    }
}

#[derive(clap::Args)]
pub struct Compare {
    /// The earlier results
    old: PathBuf,
    /// The later ones. The exit status is 1 if any is slower beyond the noise, or wrong
    new: PathBuf,
    /// What is allowed besides the noise that the runs have measured
    #[arg(long, default_value = "10", value_name = "PERCENT", value_parser = percent)]
    tolerance: f64,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

fn percent(text: &str) -> std::result::Result<f64, String> {
    let number = text.trim().trim_end_matches('%').parse().ok().filter(|number| (0.0..1e6).contains(number));
    number.ok_or_else(|| format!("{text:?} is not a percentage"))
}

impl Compare {
    pub fn run(self) -> Result {
        let comparison = Comparison::new(&read(&self.old)?, &read(&self.new)?, self.tolerance / 100.0)?;
        match self.format {
            Format::Text => write!(stdout(), "{comparison}")?,
            Format::Json => writeln!(stdout(), "{:#}", serde_json::json!(comparison))?,
        }
        if comparison.is_worse() { Err(Failure::silent(NEGATIVE)) } else { Ok(()) }
    }
}

/// Keeps a file up with a run, so that even a killed one leaves its rows.
pub struct Saver {
    path: PathBuf,
    document: Document,
    /// Saving takes at most a tenth of the time.
    next_save: Instant,
}

impl Saver {
    pub fn boxed(path: &Path) -> Result<Box<dyn tutti_bench::Report>> {
        if [".csv", ".html"].iter().any(|ending| files::has_ending(path, ending)) {
            return Err(files::about(
                path,
                "-o saves JSON; for other forms there are `--format csv` and `tutti report`",
            ));
        }
        Ok(Box::new(Self { path: path.into(), document: Document::default(), next_save: Instant::now() }))
    }

    fn save(&mut self, is_last: bool) -> io::Result<()> {
        let (began, Document { results, links, .. }) = (Instant::now(), &self.document);
        // A pipe can take only one document.
        let is_due =
            is_last || began >= self.next_save && self.path.metadata().ok().is_none_or(|file| file.is_file());
        if is_due && !(results.is_empty() && links.is_empty()) {
            files::write_atomically(&self.path, self.document.to_json())?;
            self.next_save = began + 10 * began.elapsed();
        }
        Ok(())
    }
}

impl tutti_bench::Report for Saver {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        files::check_writable(&self.path)?;
        self.document.begin(environment)
    }

    fn case(&mut self, case: &Case, rows: &[Row]) -> io::Result<()> {
        self.document.case(case, rows).and_then(|()| self.save(false))
    }

    fn links(&mut self, matrix: &LinkMatrix) -> io::Result<()> {
        self.document.links(matrix).and_then(|()| self.save(false))
    }

    fn finish(&mut self, is_complete: bool) -> io::Result<()> {
        self.document.finish(is_complete).and_then(|()| self.save(true))
    }
}
