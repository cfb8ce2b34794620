//! Element types, operators, and the kernels that reduce and copy them on the host.
//!
//! A [`Reducer`] folds any number of sources into any number of targets in one pass, with the
//! widest vector instructions that the processor has.

mod arithmetic;
mod copy;
mod element;
mod fp8;
mod isa;
mod one_way;
mod reducer;
mod tree;

pub use copy::{Stores, copy, prefetch, prefetch_for_write};
pub use element::{DType, Element, Op};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use isa::{Isa, is_amd};
pub use one_way::OneWayWriter;
pub use reducer::{Reducer, Span};
