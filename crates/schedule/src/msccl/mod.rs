//! The files of msccl-tools and of the MSCCL runtimes.

mod json;
mod program;
mod read_xml;
mod write_xml;

pub use json::MscclAlgorithm;
pub use write_xml::{Runtime, XmlOptions};
