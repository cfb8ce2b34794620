use std::path::Path;
use std::process::Command;

use arrow_ipc::writer::StreamWriter;
use fastrand::Rng;
use strum::VariantArray;
use tutti_join::arrow_array::RecordBatch;
use tutti_join::arrow_schema::Schema;
use tutti_join::{How, Options};

use crate::devices::on_both;
use crate::peers;
use crate::tables::{join_shares, key_types, payload_types, random_table, shares};

const CHECK: &str = r#"
import duckdb, pathlib, pyarrow.ipc
cases = list(pathlib.Path().glob("*.sql"))
for case in cases:
    l, r, found = (pyarrow.ipc.open_stream(f"{case.stem}.{name}").read_all() for name in ("left", "right", "found"))
    expected, ours = case.read_text(), "select * from found"
    for more, less in [(expected, ours), (ours, expected)]:
        assert not (rows := duckdb.sql(f"({more}) except all ({less})").limit(3).fetchall()), (more, rows, l.schema, r.schema)
print(len(cases))
"#;

fn save(path: &Path, schema: &Schema, batches: &[RecordBatch]) {
    let mut writer = StreamWriter::try_new(std::fs::File::create(path).unwrap(), schema).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
}

#[test]
fn random_joins_match_duckdb() {
    let Some(python) = peers::installed("duckdb", "tools") else { return };
    on_both(|device| {
        let (mut rng, folder) = (Rng::with_seed(15), tempfile::tempdir().unwrap());
        for (case, (ranks, &how, key)) in itertools::iproduct!([1, 2, 3, 5], How::VARIANTS, 0..5).enumerate()
        {
            let keys = [key_types()[case % key_types().len()].clone(), rng.choice(key_types()).unwrap()];
            let keys = &keys[..1 + key % 2];
            let tables = [(0, 700), (1, 90)].map(|(side, rows)| {
                let payload = rng.choice(payload_types()).unwrap();
                random_table(
                    &mut rng,
                    rows,
                    &keys.iter().map(|pair| pair[side].clone()).collect::<Vec<_>>(),
                    &[payload],
                    60,
                )
            });
            let names: Vec<_> = (0..keys.len()).map(|key| format!("k{key}")).collect();
            let mut options = Options { nulls_equal: key > 2, device, ..Options::on(&names, how) };
            options.tuning.broadcast = Some(rng.bool());
            let [left, right] = tables.each_ref().map(|table| shares(&mut rng, table, ranks));
            let (found, path) = (join_shares([&left, &right], &options).0, |ending| {
                folder.path().join(format!("{case}.{ending}"))
            });
            save(&path("found"), &found.schema, &found.batches);
            ["left", "right"]
                .into_iter()
                .zip(tables)
                .for_each(|(side, table)| save(&path(side), &table.schema(), &[table]));

            let equals = if options.nulls_equal { "is not distinct from" } else { "=" };
            let condition =
                names.iter().map(|key| format!("l.{key} {equals} r.{key}")).collect::<Vec<_>>().join(" and ");
            let columns = match how {
                How::Semi | How::Anti => "l.*".into(),
                _ => {
                    names.iter().map(|key| format!("coalesce(l.{key}, r.{key}), ")).collect::<String>()
                        + "l.p0, l.id, r.p0, r.id"
                }
            };
            std::fs::write(path("sql"), format!("select {columns} from l {how} join r on {condition}"))
                .unwrap();
        }
        let checked = Command::new(python.join("bin/python"))
            .args(["-c", CHECK])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert_eq!(checked.stdout, b"120\n", "{}", String::from_utf8_lossy(&checked.stderr));
    });
}
