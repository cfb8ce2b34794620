//! The `TUTTI_*` settings.

use std::time::Duration;

use crate::{Error, LateRanks, Result, TransportKind};

/// How a communicator behaves. Groups made by `split` inherit it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The longest that one wait may take. `TUTTI_TIMEOUT`, in seconds; 10 minutes by default.
    pub timeout: Duration,
    /// When peers read ordinary buffers in place. `TUTTI_SINGLE_COPY`: `auto`, `on` or `off`.
    pub single_copy: SingleCopy,
    /// The transport between hosts, if it is not to be chosen. `TUTTI_TRANSPORT`. In a job on one host,
    /// any but shared memory is used between all of its processes.
    pub transport: Option<TransportKind>,
    /// The transport for device memory, if it is not to be chosen. `TUTTI_GPU_TRANSPORT`.
    pub gpu_transport: Option<GpuTransport>,
    /// The network interface on which this rank takes calls, if not the one by which it reaches rank 0. `TUTTI_INTERFACE`.
    pub interface: Option<String>,
    /// A label that keeps this rank from sharing memory with those that have another. `TUTTI_HOST`.
    pub host: Option<String>,
    /// Whether a large allreduce uses the wait for late ranks. `TUTTI_LATE`: `auto` or `off`.
    pub late_ranks: LateRanks,
    /// Whether rank 0 says on stderr what it chooses, and why. `TUTTI_LOG=debug`.
    pub log: bool,
}

/// When peers read ordinary buffers in place rather than through shared staging memory. Between
/// processes that needs the kernel's leave; without it, all ranks stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum SingleCopy {
    /// Where it is faster. This is the default.
    #[strum(to_string = "auto")]
    Auto,
    /// For all but small calls.
    #[strum(to_string = "on")]
    Always,
    /// Never. One rank turns it off for all.
    #[strum(to_string = "off")]
    Never,
}

/// How device memory travels between ranks. By default it is the first of `Peer`, `Nccl` and `Host` that can serve them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum GpuTransport {
    /// Kernels use their peers' memory, with one launch for each GPU.
    Peer,
    /// The same with one launch for each rank, as if each had a GPU. It is for MPS, and for testing on one GPU.
    Apart,
    /// NCCL's sends and receives.
    Nccl,
    /// Pinned memory and the host's collectives.
    Host,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            single_copy: SingleCopy::Auto,
            transport: None,
            gpu_transport: None,
            interface: None,
            host: None,
            late_ranks: LateRanks::Detect,
            log: false,
        }
    }
}

impl Settings {
    /// The defaults, changed by whichever `TUTTI_*` variables are set.
    pub fn from_env() -> Result<Self> {
        let defaults = Self::default();
        let timeout = variable("TUTTI_TIMEOUT", "a positive number of seconds", |text| {
            Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|timeout| !timeout.is_zero())
        })?;
        let single_copy = variable("TUTTI_SINGLE_COPY", "auto, on or off", |text| {
            tutti_schedule::parse_name("", text).ok()
        })?;
        let transport = variable("TUTTI_TRANSPORT", "auto, shm, tcp, mpi or ucx", auto_or_name)?;
        let log = variable("TUTTI_LOG", "debug or off", |text| {
            ["off", "debug"].iter().position(|level| level.eq_ignore_ascii_case(text))
        })?;
        let late_ranks = variable("TUTTI_LATE", "auto or off", |text| {
            let modes = [("auto", LateRanks::Detect), ("off", LateRanks::Ignore)];
            modes.into_iter().find_map(|(name, mode)| name.eq_ignore_ascii_case(text).then_some(mode))
        })?;
        Ok(Self {
            late_ranks: late_ranks.unwrap_or(defaults.late_ranks),
            transport: transport.flatten(),
            gpu_transport: variable("TUTTI_GPU_TRANSPORT", "auto, peer, apart, nccl or host", auto_or_name)?
                .flatten(),
            interface: text_of("TUTTI_INTERFACE"),
            host: text_of("TUTTI_HOST"),
            log: log == Some(1),
            timeout: timeout.unwrap_or(defaults.timeout),
            single_copy: single_copy.unwrap_or(defaults.single_copy),
        })
    }

    /// The same with another timeout.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The same with a transport between hosts.
    #[must_use]
    pub fn with_transport(self, transport: TransportKind) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// The same with a transport for device memory.
    #[must_use]
    pub fn with_gpu_transport(self, transport: GpuTransport) -> Self {
        Self { gpu_transport: Some(transport), ..self }
    }

    /// The same with another rule for single-copy transfers.
    #[must_use]
    pub fn with_single_copy(self, single_copy: SingleCopy) -> Self {
        Self { single_copy, ..self }
    }
}

/// An environment variable's text. An empty one counts as unset.
pub(crate) fn text_of(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

fn auto_or_name<T: strum::VariantArray + std::fmt::Display + Copy>(text: &str) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("auto") {
        Some(None)
    } else {
        tutti_schedule::parse_name("", text).ok().map(Some)
    }
}

fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let invalid = |text| Error::Invalid(format!("{name} must be {expected}, not {text:?}"));
    text_of(name).map(|text| parse(&text).ok_or_else(|| invalid(text))).transpose()
}
