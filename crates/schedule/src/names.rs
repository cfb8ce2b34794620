//! Names as people type and read them.

use std::fmt::Display;

use strum::VariantArray;

/// Finds the variant that `text` names, whatever its letter case, hyphens and underscores.
///
/// The error lists the valid names; `what` says what kind of name was expected.
pub fn parse_name<T: VariantArray + Display + Copy>(what: &str, text: &str) -> Result<T, String> {
    let plain = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
    let wanted = plain(text);
    T::VARIANTS.iter().copied().find(|variant| plain(&variant.to_string()) == wanted).ok_or_else(|| {
        let names: Vec<_> = T::VARIANTS.iter().map(T::to_string).collect();
        format!("unknown {what} {text:?}; choose from {}", names.join(", "))
    })
}

/// Writes ascending ranks for a message: `rank 3`, or `ranks 0-2, 5`.
pub fn list_ranks(ranks: &[usize]) -> String {
    let runs: Vec<_> = ranks
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
        })
        .collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}
