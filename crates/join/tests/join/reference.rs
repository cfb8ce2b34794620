//! A join on the text of the values, with none of the library's code.

use std::collections::HashMap;

use arrow_cast::cast;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use tutti_join::arrow_array::{ArrayRef, RecordBatch};
use tutti_join::arrow_schema::Schema;
use tutti_join::{Batches, How, Options};

use crate::tables::pick;

const NULL: &str = "\u{2205}";

fn texts(columns: &[ArrayRef]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null(NULL);
    let formatters: Vec<_> =
        columns.iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
    (0..columns[0].len())
        .map(|row| formatters.iter().map(|column| column.value(row).to_string()).collect())
        .collect()
}

pub fn rows_of(table: &Batches) -> Vec<Vec<String>> {
    table.batches.iter().flat_map(|batch| texts(batch.columns())).collect()
}

pub fn sorted<T: Ord>(mut rows: Vec<T>) -> Vec<T> {
    rows.sort_unstable();
    rows
}

/// The sorted rows of a join whose keys have one name on both sides. They are compared in the types that `inner`, the schema of an inner join, gives them.
pub fn join(tables: [&RecordBatch; 2], options: &Options, inner: &Schema) -> Vec<Vec<String>> {
    let widened = |table: &RecordBatch, name: &str| {
        cast(&table[name], inner.field_with_name(name).unwrap().data_type()).unwrap()
    };
    let [lefts, rights] = tables
        .map(|table| texts(&options.on.iter().map(|[name, _]| widened(table, name)).collect::<Vec<_>>()));
    let mut partners = HashMap::<_, Vec<u32>>::new();
    for (row, key) in
        (0..).zip(&rights).filter(|(_, key)| options.nulls_equal || !key.iter().any(|value| value == NULL))
    {
        partners.entry(key).or_default().push(row);
    }
    let (mut pairs, mut is_matched) = (Vec::new(), vec![false; rights.len()]);
    for (row, found) in (0..).zip(&lefts).map(|(row, key)| (Some(row), partners.get(key))) {
        found.into_iter().flatten().for_each(|&other| is_matched[other as usize] = true);
        match (options.how, found) {
            (How::Semi, Some(_)) | (How::Anti | How::Left | How::Full, None) => pairs.push((row, None)),
            (How::Semi | How::Anti, _) | (_, None) => {}
            (_, Some(found)) => pairs.extend(found.iter().map(|&other| (row, Some(other)))),
        }
    }
    let alone = (0..)
        .zip(is_matched)
        .filter(|(_, is_matched)| !is_matched && matches!(options.how, How::Right | How::Full));
    pairs.extend(alone.map(|(row, _)| (None, Some(row))));

    let (rows, keys) =
        (<[Vec<_>; 2]>::from(pairs.iter().copied().unzip::<_, _, Vec<_>, Vec<_>>()), options.on.len());
    let [left, right] = [0, 1].map(|side| {
        texts(&tables[side].columns().iter().map(|column| pick(column, &rows[side])).collect::<Vec<_>>())
    });
    if matches!(options.how, How::Semi | How::Anti) {
        return sorted(left);
    }
    let key = |pair: (Option<u32>, Option<u32>)| {
        pair.0.map_or_else(|| &rights[pair.1.unwrap() as usize], |row| &lefts[row as usize])
    };
    sorted(
        (0..pairs.len())
            .map(|at| [&key(pairs[at])[..], &left[at][keys..], &right[at][keys..]].concat())
            .collect(),
    )
}
