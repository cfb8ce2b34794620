//! What to join, and how.

use std::path::PathBuf;

use crate::TextKeys;

/// Which rows come out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum How {
    /// Every pair of rows with equal keys.
    Inner,
    /// Those, and the left rows that have no partner.
    Left,
    /// Those, and the right rows that have none.
    Right,
    /// Those, and both.
    Full,
    /// The left rows that have a partner, once each.
    Semi,
    /// The left rows that have none, as with SQL's `NOT EXISTS`.
    Anti,
}

impl How {
    pub(crate) fn has_pairs(self) -> bool {
        !matches!(self, Self::Semi | Self::Anti)
    }

    /// Whether rows of the left side (0) or the right come out alone: if they have a partner (`true`), or if not.
    pub(crate) fn keeps(self, side: usize) -> Option<bool> {
        match (self, side) {
            (Self::Left | Self::Anti, 0) | (Self::Right, 1) | (Self::Full, _) => Some(false),
            (Self::Semi, 0) => Some(true),
            _ => None,
        }
    }
}

/// Where rows are partitioned, exchanged and joined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Device {
    /// In the host's memory.
    #[default]
    Cpu,
    /// On NVIDIA GPUs, which the ranks of a host take in turn.
    Cuda,
}

/// A join. All ranks must give the same, apart from the memory limit and the folder.
#[derive(Debug, Clone)]
pub struct Options {
    /// The names of the key columns, each on the left and on the right.
    pub on: Vec<[String; 2]>,
    /// Which rows come out.
    pub how: How,
    /// Whether null keys match each other. In SQL they do not.
    pub nulls_equal: bool,
    /// When text keys are equal [default: exact, but trimmed if an input is a CSV file].
    pub text_keys: Option<TextKeys>,
    /// Where it is done.
    pub device: Device,
    /// The bytes of rows that this rank may hold, on the host and on its GPU [default: its share of half of the host's memory, and of the GPU's].
    pub memory_limit: Option<usize>,
    /// Where rows go that do not fit [default: the system's folder for temporary files].
    pub spill_folder: Option<PathBuf>,
    /// Choices that change only the speed.
    pub tuning: Tuning,
}

/// With `None`, the join chooses.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tuning {
    /// Whether the left side is held in a hash table, rather than the right.
    pub build_left: Option<bool>,
    /// Whether a build side of a few megabytes is sent to all ranks, so that the other stays where it is.
    pub broadcast: Option<bool>,
    /// Whether a Bloom filter keeps rows that cannot match off the links.
    pub filter: Option<bool>,
    /// Whether rows are compressed on the links.
    pub compress: Option<bool>,
    /// In at least how many waves the probe side is sent. Above 1, each travels while the last is joined.
    pub over_decomposition: Option<usize>,
}

impl Options {
    /// On columns that have the same name on both sides.
    pub fn on<S: Into<String>>(keys: impl IntoIterator<Item = S>, how: How) -> Self {
        let on = keys.into_iter().map(Into::into).map(|key| [key.clone(), key]).collect();
        Self {
            on,
            how,
            nulls_equal: false,
            text_keys: None,
            device: Device::Cpu,
            memory_limit: None,
            spill_folder: None,
            tuning: Tuning::default(),
        }
    }
}
