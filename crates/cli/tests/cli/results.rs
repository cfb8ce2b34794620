//! `tutti report` and `tutti compare`.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Outcome, TUTTI, skip, tutti};

fn in_folder(folder: &Path, arguments: &str) -> Outcome {
    Outcome::of(Command::new(TUTTI).args(arguments.split(' ')).current_dir(folder))
}

/// Runs in the browser, beside the page, and writes what it sees there into its own title.
const INSPECTOR: &str = r#"<iframe src="page.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const inside = (inner, outer) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1 && inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
  const heights = all('#part-0 svg:first-child circle').map((dot) => dot.getBoundingClientRect().top);
  document.title = [
    all('h2').length, all('svg').length, all('svg').every((chart) => chart.getBoundingClientRect().width > 400),
    all('svg text, svg circle').every((mark) => inside(mark.getBoundingClientRect(), mark.closest('svg').getBoundingClientRect())),
    heights[0] > heights[2], all('rect.outlier').length, all('.bar').some((bar) => bar.offsetWidth == 240),
    all('a').every((link) => page.querySelector(link.hash)), all('script, img').length, page.body.textContent.includes('<img src=x>'),
    this.contentWindow.performance.getEntriesByType('resource').length,
  ].join(' ')"></iframe>"#;

#[test]
fn the_page_shows_everything_in_a_real_browser() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    let mut sweep =
        tutti("bench allreduce,barrier -n 2 --memory host,shared --sizes 64,64K,16M --iters 3 --format json")
            .exits(0)
            .json();
    sweep["results"][0]["algo"] = json!("<img src=x><script>document.body.remove()</script>");
    let mut links = tutti("bench links -n 3 --iters 1 --format json").exits(0).json();
    (links["links"][0]["slow"], links["links"][0]["lagging"]) = (json!([[0, 2], [1, 2]]), json!([]));
    write("sweep.json", sweep.to_string());
    write("links.json", links.to_string());
    in_folder(folder.path(), "bench allreduce -n 3 --sizes 1K --late 1:20 --iters 2 -o late.json").exits(0);
    in_folder(folder.path(), "report sweep.json links.json late.json -o page.html").exits(0);
    write("inspector.html", INSPECTOR.into());

    let mut browser = Command::new("chromium");
    browser.args(
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
            .split(' '),
    );
    browser
        .args(["--allow-file-access-from-files", "--dump-dom"])
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let shown = browser
        .arg(format!("--user-data-dir={}", folder.path().display()))
        .arg(folder.path().join("inspector.html"))
        .output();
    let Ok(shown) = shown else { return skip::skip("browser", "chromium is not on the PATH") };
    let dom = String::from_utf8_lossy(&shown.stdout);
    assert_eq!(
        dom.split(['<', '>']).skip_while(|&tag| tag != "title").nth(1),
        Some("5 6 true true true 2 true true 0 true 0"),
        "{dom}"
    );
}

/// A run with one cell, which is repeated with these times.
fn run(times: &[f64], iqr: f64) -> Value {
    let row = |time| json!({"collective": "allreduce", "backend": "tutti", "ranks": 2, "bytes": 64, "time_us": time, "iqr_us": iqr});
    json!({"format": "tutti-bench", "version": 1, "results": times.iter().map(row).collect::<Vec<_>>()})
}

fn on_files(old: &Value, new: &Value, arguments: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [("old", old), ("new", new)] {
        std::fs::write(folder.path().join(name), content.as_str().map_or(content.to_string(), str::to_owned))
            .unwrap();
    }
    in_folder(folder.path(), arguments)
}

#[test]
fn only_a_slowdown_beyond_the_noise_exits_1() {
    let mut wrong = run(&[10.0], 0.0);
    wrong["results"][0]["wrong"] = json!(1);
    let mut broken_off = run(&[10.0], 0.0);
    broken_off["complete"] = json!(false);
    for (old, new, flags, status) in [
        (run(&[10.0], 0.1), run(&[10.9], 0.1), "", 0),
        (run(&[10.0], 0.1), run(&[10.9], 0.1), " --tolerance 5%", 1),
        (run(&[10.0], 0.1), run(&[12.0], 0.1), "", 1),
        (run(&[10.0], 2.0), run(&[12.0], 0.1), "", 0),
        (run(&[8.0, 10.0, 12.0], 0.1), run(&[12.0], 0.1), "", 0),
        (run(&[10.0], 0.1), run(&[5.0], 0.1), "", 0),
        (run(&[10.0], 0.1), wrong, "", 1),
        (run(&[10.0], 0.1), broken_off, "", 1),
    ] {
        on_files(&old, &new, &format!("compare old new{flags}")).exits(status);
    }
    assert!(
        on_files(&run(&[10.0], 9.0), &run(&[15.0], 0.0), "compare old new")
            .exits(0)
            .stdout
            .contains("1 cells are so noisy")
    );
    let said =
        on_files(&run(&[10.0], 0.0), &run(&[20.0], 0.0), "compare old new --format json").exits(1).json();
    assert_eq!((&said["compared"], &said["slower"][0]["ratio"]), (&json!(1), &json!(2.0)));
}

#[test]
fn a_file_that_is_not_results_is_refused_with_the_cause() {
    let (good, mut other) = (run(&[1.0], 0.0), run(&[1.0], 0.0));
    other["results"][0]["ranks"] = json!(4);
    for (bad, arguments, cause) in [
        (
            json!("collective,backend\nallreduce,tutti\n"),
            "report new",
            "new: this is not the JSON of `tutti bench",
        ),
        (json!({"format": "tutti-schedule", "version": 1}), "report new", "its format is \"tutti-schedule\""),
        (json!({"format": "tutti-bench", "version": 2, "results": 1}), "compare old new", "has version 2"),
        (run(&[], 0.0), "report new", "it has no results"),
        (run(&[-1.0], 0.0), "report new", "result 1 lacks"),
        (good.clone(), "report old -o other.json", "a report is .html or .svg"),
        (other, "compare old new", "no result in common"),
        (good.clone(), "report old new -o ./new", "would replace these results"),
    ] {
        let refusal = on_files(&good, &bad, arguments).exits(2).stderr;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn drift_between_sweeps_is_noise_and_hides_no_real_slowdown() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut sweep = |slowed: usize| {
        let mut sweep = run(&[1.0; 200], 0.0);
        for (index, row) in sweep["results"].as_array_mut().unwrap().iter_mut().enumerate() {
            (row["bytes"], row["time_us"]) =
                (json!(index), json!((1.0 + 0.2 * rng.f64()) * if index < slowed { 3.0 } else { 1.0 }));
        }
        sweep
    };
    for slowed in [0, 1, 100, 200] {
        let said = on_files(&sweep(0), &sweep(slowed), "compare old new --format json").json();
        assert_eq!(said["slower"].as_array().unwrap().len(), slowed);
    }
}
