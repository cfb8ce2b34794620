//! Where the ranks are: in which process, on which GPU, and so in whose launch.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaStream, sys};

use crate::Result;
use crate::kernel::{BLOCKS_PER_PROCESSOR, MAX_BLOCKS};

/// Enough to fill the links between GPUs, and few enough to leave most of a GPU to other work.
const BLOCKS_BETWEEN_GPUS: usize = 64;

/// Where one rank is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    pub gpu: [u8; 16],
    /// Random, because process ids repeat between containers.
    pub process: u64,
    pub context: u64,
    pub stream: u64,
    processors: u64,
}

impl Place {
    pub fn of(stream: &CudaStream) -> Result<Self> {
        static PROCESS: LazyLock<u64> = LazyLock::new(super::random);
        let (context, mut uuid) = (stream.context(), sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the pointer is to a local. Unlike the first version, this tells the parts of a divided GPU apart.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, context.cu_device()) }.result()?;
        Ok(Self {
            gpu: bytemuck::cast(uuid.bytes),
            process: *PROCESS,
            context: context.cu_ctx().expose_provenance() as u64,
            stream: stream.cu_stream().expose_provenance() as u64,
            processors: context
                .attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as u64,
        })
    }

    pub fn shares_context(&self, other: &Self) -> bool {
        (self.process, self.context) == (other.process, other.context)
    }

    /// Whether any two ranks are alike in something.
    pub fn any_two(places: &[Self], alike: impl Fn(&Self, &Self) -> bool) -> bool {
        places.iter().enumerate().any(|(rank, place)| places[..rank].iter().any(|other| alike(place, other)))
    }
}

pub(crate) struct Seating {
    pub places: Vec<Place>,
    /// The ranks that one launch runs, which include this one.
    pub mates: Vec<usize>,
    pub one_context: bool,
    /// Whether any launch runs several ranks.
    pub shares_launches: bool,
    /// Whether any launch runs ranks of several contexts, whose ordinary memory it cannot address.
    pub mixes_contexts: bool,
    /// The most blocks that each rank can have while all are resident.
    pub blocks: usize,
}

impl Seating {
    /// With `apart`, every rank has a launch of its own even if it shares a GPU.
    pub fn new(places: Vec<Place>, rank: usize, apart: bool) -> Self {
        let on_gpu = |place: &Place| {
            (0..places.len()).filter(|&other| places[other].gpu == place.gpu).collect::<Vec<_>>()
        };
        let mates = if apart { vec![rank] } else { on_gpu(&places[rank]) };
        let room =
            places.iter().map(|place| place.processors as usize * BLOCKS_PER_PROCESSOR / on_gpu(place).len());
        let wanted = if mates.len() == places.len() { MAX_BLOCKS } else { BLOCKS_BETWEEN_GPUS };
        Self {
            one_context: places.iter().all(|place| place.shares_context(&places[0])),
            shares_launches: !apart && Place::any_two(&places, |a, b| a.gpu == b.gpu),
            mixes_contexts: !apart && Place::any_two(&places, |a, b| a.gpu == b.gpu && !a.shares_context(b)),
            blocks: room.fold(wanted, usize::min).max(1),
            mates,
            places,
        }
    }

    pub fn share_context(&self, one: usize, other: usize) -> bool {
        self.places[one].shares_context(&self.places[other])
    }

    pub fn is_one_launch(&self) -> bool {
        self.mates.len() == self.places.len()
    }
}
