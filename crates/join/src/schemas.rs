//! How ranks agree on the columns of a table.

use std::sync::Arc;

use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use itertools::Itertools;
use tutti_ccl::Communicator;

use crate::team::{gather_bytes, or_abort};
use crate::{Error, Result, widen};

pub(crate) fn list(schema: &Schema) -> String {
    schema.fields().iter().map(|field| format!("{} ({})", field.name(), field.data_type())).join(", ")
}

/// `table` is what a message calls it.
pub(crate) fn find(schema: &Schema, name: &str, table: &str) -> Result<usize> {
    schema.fields().iter().positions(|field| field.name() == name).exactly_one().map_err(|found| {
        let problem = if found.count() == 0 { "no column" } else { "several columns called" };
        Error::Invalid(format!("{table} has {problem} {name:?}; it has {}", list(schema)))
    })
}

/// `None` unless both have the same names in the same order, with types that widen.
pub(crate) fn merge(so_far: &Schema, other: &Schema) -> Option<Schema> {
    let field = |(a, b): (&Arc<Field>, &Arc<Field>)| {
        let data_type = widen::common(a.data_type(), b.data_type()).filter(|_| a.name() == b.name())?;
        let is_nullable =
            [a, b].iter().any(|field| field.is_nullable() || *field.data_type() == DataType::Null);
        Some(Field::clone(a).with_data_type(data_type).with_nullable(is_nullable))
    };
    let fields: Option<Vec<_>> = so_far.fields().iter().zip(other.fields()).map(field).collect();
    Some(Schema::new_with_metadata(
        fields.filter(|_| so_far.fields().len() == other.fields().len())?,
        so_far.metadata.clone(),
    ))
}

/// The columns that hold what any rank has. A rank that passes `None` takes what the others have.
pub(crate) fn agree(comm: &Communicator, own: Option<&Schema>, table: &str) -> Result<SchemaRef> {
    let encoded = own.map_or(Ok(Vec::new()), |own| StreamWriter::try_new(Vec::new(), own)?.into_inner());
    let all = gather_bytes(comm, &or_abort(comm, encoded.map_err(Error::from))?)?;
    let different =
        all.iter().enumerate().filter(|(_, bytes)| !bytes.is_empty()).unique_by(|(_, bytes)| *bytes);
    let schemas: Vec<_> = different
        .map(|(rank, bytes)| StreamReader::try_new(&bytes[..], None).map(|reader| (rank, reader.schema())))
        .try_collect()?;
    let first =
        schemas.first().ok_or_else(|| Error::Invalid(format!("no rank has {table}")))?.1.as_ref().clone();
    let add = |so_far: Schema, (rank, other): (usize, SchemaRef)| {
        let clash = || {
            Error::Invalid(format!(
                "on rank {rank}, {table} has {}, but on those before it {}",
                list(&other),
                list(&so_far)
            ))
        };
        merge(&so_far, &other).ok_or_else(clash)
    };
    let mut schema = schemas.into_iter().try_fold(first, add)?;
    // Each batch that comes out has a dictionary of its own, in no order.
    schema.fields =
        schema.fields.iter().map(|field| Field::clone(field).with_dict_is_ordered(false)).collect();
    Ok(Arc::new(schema))
}
