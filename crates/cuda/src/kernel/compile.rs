//! Compiles the executor for a type and an operator at its first use, and keeps it in the process and on disk.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, result, sys};
use tutti_ccl::offload::Call;
use tutti_ccl::{DType, Op};
use tutti_vendor::nvrtc::{File, Nvrtc};

use super::DEFINITIONS;
use crate::{Result, driver};

const SOURCE: File = (c"executor.cu", include_str!("executor.cu"));
const HEADERS: [File; 3] = [
    (c"primitives.cuh", include_str!("primitives.cuh")),
    (c"arithmetic.cuh", include_str!("arithmetic.cuh")),
    (c"fold.cuh", include_str!("fold.cuh")),
];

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

fn store(path: &Path, code: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(code)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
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

    fn options(self, (major, minor): (i32, i32)) -> Vec<String> {
        let mut options = vec![
            "--std=c++17".into(),
            "--device-int128".into(),
            format!("--gpu-architecture=sm_{major}{minor}"),
            format!("-DELEMENT={}", self.element),
            format!("-DACCUMULATOR={}", self.accumulator().0),
            format!("-DOPERATOR={:?}", self.op.unwrap_or(Op::Sum)),
            format!("-DREDUCES={}", u8::from(self.op.is_some())),
        ];
        options.extend(DEFINITIONS.map(|(name, value)| format!("-D{name}={value}")));
        options
    }

    /// The machine code for a compute capability, such as `(9, 0)`, from the user's cache folder if it is
    /// there. It needs NVRTC but no GPU.
    pub fn compile(self, capability: (i32, i32)) -> Result<Vec<u8>> {
        let (nvrtc, options) = (Nvrtc::open()?, self.options(capability));
        let digest =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((SOURCE, HEADERS, &options, nvrtc.version()));
        let path = dirs::cache_dir().map(|folder| folder.join(format!("tutti/{digest:016x}.cubin")));
        if let Some(code) = path.as_ref().and_then(|path| std::fs::read(path).ok()) {
            return Ok(code);
        }
        let code = nvrtc.cubin(SOURCE, &HEADERS, &options)?;
        // Without a cache, the next process only starts more slowly.
        _ = path.map(|path| store(&path, &code));
        Ok(code)
    }

    fn load(self, context: &Arc<CudaContext>) -> Result<Function> {
        Function::new(context, &self.compile(context.compute_capability()?)?)
    }
}

/// A loaded kernel. It stays for as long as the process, and so does its context.
#[derive(Clone, Copy)]
pub(crate) struct Function(pub(super) sys::CUfunction);

// SAFETY: any thread may use the handle.
unsafe impl Send for Function {}

impl Function {
    fn new(context: &Arc<CudaContext>, code: &[u8]) -> Result<Self> {
        // SAFETY: it is NVRTC's output, which is only ever stored whole.
        let function = unsafe {
            result::module::get_function(
                result::module::load_data(code.as_ptr().cast())?,
                c"run_programs".into(),
            )
        }?;
        std::mem::forget(context.clone());
        Ok(Self(function))
    }
}

/// A handle's kernels.
#[derive(Default)]
pub(crate) struct Functions(Vec<(Variant, Function)>);

impl Functions {
    /// Loading may wait for the GPU, so it must be done before the ranks meet for the call.
    pub fn get(&mut self, context: &Arc<CudaContext>, variant: Variant) -> Result<Function> {
        static LOADED: Mutex<Vec<(usize, Variant, Function)>> = Mutex::new(Vec::new());
        if let Some(&(_, function)) = self.0.iter().find(|(known, _)| *known == variant) {
            return Ok(function);
        }
        let (mut loaded, key) =
            (LOADED.lock().unwrap_or_else(PoisonError::into_inner), (context.cu_ctx().addr(), variant));
        let function = match loaded.iter().find(|&&(context, variant, _)| (context, variant) == key) {
            Some(&(.., function)) => function,
            None => loaded.push_mut((key.0, variant, driver::beside_captures(|| variant.load(context))?)).2,
        };
        self.0.push((variant, function));
        Ok(function)
    }
}
