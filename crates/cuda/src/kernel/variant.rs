//! The forms of the executor, one for each type and operator.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use tutti_ccl::offload::Call;
use tutti_ccl::{DType, Op};
use tutti_vendor::nvrtc::File;

use super::{DEFINITIONS, Function, Module};
use crate::Result;

const SOURCE: File = (c"executor.cu", include_str!("executor.cu"));
const HEADERS: [File; 2] =
    [(c"arithmetic.cuh", include_str!("arithmetic.cuh")), (c"fold.cuh", include_str!("fold.cuh"))];

/// One form of the executor's kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    element: DType,
    /// `None` for one that only copies.
    op: Option<Op>,
}

fn unsigned(dtype: DType) -> DType {
    [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize]
}

impl Variant {
    /// The kernel that reduces with an operator, or with `None` only copies. Types share one where their sign
    /// or their meaning makes no difference.
    pub fn new(dtype: DType, op: Option<Op>) -> Self {
        let is_particular =
            op.is_some_and(|op| dtype.is_float() || matches!(op, Op::Min | Op::Max | Op::Avg));
        Self { element: if is_particular { dtype } else { unsigned(dtype) }, op }
    }

    pub(crate) fn of(call: &Call) -> Self {
        Self::new(call.dtype, Some(call.op).filter(|_| call.kind.combines() && call.count > 0))
    }

    fn accumulator(self) -> (String, usize) {
        match (self.element, self.op) {
            (DType::F64, _) => ("f64".into(), 8),
            (element, _) if element.is_float() => ("f32".into(), 4),
            (DType::I64 | DType::U64, Some(Op::Avg)) => ("i128".into(), 16),
            (_, Some(Op::Avg)) => ("f64".into(), 8),
            (element, _) => (element.to_string(), element.size()),
        }
    }

    /// The bytes in an element, and in an element of a partial sum.
    pub(crate) fn widths(self) -> [usize; 2] {
        [self.element.size(), self.accumulator().1]
    }

    /// Whether a partial sum differs from a result, in its type or in not being averaged.
    pub(crate) fn has_own_partials(self) -> bool {
        self.accumulator().1 != self.element.size() || self.op == Some(Op::Avg)
    }

    /// Its source.
    pub fn module(self) -> Module<'static> {
        let mut definitions = vec![
            format!("ELEMENT={}", self.element),
            format!("ACCUMULATOR={}", self.accumulator().0),
            format!("OPERATOR={:?}", self.op.unwrap_or(Op::Sum)),
            format!("REDUCES={}", u8::from(self.op.is_some())),
        ];
        definitions.extend(DEFINITIONS.map(|(name, value)| format!("{name}={value}")));
        Module { main: SOURCE, headers: &HEADERS, definitions }
    }
}

/// A handle's kernels.
#[derive(Default)]
pub(crate) struct Functions(Vec<(Variant, Function)>);

impl Functions {
    /// Loading may wait for the GPU, so it must be done before the ranks meet for the call.
    pub fn get(&mut self, context: &Arc<CudaContext>, variant: Variant) -> Result<Function> {
        if let Some(&(_, function)) = self.0.iter().find(|(known, _)| *known == variant) {
            return Ok(function);
        }
        Ok(self.0.push_mut((variant, variant.module().load(context, &[c"run_programs"])?[0])).1)
    }
}
