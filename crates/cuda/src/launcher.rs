//! Compiles the executor, and launches it for all ranks of a GPU.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};
use tutti_ccl::schedule::Verified;

use crate::image::{Image, Launch, MAX_RANKS, STAGE_BYTES};
use crate::{Error, Result};

const THREADS: u32 = 512;

/// All ranks are running when the kernel starts, so a wait this long means a fault.
const PATIENCE: Duration = Duration::from_secs(10);

/// Compiles the executor to PTX for a compute capability, such as `(9, 0)`. It needs NVRTC but no GPU.
pub fn compile((major, minor): (i32, i32)) -> Result<Ptx> {
    // SAFETY: loading NVRTC runs nothing but its own constructors.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(Error::Unavailable(
            "found no libnvrtc.so or libnvrtc.so.12; add its folder to LD_LIBRARY_PATH".into(),
        ));
    }
    let options = vec![
        "--std=c++17".into(),
        format!("--gpu-architecture=compute_{major}{minor}"),
        format!("-DMAX_RANKS={MAX_RANKS}"),
        format!("-DTHREADS={THREADS}"),
    ];
    let options = CompileOptions { options, ..CompileOptions::default() };
    compile_ptx_with_opts(include_str!("executor.cu"), options)
        .map_err(|error| Error::Compile(error.to_string()))
}

/// The programs on the device, and what they were made for.
struct Loaded {
    key: (u64, usize, bool),
    image: Image,
    instructions: CudaSlice<u8>,
    references: CudaSlice<u8>,
}

pub(crate) struct Launcher {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    ranks: usize,
    /// The most blocks that each rank can have while all are resident.
    blocks: usize,
    flags: CudaSlice<u64>,
    failed: CudaSlice<u64>,
    stages: CudaSlice<u8>,
    frames: u64,
    loaded: Option<Loaded>,
}

impl Launcher {
    pub fn new(stream: Arc<CudaStream>, ranks: usize) -> Result<Self> {
        let context = stream.context();
        let function =
            context.load_module(compile(context.compute_capability()?)?)?.load_function("run_programs")?;
        let per_processor = function.occupancy_max_active_blocks_per_multiprocessor(THREADS, 0, None)?;
        let resident =
            per_processor as usize * context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        if resident < ranks {
            return Err(Error::Unavailable(format!("this GPU has room for {resident} ranks, not {ranks}")));
        }
        Ok(Self {
            function,
            ranks,
            blocks: resident / ranks,
            flags: stream.alloc_zeros(resident)?,
            failed: stream.alloc_zeros(1)?,
            stages: stream.alloc_zeros(ranks * STAGE_BYTES)?,
            frames: 0,
            loaded: None,
            stream,
        })
    }

    /// # Safety
    /// `buffers` must be each rank's input and output, of `count` elements, valid until the launch
    /// has ended. They must be apart or, if `in_place`, may be the same.
    pub unsafe fn launch(
        &mut self,
        schedule: &Verified,
        count: usize,
        in_place: bool,
        buffers: impl Iterator<Item = [u64; 2]>,
    ) -> Result<()> {
        let stream = &self.stream;
        let key = (schedule.fingerprint(), count, in_place);
        let loaded = match self.loaded.take().filter(|loaded| loaded.key == key) {
            Some(loaded) => loaded,
            None => {
                let image = Image::new(schedule, count, in_place)?;
                let instructions = stream.clone_htod(bytemuck::cast_slice::<_, u8>(&image.instructions))?;
                let references = stream.clone_htod(bytemuck::cast_slice::<_, u8>(&image.references))?;
                Loaded { key, image, instructions, references }
            }
        };
        let Loaded { image, instructions, references, .. } = self.loaded.insert(loaded);

        let mut areas = [[0; 3]; MAX_RANKS];
        let stages = self.stages.device_ptr(stream).0;
        for (rank, [input, output]) in buffers.enumerate() {
            areas[rank] = [input, output, stages + (rank * STAGE_BYTES) as u64];
        }
        let launch = Launch {
            instructions: instructions.device_ptr(stream).0,
            references: references.device_ptr(stream).0,
            flags: self.flags.device_ptr(stream).0,
            failed: self.failed.device_ptr(stream).0,
            first_frame: self.frames + 1,
            segment_len: image.segment_len as u64,
            segments: image.segments as u64,
            patience_ns: PATIENCE.as_nanos() as u64,
            areas,
            programs: image.programs,
        };
        self.frames += launch.segments;
        let blocks = image.segment_len.div_ceil(4 * THREADS as usize).min(self.blocks) as u32;
        let shape = LaunchConfig {
            grid_dim: (blocks, self.ranks as u32, 1),
            block_dim: (THREADS, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the parameter matches the kernel's, the programs stay within buffers of `count`
        // elements, and everything else that they use lives in `self` and is freed in stream order.
        unsafe { stream.launch_builder(&self.function).arg(&launch).launch_cooperative(shape) }?;
        Ok(())
    }

    /// Waits for all launches, and returns the rank that a kernel gave up on, if any.
    pub fn stuck_rank(&self) -> Result<Option<usize>> {
        let failed = self.stream.clone_dtoh(&self.failed)?;
        self.stream.synchronize()?;
        Ok((failed[0] as usize).checked_sub(1))
    }
}
