//! Any Arrow column as bytes of one width, or of many, and back.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BooleanArray, FixedSizeBinaryArray, LargeBinaryArray, LargeStringArray, NullArray,
    make_array,
};
use arrow_buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_data::ArrayData;
use arrow_row::{RowConverter, SortField};
use arrow_schema::{ArrowError, DataType};

type Result<T> = std::result::Result<T, ArrowError>;

pub(crate) enum Values {
    Fixed(Buffer),
    Variable(LargeBinaryArray),
}

pub(crate) enum Codec {
    Null,
    Boolean,
    Fixed(usize),
    Text,
    Binary,
    /// Arrow's own row format, for nested types.
    Nested(RowConverter),
}

/// An overflow is an error, not a null.
pub(crate) fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if array.data_type() == to {
        Ok(array.clone())
    } else {
        cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
    }
}

impl Codec {
    /// For a type that is no dictionary.
    pub fn new(data_type: &DataType) -> Result<Self> {
        Ok(match data_type {
            DataType::Null => Self::Null,
            DataType::Boolean => Self::Boolean,
            DataType::FixedSizeBinary(width) => Self::Fixed(*width as usize),
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => Self::Text,
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView => Self::Binary,
            _ if let Some(width) = data_type.primitive_width() => Self::Fixed(width),
            _ => Self::Nested(RowConverter::new(vec![SortField::new(data_type.clone())])?),
        })
    }

    /// `None` if it varies.
    pub fn width(&self) -> Option<usize> {
        match self {
            Self::Null => Some(0),
            Self::Boolean => Some(1),
            Self::Fixed(width) => Some(*width),
            _ => None,
        }
    }

    pub fn encode(&self, array: &ArrayRef) -> Result<Values> {
        Ok(match self {
            Self::Null => Values::Fixed(Buffer::default()),
            Self::Boolean => Values::Fixed(array.as_boolean().values().iter().map(u8::from).collect()),
            Self::Fixed(width) => {
                let data = array.to_data();
                Values::Fixed(data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width))
            }
            Self::Text => {
                Values::Variable(cast(array, &DataType::LargeUtf8)?.as_string::<i64>().clone().into())
            }
            Self::Binary => Values::Variable(cast(array, &DataType::LargeBinary)?.as_binary().clone()),
            Self::Nested(converter) => {
                let rows = converter.convert_columns(std::slice::from_ref(array))?;
                Values::Variable(LargeBinaryArray::from_iter_values(rows.iter().map(|row| row.data())))
            }
        })
    }

    /// The array has the same values as the type, but perhaps in another form.
    pub fn decode(
        &self,
        data_type: &DataType,
        len: usize,
        bytes: Buffer,
        ends: Vec<i64>,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let offsets = || OffsetBuffer::new(ends.into());
        Ok(match self {
            Self::Null => Arc::new(NullArray::new(len)),
            Self::Boolean => {
                Arc::new(BooleanArray::new(bytes.iter().map(|&byte| byte != 0).collect(), nulls))
            }
            Self::Fixed(_) if let DataType::FixedSizeBinary(width) = data_type => {
                Arc::new(FixedSizeBinaryArray::try_new_with_len(*width, bytes, nulls, len)?)
            }
            Self::Fixed(_) => make_array(
                ArrayData::builder(data_type.clone()).len(len).add_buffer(bytes).nulls(nulls).build()?,
            ),
            Self::Text => Arc::new(LargeStringArray::try_new(offsets(), bytes, nulls)?),
            Self::Binary => Arc::new(LargeBinaryArray::try_new(offsets(), bytes, nulls)?),
            Self::Nested(converter) => {
                let (rows, parser) =
                    (LargeBinaryArray::try_new(offsets(), bytes, nulls)?, converter.parser());
                let null = converter.convert_columns(&[arrow_array::new_null_array(data_type, 1)])?;
                converter
                    .convert_rows(rows.iter().map(|row| row.map_or(null.row(0), |row| parser.parse(row))))?
                    .remove(0)
            }
        })
    }
}
