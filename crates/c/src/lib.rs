//! Tutti's C library. `include/tutti.h` is generated from these files, and their comments are its documentation.
#![allow(
    non_camel_case_types,
    non_snake_case,
    clippy::enum_variant_names,
    reason = "the names follow NCCL's"
)]
#![allow(clippy::missing_safety_doc, reason = "the header's preamble has the rules for all functions")]

mod calls;
mod comm;
mod group;
mod result;
mod types;
