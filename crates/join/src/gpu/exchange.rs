//! Moves frames between GPUs. It is done on a stream of its own, so that rows can travel while others are joined.

use std::sync::Arc;

use itertools::Itertools;
use tutti_ccl::offload::Offload;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{Communicator, DType, Kind, Op};
use tutti_cuda::cudarc::driver::CudaStream;
use tutti_cuda::workshop::Memory;
use tutti_cuda::{GpuCommunicator, RawBuffers, RawCall};

use super::frame::{Column, Frame, Shape, WORD, lengths, offsets, words_at};
use super::kernels::Card;
use crate::Result;

pub(super) struct Links<'a> {
    pub comm: &'a Communicator,
    pub gpus: GpuCommunicator<'a>,
}

/// One of a column's arrays, in a form in which runs of rows can be put together.
struct Plane {
    memory: Memory,
    /// Of the widest integers that it can be moved as.
    unit: usize,
    /// The bytes of each run.
    runs: Vec<usize>,
}

/// Rows that are on their way to this rank.
pub(super) struct Flight {
    stream: Arc<CudaStream>,
    /// Its variable columns have lengths in place of their offsets.
    frame: Frame,
    sent: Vec<Plane>,
    pub sent_bytes: usize,
}

impl Plane {
    fn fixed(memory: Memory, width: usize, cuts: &[usize]) -> Self {
        let runs = cuts.windows(2).map(|run| (run[1] - run[0]) * width).collect();
        Self { memory, unit: 1 << (width | WORD).trailing_zeros(), runs }
    }
}

fn planes(card: &Card, column: &Column, cuts: &[usize], has_nulls: bool) -> Result<Vec<Plane>> {
    let mut planes = match &column.shape {
        &Shape::Fixed(width) => vec![Plane::fixed(column.values.clone(), width, cuts)],
        Shape::Variable(offsets) => {
            let ends = words_at(card, offsets, cuts)?.into_iter().map(|end| end as usize).collect_vec();
            let values = column.values.slice(ends[0]..ends[ends.len() - 1], 1);
            vec![Plane::fixed(values, 1, &ends), Plane::fixed(lengths(card, offsets, None)?, WORD, cuts)]
        }
    };
    if has_nulls {
        planes.push(Plane::fixed(column.validity(card, cuts[cuts.len() - 1])?, 1, cuts));
    }
    Ok(planes)
}

impl Links<'_> {
    /// A collective call. With `cuts`, from 0 to the frame's length, each rank is sent one run of rows. Without, it is sent all.
    pub fn send(&mut self, card: &Card, frame: &Frame, cuts: Option<&[usize]>) -> Result<Flight> {
        let (comm, whole) = (self.comm, [0, frame.len]);
        let mut has_nulls = frame.columns.iter().map(|column| u8::from(column.valid.is_some())).collect_vec();
        comm.allreduce(&mut has_nulls, Op::Max)?;
        let (runs, columns) = (cuts.unwrap_or(&whole), frame.columns.iter().zip(&has_nulls));
        let sent: Vec<_> = columns
            .clone()
            .map(|(column, &nulls)| planes(card, column, runs, nulls == 1))
            .flatten_ok()
            .try_collect()?;
        let header = |rank: usize| {
            let run = rank % (runs.len() - 1);
            sent.iter().map(move |plane| plane.runs[run]).chain([runs[run + 1] - runs[run]])
        };
        let mut headers = (0..comm.size()).flat_map(header).map(|number| number as u64).collect_vec();
        let others = (0..comm.size()).filter(|&rank| rank != comm.rank());
        let sent_bytes = others.flat_map(|rank| header(rank).take(sent.len())).sum();
        comm.alltoall(&mut headers)?;
        let incoming = |index: usize| {
            headers[index..].iter().step_by(sent.len() + 1).map(|&number| number as usize).collect_vec()
        };
        let (len, incoming) =
            (incoming(sent.len()).iter().sum(), (0..sent.len()).map(incoming).collect_vec());

        let received: Vec<_> = incoming.iter().map(|runs| card.alloc(runs.iter().sum())).try_collect()?;
        let mut arrays = received.iter().cloned();
        let column = |(like, &has_nulls): (&Column, &u8)| {
            let values = arrays.next()?;
            let shape =
                if like.offsets().is_some() { Shape::Variable(arrays.next()?) } else { like.shape.clone() };
            Some(Column { values, shape, valid: if has_nulls == 1 { arrays.next() } else { None } })
        };
        let frame = Frame { len, columns: columns.filter_map(column).collect() };
        let flight = Flight { stream: self.gpus.stream().clone(), frame, sent, sent_bytes };
        card.wait()?;
        for (Plane { memory, unit, runs }, to, incoming) in
            itertools::izip!(&flight.sent, &received, &incoming)
        {
            let [outgoing, incoming] =
                [runs, incoming].map(|runs| runs.iter().map(|bytes| bytes / unit).collect_vec());
            let (kind, counts) = match cuts {
                Some(_) => (Kind::Alltoall, Offload(comm).agree_on_counts(&outgoing, &incoming)?),
                None => (Kind::Allgather, incoming),
            };
            let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][unit.ilog2() as usize];
            let call = RawCall { kind, dtype, op: Op::Sum, root: 0, counts: Counts::Uneven(&counts) };
            let buffers =
                RawBuffers::Apart([memory, to].map(|memory| (memory.address(), memory.bytes() / unit)));
            // SAFETY: the flight keeps both arrays until the stream has passed the call.
            unsafe { self.gpus.enqueue(call, buffers) }?;
        }
        Ok(flight)
    }

    /// Waits for the rows, which are in the order of their senders.
    pub fn land(&self, card: &Card, flight: Flight) -> Result<Frame> {
        self.gpus.synchronize()?;
        let mut frame = flight.frame.clone();
        for column in &mut frame.columns {
            if let Shape::Variable(array) = &mut column.shape {
                *array = offsets(card, array)?.0;
            }
        }
        Ok(frame)
    }

    /// A collective call. After it, a row is marked if any rank has marked it.
    pub fn share_marks(&mut self, card: &Card, marks: &Memory) -> Result<()> {
        card.wait()?;
        let counts = Counts::Even(marks.bytes());
        let call = RawCall { kind: Kind::Allreduce, dtype: DType::U8, op: Op::Max, root: 0, counts };
        // SAFETY: the marks are borrowed until the stream has passed the call.
        let enqueued =
            unsafe { self.gpus.enqueue(call, RawBuffers::InPlace(marks.address(), marks.bytes())) };
        Ok(enqueued.and(self.gpus.synchronize())?)
    }
}

impl Drop for Flight {
    /// Its memory is freed in the order of another stream.
    fn drop(&mut self) {
        _ = self.stream.synchronize();
    }
}
