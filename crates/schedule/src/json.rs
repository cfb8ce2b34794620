//! The schedule file and the collective file, described in docs/schedules.md.

use std::fmt::Write;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use crate::msccl::MscclAlgorithm;
use crate::{Action, Arrival, Collective, Error, Kind, Part, Schedule, Slot, Step, Transfer, Verified};

const FORMAT: &str = "tutti-schedule";
const VERSION: u32 = 1;

/// Read before the rest, so that another format or a later version is named as such.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Preamble {
    format: String,
    version: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: de::IgnoredAny,
    #[serde(rename = "version")]
    _version: de::IgnoredAny,
    name: Option<String>,
    #[serde(deserialize_with = "parsed")]
    collective: Kind,
    ranks: usize,
    #[serde(default)]
    root: usize,
    parts: Option<Vec<Part>>,
    chunks: usize,
    #[serde(default)]
    scratch: usize,
    late: Option<Arrival>,
    steps: Vec<FileStep>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a step, with its transfers")]
struct FileStep {
    transfers: Vec<FileTransfer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a transfer")]
struct FileTransfer {
    #[serde(deserialize_with = "parsed")]
    action: Action,
    from: u32,
    #[serde(deserialize_with = "parsed")]
    src: Slot,
    to: u32,
    #[serde(deserialize_with = "parsed")]
    dst: Slot,
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(deserializer: D) -> Result<T, D::Error> {
    struct Text<T>(PhantomData<T>);

    impl<T: FromStr<Err = String>> de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a string")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }
    deserializer.deserialize_str(Text(PhantomData))
}

fn malformed(error: serde_json::Error) -> Error {
    Error::Format(error.to_string())
}

fn check_preamble(text: &str, expected: &str) -> Result<(), Error> {
    match serde_json::from_str(text).map_err(malformed)? {
        Preamble { format, .. } if !format.eq_ignore_ascii_case(expected) => {
            Err(Error::Format(format!("its format is {format:?}, not {expected:?}")))
        }
        Preamble { version: VERSION, .. } => Ok(()),
        Preamble { version, .. } => Err(Error::Invalid(format!(
            "the file has version {version}, and this release of Tutti reads version {VERSION}"
        ))),
    }
}

/// Whether a JSON object is one of msccl's.
fn is_msccl(text: &str) -> bool {
    #[derive(Deserialize)]
    struct Typed {
        #[serde(rename = "msccl_type")]
        _type: de::IgnoredAny,
    }
    text.contains("\"msccl_type\"") && serde_json::from_str::<Typed>(text).is_ok()
}

impl Collective {
    /// Reads a collective file, or msccl's JSON.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct File {
            ranks: usize,
            parts: Vec<Part>,
        }
        if is_msccl(text) {
            return Self::from_msccl_json(text);
        }
        let file = check_preamble(text, "tutti-collective")
            .and_then(|()| serde_json::from_str(text).map_err(malformed));
        let File { ranks, parts } = file.map_err(|error| match error {
            Error::Format(problem) => Error::Invalid(format!("not a collective file: {problem}")),
            error => error,
        })?;
        Self::custom(ranks, parts)
    }
}

impl Schedule {
    /// Reads a schedule file, msccl's JSON or MSCCL XML. The schedule has yet to be verified.
    pub fn from_text(text: &str) -> Result<Self, Error> {
        match text.trim_start().starts_with('<') {
            true => Verified::from_msccl_xml(text, None).map(Verified::into_inner),
            false if is_msccl(text) => MscclAlgorithm::from_json(text).map(|algorithm| algorithm.schedule),
            false => Self::from_json(text),
        }
    }

    /// Reads a schedule file. The schedule is not yet verified.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        check_preamble(text, FORMAT)?;
        let file: File = serde_json::from_str(text).map_err(malformed)?;
        let transfer = |FileTransfer { action, from, src, to, dst }| Transfer { action, from, src, to, dst };
        let step = |step: FileStep| Step { transfers: step.transfers.into_iter().map(transfer).collect() };
        Ok(Self {
            name: file.name.unwrap_or_else(|| "custom".into()),
            collective: match file.parts {
                Some(parts) if file.collective == Kind::Custom => Collective::custom(file.ranks, parts)?,
                Some(_) => return Err(Error::Format("only a custom collective has parts".into())),
                None => Collective::rooted(file.collective, file.ranks, file.root)?,
            },
            chunks: file.chunks,
            scratch: file.scratch,
            late: file.late,
            steps: file.steps.into_iter().map(step).collect(),
        })
    }

    /// Writes the schedule file, one transfer a line so that it can be read, edited and compared.
    pub fn to_json(&self) -> String {
        let mut text = String::with_capacity(100 * self.transfer_count());
        self.write_json(&mut text).expect("writing to a string cannot fail");
        text
    }

    fn write_json(&self, out: &mut String) -> std::fmt::Result {
        let Self { name, collective, chunks, scratch, steps, late } = self;
        let comma = |index| if index == 0 { "" } else { "," };
        writeln!(out, "{{\n  \"format\": \"{FORMAT}\",\n  \"version\": {VERSION},")?;
        writeln!(out, "  \"name\": {},", serde_json::Value::from(name.as_str()))?;
        writeln!(out, "  \"collective\": \"{}\",\n  \"ranks\": {},", collective.kind(), collective.ranks())?;
        if collective.kind().is_rooted() {
            writeln!(out, "  \"root\": {},", collective.root())?;
        }
        if let Some(pattern) = collective.pattern() {
            write!(out, "  \"parts\": [")?;
            for (index, Part { block, from, to }) in pattern.parts.iter().enumerate() {
                write!(
                    out,
                    "{}\n    {{\"block\": {block}, \"from\": {from:?}, \"to\": {to:?}}}",
                    comma(index)
                )?;
            }
            writeln!(out, "\n  ],")?;
        }
        if let Some(Arrival { ranks, step }) = late {
            writeln!(out, "  \"late\": {{\"ranks\": {ranks:?}, \"step\": {step}}},")?;
        }
        write!(out, "  \"chunks\": {chunks},\n  \"scratch\": {scratch},\n  \"steps\": [")?;
        for (index, step) in steps.iter().enumerate() {
            write!(out, "{}\n    {{\"transfers\": [", comma(index))?;
            for (index, Transfer { action, from, src, to, dst }) in step.transfers.iter().enumerate() {
                // Without `write!`, which takes three times as long on a large schedule.
                let mut digits = [itoa::Buffer::new(); 4];
                let [a, b, c, d] = &mut digits;
                out.extend([
                    comma(index),
                    "\n      {\"action\": \"",
                    action.into(),
                    "\", \"from\": ",
                    a.format(*from),
                ]);
                out.extend([
                    ", \"src\": \"",
                    src.buffer(),
                    "[",
                    b.format(src.index()),
                    "]\", \"to\": ",
                    c.format(*to),
                ]);
                out.extend([", \"dst\": \"", dst.buffer(), "[", d.format(dst.index()), "]\"}"]);
            }
            write!(out, "\n    ]}}")?;
        }
        writeln!(out, "\n  ]\n}}")
    }
}
