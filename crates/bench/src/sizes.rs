//! Sizes as people write and read them.

use tutti_ccl::DType;
use tutti_ccl::schedule::parse_name;

const UNITS: [(&str, u32); 4] = [("", 0), ("K", 10), ("M", 20), ("G", 30)];

/// Reads bytes such as `3000`, `64K`, `1.5M` or `2GiB`. Units count in 1024s.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let upper = text.trim().to_ascii_uppercase();
    let (number, unit) = upper.split_at(upper.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(upper.len()));
    let unit =
        unit.strip_suffix("IB").filter(|unit| !unit.is_empty()).or(unit.strip_suffix('B')).unwrap_or(unit);
    let shift = UNITS.iter().find(|(name, _)| *name == unit).map(|(_, shift)| *shift);
    let bytes =
        number.trim().parse::<f64>().ok().zip(shift).map(|(number, shift)| number * (1u64 << shift) as f64);
    match bytes {
        Some(bytes) if bytes > (1u64 << 40) as f64 => Err(format!("{text:?} is past the limit of 1024G")),
        Some(bytes) if bytes >= 0.0 => Ok(bytes.round() as usize),
        _ => Err(format!("{text:?} is not a size; write it as 4096, 64K, 1.5M or 2G")),
    }
}

/// Reads sizes and ranges, separated by commas. A range such as `64..1M` doubles.
pub fn parse_sizes(text: &str) -> Result<Vec<usize>, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let Some((first, last)) = item.split_once("..") else {
            sizes.push(parse_size(item)?);
            continue;
        };
        let (first, last) = (parse_size(first)?, parse_size(last)?);
        if first == 0 || first > last {
            return Err(format!("the range {item:?} must go upward from at least 1"));
        }
        sizes.extend(
            std::iter::successors(Some(first), |size| Some(size * 2)).take_while(|&size| size <= last),
        );
    }
    Ok(sizes)
}

/// The bytes in a rank's largest buffer, perhaps with a type of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    /// The bytes.
    pub bytes: usize,
    /// The type.
    pub dtype: Option<DType>,
}

/// Reads what [`parse_sizes`] does, where a size or a range may end in a type, as in `256:i32`.
pub fn parse_typed_sizes(text: &str) -> Result<Vec<Size>, String> {
    parse_sizes_with(text, |name| parse_name("type", name))
}

/// The same, with other names for the types.
pub fn parse_sizes_with(
    text: &str,
    dtype: impl Fn(&str) -> Result<DType, String>,
) -> Result<Vec<Size>, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (bytes, name) = item.split_once(':').unzip();
        let dtype = name.map(&dtype).transpose()?;
        sizes.extend(parse_sizes(bytes.unwrap_or(item))?.into_iter().map(|bytes| Size { bytes, dtype }));
    }
    Ok(sizes)
}

/// The largest unit that shows the size exactly.
pub(crate) fn format_size(bytes: usize) -> String {
    let exact = UNITS.iter().rev().find(|(_, shift)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    exact.map_or("0".into(), |(name, shift)| format!("{}{name}", bytes >> shift))
}
