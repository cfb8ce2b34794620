//! The one spelling by which text keys are compared.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, LargeStringArray};
use arrow_schema::{ArrowError, DataType};

use crate::rows::cast;

/// When text keys are equal. They come out as they went in, whichever it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum TextKeys {
    /// Byte for byte.
    #[default]
    Exact,
    /// Apart from spaces around them.
    Trimmed,
    /// Likewise, and decimal numbers by their value, so that `+07.50` is `7.5`.
    Numbers,
}

/// Digits, with perhaps a sign and a point.
pub(crate) struct Number<'a> {
    is_negative: bool,
    pub whole: &'a str,
    pub fraction: &'a str,
}

impl<'a> Number<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let is_number = whole.len() + fraction.len() > 0
            && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        is_number.then_some(Self { is_negative: text.starts_with('-'), whole, fraction })
    }

    fn shortest(&self) -> String {
        let (whole, fraction) = (self.whole.trim_start_matches('0'), self.fraction.trim_end_matches('0'));
        let sign = if self.is_negative && whole.len() + fraction.len() > 0 { "-" } else { "" };
        format!("{sign}0{whole}.{fraction}")
    }
}

impl TextKeys {
    pub(crate) fn respell(self, keys: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let keys = cast(keys, &DataType::LargeUtf8)?;
        let respelled = keys.as_string::<i64>().iter().map(|key| {
            let key = key?.trim();
            let number = Some(key).filter(|_| self == Self::Numbers).and_then(Number::parse);
            Some(number.map_or(Cow::Borrowed(key), |number| number.shortest().into()))
        });
        Ok(Arc::new(respelled.collect::<LargeStringArray>()))
    }
}
