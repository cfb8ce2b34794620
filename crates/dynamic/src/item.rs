//! The types of arrays, as the elements that collectives know.

use tutti_ccl::{DType, Op};

use crate::{Error, Result};

/// What an array holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Item {
    /// One element.
    Number(DType),
    /// A byte that is 0 or 1. Its sum is a logical or, and its product a logical and.
    Bool,
    /// Two elements, which can be summed and averaged.
    Complex(DType),
    /// So many bytes, which can only be moved.
    Opaque(usize),
}

impl Item {
    /// The type of its elements, and their number.
    #[inline]
    pub fn elements(self) -> (DType, usize) {
        match self {
            Self::Number(dtype) => (dtype, 1),
            Self::Bool => (DType::U8, 1),
            Self::Complex(dtype) => (dtype, 2),
            Self::Opaque(bytes) => (DType::U8, bytes),
        }
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        let (dtype, width) = self.elements();
        dtype.size() * width
    }

    /// The operator on elements that does `op` on items.
    #[inline]
    pub(crate) fn operator(self, op: Op) -> Result<Op> {
        match (self, op) {
            (Self::Number(_), _) | (Self::Complex(_), Op::Sum | Op::Avg) | (Self::Bool, Op::Xor) => Ok(op),
            (Self::Bool, Op::Sum | Op::Max | Op::Or) => Ok(Op::Max),
            (Self::Bool, Op::Prod | Op::Min | Op::And) => Ok(Op::Min),
            _ => Err(Error::invalid(format!("there is no {op} of {self}"))),
        }
    }
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(dtype) => dtype.fmt(f),
            Self::Bool => f.write_str("bool"),
            Self::Complex(dtype) => write!(f, "complex {dtype}"),
            Self::Opaque(bytes) => {
                write!(f, "{bytes}-byte items that are not numbers in this machine's formats")
            }
        }
    }
}
