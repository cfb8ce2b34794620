//! One call on the GPU, compared with the same call on the host.

use fastrand::Rng;
use tutti_ccl::offload::{Call, Offload};
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{DType, F8E4M3, F8E5M2, Kind, Op, bf16, f16, with_element};
use tutti_cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use tutti_cuda::{GpuBuffer, RawBuffers, RawCall};

use crate::rig::Rank;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Floats {
    /// Their sums are exact in any order.
    Whole,
    Random,
    /// Any bits, with many zeros, infinities and NaNs.
    Wild,
}

#[derive(Debug, Clone)]
pub struct Case {
    pub kind: Kind,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
    /// One count, or one for each block id.
    pub counts: Vec<usize>,
    pub floats: Floats,
    /// A bit for each rank.
    pub in_place: u32,
    /// The elements by which buffers are off their alignment.
    pub skew: usize,
    pub seed: u64,
}

fn element(dtype: DType, floats: Floats, rng: &mut Rng) -> [u8; 8] {
    let value = match floats {
        _ if !dtype.is_float() => return rng.u64(..).to_le_bytes(),
        Floats::Whole => rng.i8(-9..=9).into(),
        Floats::Wild if rng.u8(..4) == 0 => return rng.u64(..).to_le_bytes(),
        Floats::Wild if rng.bool() => {
            *rng.choice(&[0.0, -0.0, 0.0, -0.0, 1e-3, f32::INFINITY, -f32::INFINITY, f32::NAN]).unwrap()
        }
        _ => rng.f32() * 4.0 - 2.0,
    };
    let bits: u64 = match dtype {
        DType::F8e4m3 => F8E4M3::from_f32(value).to_bits().into(),
        DType::F8e5m2 => F8E5M2::from_f32(value).to_bits().into(),
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value).to_bits().into(),
        DType::F32 => value.to_bits().into(),
        _ => f64::from(value).to_bits(),
    };
    bits.to_le_bytes()
}

fn is_nan(dtype: DType, bytes: &[u8]) -> bool {
    let magnitude = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
        & u64::MAX >> (65 - 8 * bytes.len());
    magnitude
        > match dtype {
            DType::F8e4m3 => 0x7e,
            DType::F8e5m2 => 0x7c,
            DType::F16 => 0x7c00,
            DType::Bf16 => 0x7f80,
            DType::F32 => f32::INFINITY.to_bits().into(),
            DType::F64 => f64::INFINITY.to_bits(),
            _ => u64::MAX,
        }
}

impl Case {
    pub fn new(kind: Kind, dtype: DType, op: Op, count: usize) -> Self {
        Self {
            kind,
            dtype,
            op,
            root: 0,
            counts: vec![count],
            floats: Floats::Random,
            in_place: 0,
            skew: 0,
            seed: count as u64,
        }
    }

    pub fn check(&self, rank: &mut Rank, registered: Option<&mut GpuBuffer<u8>>) {
        self.check_after(rank, registered, || {});
    }

    /// `pause` runs just before the call. The input and the output lie in one memory, all of which is compared.
    pub fn check_after(&self, rank: &mut Rank, registered: Option<&mut GpuBuffer<u8>>, pause: impl FnOnce()) {
        let Self { kind, dtype, op, root, skew, .. } = *self;
        let (host, me, width) = (Offload(rank.comm), rank.comm.rank(), dtype.size());
        let counts =
            if let [count] = self.counts[..] { Counts::Even(count) } else { Counts::Uneven(&self.counts) };
        let (collective, in_place) = (host.collective(kind, root).unwrap(), self.in_place >> me & 1 == 1);
        let (input_len, output_len) = counts.buffer_lengths(collective, me);
        let output_at = (skew + input_len + 1).next_multiple_of(16) + skew;
        let [input, output] = match in_place {
            true => counts.in_place_ranges(collective, me).map(|range| range.start + skew..range.end + skew),
            false => [skew..skew + input_len, output_at..output_at + output_len],
        };
        let mut rng = Rng::with_seed(self.seed << 8 | me as u64);
        let pattern: Vec<_> =
            (0..4093).flat_map(|_| element(dtype, self.floats, &mut rng).into_iter().take(width)).collect();
        let bytes = (input.end.max(output.end) + 16) * width;
        let before = &pattern.repeat(bytes.div_ceil(pattern.len()))[..bytes];

        let stream = rank.stream.clone();
        let mut ordinary = stream.alloc_zeros::<u8>(bytes).unwrap();
        let mut memory =
            registered.map_or_else(|| ordinary.slice_mut(..), |registered| registered.slice_mut(..bytes));
        stream.memcpy_htod(before, &mut memory).unwrap();
        let start = memory.device_ptr_mut(&stream).0;
        let at = |range: &std::ops::Range<usize>| (start + (range.start * width) as u64, range.len());
        let buffers = match in_place {
            true => RawBuffers::InPlace(start + (skew * width) as u64, input.end.max(output.end) - skew),
            false => RawBuffers::Apart([at(&input), at(&output)]),
        };
        pause();
        // SAFETY: the memory outlives the copy back.
        unsafe { rank.gpu.enqueue(RawCall { kind, dtype, op, root, counts }, buffers) }.unwrap();
        let found = download(rank, &memory);

        let expected: Vec<u8> = with_element!(dtype, T => {
            let mut all = bytemuck::pod_collect_to_vec::<u8, T>(before);
            let mut call = Call::with_counts(kind, dtype, counts);
            (call.op, call.root) = (op, root);
            let sent = all[input].to_vec();
            host.run(&call, counts, &sent, &mut all[output]).unwrap();
            bytemuck::pod_collect_to_vec(&all)
        });
        if found != expected {
            let differs = |(found, expected): (&[u8], &[u8])| {
                found != expected && !(is_nan(dtype, found) && is_nan(dtype, expected))
            };
            let wrong = found.chunks(width).zip(expected.chunks(width)).position(differs);
            assert_eq!(wrong, None, "rank {me} of {}, by {:?}: {self:?}", rank.rig, rank.gpu.last_route());
        }
    }
}

pub fn download<T: tutti_cuda::cudarc::driver::DeviceRepr>(
    rank: &Rank,
    memory: &impl DevicePtr<T>,
) -> Vec<T> {
    rank.gpu.synchronize().unwrap();
    let found = rank.stream.clone_dtoh(memory).unwrap();
    rank.stream.synchronize().unwrap();
    found
}
