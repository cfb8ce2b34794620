//! The type that holds all values of two others.

use arrow_schema::DataType::{self, *};
use arrow_schema::{Field, TimeUnit};

/// The digits before and after the point.
fn digits(exact: &DataType) -> Option<(i16, i16)> {
    Some(match *exact {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(all, after) | Decimal64(all, after) | Decimal128(all, after) | Decimal256(all, after) => {
            (i16::from(all) - i16::from(after), after.into())
        }
        _ => return None,
    })
}

fn of_numbers(a: &DataType, b: &DataType) -> Option<DataType> {
    let width = |number: &DataType| number.primitive_width().unwrap_or(0);
    // The bytes that a signed integer, or a float, needs to hold a type.
    let room = |number: &DataType, is_alike: bool| if is_alike { width(number) } else { 2 * width(number) };
    let wider = || Some(if width(a) >= width(b) { a.clone() } else { b.clone() });
    let signed = room(a, a.is_signed_integer()).max(room(b, b.is_signed_integer()));
    match (a.is_floating(), b.is_floating()) {
        (true, true) => wider(),
        (true, _) | (_, true) => {
            let is_short =
                |number: &DataType| number.is_floating() || number.is_integer() && width(number) <= 4;
            (is_short(a) && is_short(b)).then_some(Float64)
        }
        _ if a.is_unsigned_integer() && b.is_unsigned_integer() => wider(),
        _ if a.is_integer() && b.is_integer() && signed <= 8 => {
            Some([Int8, Int16, Int32, Int64][signed.ilog2() as usize].clone())
        }
        _ => {
            let (a, b) = (digits(a)?, digits(b)?);
            match (a.0.max(b.0) + a.1.max(b.1), a.1.max(b.1) as i8) {
                (all @ ..=38, after) => Some(Decimal128(all as u8, after)),
                (all @ ..=76, after) => Some(Decimal256(all as u8, after)),
                _ => None,
            }
        }
    }
}

/// A dictionary's values, or else the type itself.
pub(crate) fn plain(data_type: &DataType) -> &DataType {
    if let Dictionary(_, values) = data_type { plain(values) } else { data_type }
}

/// `None` if no type holds both without loss. A time that overflows in a finer unit is an error later.
pub(crate) fn common(a: &DataType, b: &DataType) -> Option<DataType> {
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(..), _) | (_, Dictionary(..)) => common(plain(a), plain(b))?,
        _ if a.is_numeric() && b.is_numeric() => of_numbers(a, b)?,
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View) => LargeUtf8,
        (
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_),
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_),
        ) => LargeBinary,
        (List(a) | LargeList(a), List(b) | LargeList(b)) => {
            LargeList(Field::new_list_field(common(a.data_type(), b.data_type())?, true).into())
        }
        (Date32 | Date64, Date32 | Date64) => Date64,
        (Time32(a) | Time64(a), Time32(b) | Time64(b)) => match *a.max(b) {
            unit @ (TimeUnit::Second | TimeUnit::Millisecond) => Time32(unit),
            unit => Time64(unit),
        },
        (Duration(a), Duration(b)) => Duration(*a.max(b)),
        (Timestamp(a, zone), Timestamp(b, other)) if zone.is_some() == other.is_some() => {
            Timestamp(*a.max(b), if zone == other { zone.clone() } else { Some("+00:00".into()) })
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_widen_only_where_nothing_is_lost() {
        let (seconds, nanos) = (TimeUnit::Second, TimeUnit::Nanosecond);
        for (a, b, expected) in [
            (Int8, Int32, Some(Int32)),
            (UInt8, UInt64, Some(UInt64)),
            (UInt32, Int8, Some(Int64)),
            (UInt64, Int8, Some(Decimal128(20, 0))),
            (Int32, Float32, Some(Float64)),
            (Int64, Float64, None),
            (Decimal128(5, 2), Float64, None),
            (Decimal128(38, 0), Decimal64(10, 9), Some(Decimal256(47, 9))),
            (Decimal256(76, 0), Decimal32(2, 1), None),
            (Dictionary(Int8.into(), Utf8.into()), Utf8, Some(Utf8)),
            (Utf8, Int32, None),
            (Time32(seconds), Time64(nanos), Some(Time64(nanos))),
            (Timestamp(seconds, None), Timestamp(nanos, None), Some(Timestamp(nanos, None))),
            (Timestamp(seconds, None), Timestamp(seconds, Some("+01:00".into())), None),
        ] {
            assert_eq!([common(&a, &b), common(&b, &a)], [expected.clone(), expected], "{a} and {b}");
        }
    }
}
