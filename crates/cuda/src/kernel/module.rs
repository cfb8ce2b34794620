//! CUDA C that is compiled at its first use, and kept in the process and on disk.

use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, result, sys};
use tutti_vendor::nvrtc::{File, Nvrtc};

use crate::{Result, driver};

/// The headers that every source can include.
const COMMON: [File; 2] =
    [(c"types.cuh", include_str!("types.cuh")), (c"primitives.cuh", include_str!("primitives.cuh"))];

/// The source of some kernels.
#[derive(Hash)]
pub struct Module<'a> {
    /// The name and the text of the file with the kernels.
    pub main: File<'a>,
    /// The same for what it includes, besides `types.cuh` and `primitives.cuh`.
    pub headers: &'a [File<'a>],
    /// Macros, each as `NAME=VALUE`.
    pub definitions: Vec<String>,
}

/// A loaded kernel. It stays for as long as the process, and so does its context.
#[derive(Clone, Copy)]
pub struct Function(pub(crate) sys::CUfunction);

// SAFETY: any thread may use the handle.
unsafe impl Send for Function {}

fn digest(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn store(path: &Path, code: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(code)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

impl Module<'_> {
    /// The machine code for a compute capability, such as `(9, 0)`, from the user's cache folder if it is
    /// there. It needs NVRTC but no GPU.
    pub fn compile(&self, (major, minor): (i32, i32)) -> Result<Vec<u8>> {
        let mut options = vec![
            "--std=c++17".into(),
            "--device-int128".into(),
            format!("--gpu-architecture=sm_{major}{minor}"),
        ];
        options.extend(self.definitions.iter().map(|definition| format!("-D{definition}")));
        let (nvrtc, headers) = (Nvrtc::open()?, [&COMMON, self.headers].concat());
        let name = format!("tutti/{:016x}.cubin", digest((self.main, &headers, &options, nvrtc.version())));
        let path = dirs::cache_dir().map(|folder| folder.join(name));
        if let Some(code) = path.as_ref().and_then(|path| std::fs::read(path).ok()) {
            return Ok(code);
        }
        let code = nvrtc.cubin(self.main, &headers, &options)?;
        // Without a cache, the next process only starts more slowly.
        _ = path.map(|path| store(&path, &code));
        Ok(code)
    }

    /// The kernels with these names, which must be the same for each call. Loading may wait for the GPU.
    pub fn load(&self, context: &Arc<CudaContext>, names: &[&CStr]) -> Result<Vec<Function>> {
        static LOADED: Mutex<Vec<(u64, Vec<Function>)>> = Mutex::new(Vec::new());
        let (mut loaded, key) =
            (LOADED.lock().unwrap_or_else(PoisonError::into_inner), digest((self, context.cu_ctx())));
        if let Some((_, functions)) = loaded.iter().find(|(known, _)| *known == key) {
            return Ok(functions.clone());
        }
        let functions = driver::beside_captures(|| -> Result<Vec<_>> {
            let code = self.compile(context.compute_capability()?)?;
            // SAFETY: it is NVRTC's output, which is only ever stored whole.
            let module = unsafe { result::module::load_data(code.as_ptr().cast()) }?;
            // SAFETY: the module is never unloaded.
            let find =
                |&name: &&CStr| Ok(Function(unsafe { result::module::get_function(module, name.into()) }?));
            names.iter().map(find).collect()
        })?;
        std::mem::forget(context.clone());
        Ok(loaded.push_mut((key, functions)).1.clone())
    }
}
