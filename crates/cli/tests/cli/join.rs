//! `tutti join` and `tutti bench join`.

use std::path::Path;
use std::process::Command;

use crate::{Outcome, TUTTI, peers, skip, tutti, with_devices};

fn join(folder: &Path, arguments: &str) -> Outcome {
    Outcome::of(Command::new(TUTTI).arg("join").args(arguments.split(' ')).current_dir(folder))
}

fn with_files(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| std::fs::write(folder.path().join(name), content).unwrap());
    folder
}

fn lines(file: &Path) -> Vec<String> {
    let mut lines: Vec<_> = std::fs::read_to_string(file).unwrap().lines().map(str::to_owned).collect();
    lines[1..].sort();
    lines
}

#[test]
fn csv_as_people_save_it_gives_the_same_rows_with_their_values_untouched() {
    for left in [
        "id,name\n007,\"Bond, J\"\n7,123456789012345678901234567890\n8,\n",
        "\u{feff}id,name\r\n007,\"Bond, J\"\r\n\r\n7,123456789012345678901234567890\r\n8,",
        "Agents, 1962\n\nID; name\n007;Bond, J\n;\n7;123456789012345678901234567890\n8;\n",
        "id\tname\r007\tBond, J\r7\t123456789012345678901234567890\r8\t\r",
    ] {
        let folder = with_files(&[("l.csv", left.as_bytes()), ("r.csv", b"code,name\n007,1.50\n9,x\n")]);
        for ranks in [1, 2, 5] {
            join(folder.path(), &format!("l.csv r.csv --on id=code --how full -n {ranks} -o o.csv")).exits(0);
            let expected = [
                "id,name,code,name_right",
                ",,9,x",
                "007,\"Bond, J\",007,1.50",
                "7,123456789012345678901234567890,,",
                "8,,,",
            ];
            assert_eq!(lines(&folder.path().join("o.csv")), expected, "{left:?} at {ranks}");
        }
    }
}

#[test]
fn keys_that_are_spelled_differently_match_or_are_pointed_out() {
    let files: [(_, &[u8]); 4] = [
        ("plain.csv", b"id,x\n1,a\n7,b\n"),
        ("spaced.csv", b"y, id\nc, 1\nd, 7 \n"),
        ("floats.csv", b"id,y\n1.0,c\n7.5,d\n"),
        ("zeros.csv", b"id,y\n001,c\n007,d\n"),
    ];
    let folder = with_files(&files);
    for (arguments, rows, doubt) in [
        ("spaced.csv plain.csv", &["c, 1,a", "d, 7 ,b"][..], ""),
        ("floats.csv plain.csv", &[], "as text 1.0 is not 1; --text-keys numbers"),
        ("zeros.csv plain.csv", &[], "as text 007 is not 7; --text-keys numbers"),
        ("floats.csv plain.csv --text-keys numbers", &["1.0,c,a"], ""),
        ("zeros.csv floats.csv --text-keys numbers", &["001,c,c"], ""),
    ] {
        let said = join(folder.path(), &format!("{arguments} --on id -n 2 -o o.csv")).exits(0).stderr;
        assert_eq!(lines(&folder.path().join("o.csv"))[1..], *rows, "{arguments}");
        assert!(said.contains(doubt) && said.contains("differently") != doubt.is_empty(), "{said}");
    }
}

#[test]
fn a_csv_key_takes_its_partners_type_without_rounding() {
    let Some(tools) = peers::installed("duckdb", "tools") else { return };
    let folder = with_files(&[("t.csv", b"n,price,day,at,hour\n1.0, 1.5,2020-01-02,2020-01-02 03:04:05,2020-01-02 03:00\n1.4,1.501,2020-01-03,2020-01-02T03:04:05.1,\n")]);
    let columns = "1 n, 1.50 price, date '2020-01-02' as day, timestamp '2020-01-02 03:04:05' as at, date '2020-01-02' as hour";
    let make =
        format!("import duckdb; duckdb.sql({:?}).write_parquet('t.parquet')", format!("select {columns}"));
    Outcome::of(Command::new(tools.join("bin/python")).args(["-c", &make]).current_dir(&folder)).exits(0);
    let on = |key| join(folder.path(), &format!("t.csv t.parquet --on {key} -n 2 -o o.csv --format json"));
    for key in ["n", "price", "day", "at"] {
        assert_eq!(on(key).exits(0).json()["output_rows"], 1, "{key}");
    }
    join(folder.path(), "t.csv t.parquet --on n --how left --left-columns n --right-columns n -o o.csv")
        .exits(0);
    assert_eq!(lines(&folder.path().join("o.csv")), ["n", "1.0", "1.4"]);
    assert!(on("hour").exits(2).stderr.contains("without loss"));
}

#[test]
fn lines_within_quotes_stay_with_their_row_wherever_ranks_cut() {
    let left: String = (0..20).map(|id| format!("{id},\"a\n{id},b\n\"\"\n\"\n")).collect();
    let folder = with_files(&[("l.csv", format!("id,text\n{left}").as_bytes())]);
    for ranks in 1..8 {
        assert_eq!(
            join(folder.path(), &format!("l.csv l.csv --on id -n {ranks} -o o.csv --format json"))
                .exits(0)
                .json()["output_rows"],
            20
        );
    }
}

#[test]
fn a_refusal_names_its_cause_once_and_leaves_no_file() {
    let files: [(_, &[u8]); 9] = [
        ("stray.csv", b"id,x\n7,\"a\n8,b\n9,\"c\"\n"),
        ("data.csv", b"id,x\n1,a\n2,name\n"),
        ("twice.csv", b"id,x,x\n1,2,3\n"),
        ("a.csv", b"id,x\n1,2\n"),
        ("torn.csv", b"id,x\n1,2\n3\n"),
        ("open.csv", b"id,x\n1,\"2\n3,4\n"),
        ("latin.csv", b"id,x\n1,caf\xe9\n"),
        ("wide.csv", b"\xff\xfei\0d\0"),
        ("cut.parquet", b"PAR1 and no more"),
    ];
    let folder = with_files(&files);
    for (arguments, cause) in [
        ("a.csv a.csv --on key -o o.csv", "a.csv has no column \"key\"; it has id"),
        ("a.csv a.csv --on id --right-columns y -o o.csv", "no column \"y\""),
        ("a.csv none.csv --on id -o o.csv", "none.csv: there is no such file"),
        ("a.csv torn.csv --on id -o o.csv", "line 3 has 1 fields"),
        ("a.csv open.csv --on id -o o.csv", "never closed"),
        ("a.csv stray.csv --on id -o o.csv", "never closed"),
        ("data.csv data.csv --on name -o o.csv", "no column \"name\""),
        ("twice.csv a.csv --on id -o o.parquet", "two columns called \"x\""),
        ("a.csv a.csv --on id -o torn.csv/", "not a folder"),
        ("a.csv /dev/null --on id -o o.csv", "a pipe or a device"),
        ("a.csv latin.csv --on id -o o.csv", "line 2 is not UTF-8"),
        ("a.csv wide.csv --on id -o o.csv", "not UTF-16"),
        ("a.csv cut.parquet --on id -o o.csv", "cut.parquet: "),
        ("a.csv a.csv --on id -o ./a.csv", "would replace an input"),
        ("a.csv a.csv --on id -o ./", "not empty"),
        ("a.csv a.csv --on id -o o.xlsx", "ends in .csv"),
        ("a.csv a.csv --on id -o no/o.csv", "cannot write it"),
    ] {
        let refusal = join(folder.path(), &format!("{arguments} -n 3")).exits(2).stderr;
        assert!(
            refusal.matches(cause).count() == 1 && folder.path().read_dir().unwrap().count() == files.len(),
            "{refusal}"
        );
    }
}

const ODD_TYPES: &str = r#"
import datetime as dt, duckdb, os, pyarrow as pa, pyarrow.parquet as pq, subprocess, sys
def part(first):
    rows = range(first, first + 100)
    return pa.table({
        "k": rows,
        "day": pa.array([dt.date(2020, 1, 2)] * 100, pa.date64()),
        "kind": pa.array([f"v{row}" for row in rows], pa.dictionary(pa.int8(), pa.string(), ordered=True)),
        "list": pa.array([[row] for row in rows], (pa.large_list if first else pa.list_)(pa.int64())),
    })
os.mkdir("l"), open("l/_SUCCESS", "w")
pq.write_table(part(0), "l/a.parquet"), pq.write_table(part(100).select([3, 2, 1, 0]), "l/b.parquet")
spark = pa.table({"k": range(200), "until": pa.array([dt.datetime(9999, 12, 31)] * 200)})
pq.write_table(spark, "r.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
for left in ["./l", "l/*"]:
    subprocess.run([sys.argv[1], "join", left, "r.parquet", "--on", "k", "-n", "2", "-o", "o.parquet"], check=True)
    found = pq.read_table("o.parquet")
    expected = [row | {"until": dt.datetime(9999, 12, 31)} for row in part(0).to_pylist() + part(100).to_pylist()]
    assert sorted(found.to_pylist(), key=lambda row: row["k"]) == expected and not found["kind"].type.ordered
duckdb.sql("select 1 k, interval 14 months as span").write_parquet("i.parquet")
"#;

#[test]
fn types_that_parquet_lacks_keep_their_values_or_are_refused() {
    let Some(tools) = peers::installed("duckdb", "tools") else { return };
    let folder = tempfile::tempdir().unwrap();
    Outcome::of(Command::new(tools.join("bin/python")).args(["-c", ODD_TYPES, TUTTI]).current_dir(&folder))
        .exits(0);
    assert!(
        join(folder.path(), "l i.parquet --on k -o i.csv")
            .exits(2)
            .stderr
            .contains("span is a Parquet INTERVAL")
    );
}

const TABLES: &str = r#"
import duckdb, os, pyarrow.feather, pyarrow.ipc, pyarrow.parquet
left = duckdb.sql("select (i * 7 % 5000)::int as k, i as a, [i, null] as list, 'x' || i as s, nullif('v' || i // 900, 'v3') as few from range(30000) t(i)").to_arrow_table()
right = duckdb.sql("select nullif(i * 3, 9) as k, date '2020-01-01' + i::int as d from range(4000) t(i)").to_arrow_table()
left = left.set_column(3, "s", left["s"].cast(pyarrow.string_view()))
os.mkdir("l"), open("l/_SUCCESS", "w")
for part, codec in enumerate(["none", "snappy", "gzip", "zstd", "lz4", "brotli"]):
    pyarrow.parquet.write_table(left.slice(5000 * part, 5000), f"l/{codec}.parquet", compression=codec, row_group_size=1300)
pyarrow.feather.write_feather(right, "r.arrow", chunksize=500)
with pyarrow.ipc.new_stream("r.arrows", right.schema) as stream:
    stream.write_table(right)
duckdb.from_arrow(right).write_csv("r.csv")
"#;

const CHECK: &str = r#"
import duckdb, sys
ours, expected = f"select k::bigint, a, list, s, few, d::date from '{sys.argv[1]}'", "from 'l/*.parquet' full join 'r.csv' using (k)"
for more, less in [(expected, ours), (ours, expected)]:
    assert not duckdb.sql(f"({more}) except all ({less})").fetchall()
"#;

#[test]
fn files_of_every_format_join_as_in_duckdb_over_every_transport() {
    let Some(tools) = peers::installed("duckdb", "tools") else { return };
    let folder = tempfile::tempdir().unwrap();
    let python = |words: &[&str]| {
        Outcome::of(Command::new(tools.join("bin/python")).arg("-c").args(words).current_dir(&folder))
            .exits(0)
    };
    python(&[TABLES]);
    let mut runs = vec![
        ("l r.arrow -o 1.parquet", "1.parquet"),
        ("l/*.parquet r.arrows -n 2 --threads -o 2/", "2/*.parquet"),
        ("l r.csv -n 3 --memory-limit 64K -o 3.parquet", "3.parquet"),
        ("l r.arrow -n 5 --transport tcp --memory-limit 64K -o 5/", "5/*.parquet"),
        ("l r.arrow -n 3 --transport tcp -o t.parquet", "t.parquet"),
        ("l r.csv -n 2 --device cuda -o g.parquet", "g.parquet"),
        ("l r.arrow -n 2 --device cuda --transport nccl --memory-limit 256K -o n.parquet", "n.parquet"),
    ];
    let mpi = peers::installed("mpi", "openmpi");
    match tutti_ccl::Survey::take(&Default::default()).unwrap().ucx {
        found if found.starts_with("UCX") => {
            runs.push(("l r.arrow -n 3 --transport ucx -o u.parquet", "u.parquet"))
        }
        why => skip::skip("ucx", why),
    }
    runs.extend(
        mpi.iter().map(|_| ("l r.arrow -n 2 --transport mpi --memory-limit 64K -o m.parquet", "m.parquet")),
    );
    for (arguments, output) in runs {
        let mut command =
            if arguments.contains("cuda") { with_devices(2, 0, "") } else { Command::new(TUTTI) };
        command.args(format!("join --on k --how full {arguments}").split(' ')).current_dir(&folder);
        command.envs(
            mpi.iter()
                .filter(|_| arguments.contains("mpi"))
                .flat_map(|prefix| peers::mpi_environment(prefix)),
        );
        Outcome::of(command.envs([("UCX_TLS", "self,tcp"), ("UCX_NET_DEVICES", "lo")])).exits(0);
        python(&[CHECK, output]);
    }
    join(folder.path(), "l r.arrow --on k --how semi --left-columns s -n 2 -o s.csv").exits(0);
    assert_eq!(lines(&folder.path().join("s.csv"))[..2], ["k,s", "0,x0"]);
    assert!(
        join(folder.path(), "l r.arrow --on k -n 2 -o nested.csv").status != Some(0)
            && !folder.path().join("nested.csv").exists()
    );
}

#[test]
fn the_benchmark_checks_its_result() {
    for flags in [
        "",
        "--key-type int32_t --payload-type int32_t --dense-keys --threads",
        "--key-type string --duplicate-build-keys --communicator TCP --compression --over-decomposition-factor 4",
        "--skew 0.9 --equal-build-keys 50000 --memory-limit 1M",
    ] {
        let arguments = format!(
            "bench join -n 3 --build-table-nrows 100000 --probe-table-nrows 50000 --iters 1 --format json {flags}"
        );
        let row = &tutti(&arguments).exits(0).json()["results"][0];
        assert!(
            row["right"] == true
                && row["output_rows"].as_u64() > Some(40_000)
                && row["imbalance"].as_f64() < Some(1.5),
            "{row}"
        );
    }
    assert_eq!(tutti("bench join -n 2 --selectivity 2").exits(2).stderr.matches("from 0 to 1").count(), 1);
}
