//! The lock-free protocols between ranks. They depend on nothing but `crate::sync`, so that
//! tests/model.rs can check these very files under loom. All-zero memory is every type's
//! starting state.

pub(crate) mod alarm;
pub(crate) mod bell;
pub(crate) mod frames;
pub(crate) mod ring;
