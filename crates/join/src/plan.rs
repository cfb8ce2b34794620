//! From two schemas to the layout of their rows, and the columns that come out.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use tutti_ccl::Communicator;

use crate::rows::{Layout, LayoutBuilder};
use crate::table::Hints;
use crate::{Error, Options, Result, schemas, widen};

const SIDES: [&str; 2] = ["the left table", "the right table"];

pub(crate) struct Plan {
    pub layouts: [Layout; 2],
    pub schema: SchemaRef,
    /// For each column of the output, the field that has it in a left row, and in a right one.
    pub sources: Vec<[Option<usize>; 2]>,
}

impl Plan {
    /// A collective call, with this rank's columns.
    pub fn agree(comm: &Communicator, own: [(&Schema, &Hints); 2], options: &Options) -> Result<Self> {
        let Options { on, how, nulls_equal, text_keys, device, tuning, .. } = options;
        let request = format!("{:?}", (on, how, nulls_equal, text_keys, device, tuning));
        let mut digests = vec![xxhash_rust::xxh3::xxh3_64(request.as_bytes()); comm.size()];
        comm.allgather(&mut digests)?;
        if let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) {
            return Err(Error::Invalid(format!("ranks 0 and {rank} have been asked for different joins")));
        }
        let input = |side: usize| schemas::agree(comm, Some(own[side].0), SIDES[side]);
        let inputs = [input(0)?, input(1)?];
        let mut has_nulls: Vec<_> =
            own.iter().flat_map(|(_, hints)| hints.may_have_nulls.iter().copied().map(u8::from)).collect();
        comm.allreduce(&mut has_nulls, tutti_ccl::Op::Max)?;
        Self::new(
            [&inputs[0], &inputs[1]],
            has_nulls.split_at(own[0].1.may_have_nulls.len()).into(),
            own.map(|(_, hints)| hints),
            options,
        )
    }

    /// The output has the left columns and then the right ones. A key with one name on both sides comes once, in their common type.
    fn new(
        inputs: [&Schema; 2],
        has_nulls: [&[u8]; 2],
        hints: [&Hints; 2],
        options: &Options,
    ) -> Result<Self> {
        if options.on.is_empty() {
            return Err(Error::Invalid("a join needs a key".into()));
        }
        let stored = |side: usize, column: usize| {
            let field = inputs[side].field(column);
            field.clone().with_nullable(field.is_nullable() && has_nulls[side][column] == 1)
        };
        let (mut layouts, mut shared) =
            ([(); 2].map(|()| LayoutBuilder::new(options.text_keys.unwrap_or_default())), Vec::new());
        for (key, names @ [left, right]) in options.on.iter().enumerate() {
            let columns =
                [schemas::find(inputs[0], left, SIDES[0])?, schemas::find(inputs[1], right, SIDES[1])?];
            let fields = [0, 1].map(|side| stored(side, columns[side]));
            let parsed = hints
                .map(|hints| hints.parsed_keys.iter().find(|(its, _)| *its == key).map(|(_, like)| like));
            let [left_type, right_type] = [0, 1].map(|side| parsed[side].unwrap_or(fields[side].data_type()));
            let common = widen::common(left_type, right_type).ok_or_else(|| {
                let [lefts, rights] = inputs.map(schemas::list);
                let problem = format!(
                    "no type holds both {left} ({left_type}) and {right} ({right_type}) without loss"
                );
                Error::Invalid(format!("{problem}; the left table has {lefts}, and the right {rights}"))
            })?;
            let flags_nulls = options.nulls_equal && fields.iter().any(|field| field.is_nullable());
            (0..2).try_for_each(|side| {
                layouts[side].add_key(columns[side], &fields[side], &common, flags_nulls)
            })?;
            // Text that comes out without a partner stays as it is.
            let text = (0..2).find(|&side| parsed[side].is_some() && options.how.keeps(side).is_some());
            let common = text.map_or(common, |side| fields[side].data_type().clone());
            shared.extend((names[0] == names[1] && options.how.has_pairs()).then_some((columns, common)));
        }

        let (mut fields, mut sources) = (Vec::new(), Vec::new());
        let mut taken: HashSet<_> =
            inputs.iter().flat_map(|input| input.fields()).map(|field| field.name().clone()).collect();
        for side in 0..1 + usize::from(options.how.has_pairs()) {
            for (column, field) in inputs[side].fields().iter().enumerate() {
                let (mut out, mut source) = (Field::clone(field), [None; 2]);
                match shared.iter().find(|(columns, _)| columns[side] == column) {
                    Some(_) if side == 1 => continue,
                    Some(([_, other], common)) => {
                        let twin = inputs[1].field(*other);
                        source[1] = options
                            .how
                            .keeps(1)
                            .map(|_| layouts[1].add_payload(*other, &stored(1, *other), common));
                        out = out
                            .with_data_type(common.clone())
                            .with_nullable(field.is_nullable() || twin.is_nullable());
                    }
                    None => out.set_nullable(field.is_nullable() || options.how.keeps(1 - side).is_some()),
                }
                if side == 1 && inputs[0].column_with_name(field.name()).is_some() {
                    let mut name = field.name().clone();
                    while !taken.insert(name.clone()) {
                        name += "_right";
                    }
                    out.set_name(name);
                }
                source[side] =
                    Some(layouts[side].add_payload(column, &stored(side, column), out.data_type()));
                fields.push(out);
                sources.push(source);
            }
        }
        let [left, right] = layouts.map(LayoutBuilder::finish);
        Ok(Self { layouts: [left?, right?], schema: Arc::new(Schema::new(fields)), sources })
    }
}
