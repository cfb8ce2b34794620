//! The collectives on typed device memory. Each does what its namesake on [`Communicator`] does.

use cudarc::driver::{DevicePtr, DevicePtrMut};
#[cfg(doc)]
use tutti_ccl::Communicator;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{Element, Kind, Op};

use crate::{Error, GpuCommunicator, RawBuffers, RawCall, Result};

/// A call whose counts may have to be read off its buffers.
#[derive(Clone, Copy)]
struct Draft<'a> {
    kind: Kind,
    op: Op,
    root: usize,
    counts: Option<Counts<'a>>,
}

fn draft<'a>(kind: Kind) -> Draft<'a> {
    Draft { kind, op: Op::Sum, root: 0, counts: None }
}

/// Declares a collective in place and its twin out of place, which take the same other arguments.
macro_rules! collectives {
    ($($name:ident / $into:ident ($($argument:ident: $type:ty),*) => $draft:expr;)*) => {$(
        #[doc = concat!("Enqueues [`Communicator::", stringify!($name), "`].")]
        pub fn $name<T: Element>(&mut self, data: &mut impl DevicePtrMut<T>, $($argument: $type),*) -> Result<()> {
            self.in_place($draft, data)
        }

        #[doc = concat!("Enqueues [`Communicator::", stringify!($into), "`].")]
        pub fn $into<T: Element>(
            &mut self,
            input: &impl DevicePtr<T>,
            output: &mut impl DevicePtrMut<T>,
            $($argument: $type),*
        ) -> Result<()> {
            self.apart($draft, input, output)
        }
    )*};
}

fn uneven(kind: Kind, counts: &[usize]) -> Draft<'_> {
    Draft { counts: Some(Counts::Uneven(counts)), ..draft(kind) }
}

/// # Collectives
impl GpuCommunicator<'_> {
    collectives! {
        allreduce / allreduce_into (op: Op) => Draft { op, ..draft(Kind::Allreduce) };
        reduce / reduce_into (op: Op, root: usize) => Draft { op, root, ..draft(Kind::Reduce) };
        broadcast / broadcast_into (root: usize) => Draft { root, ..draft(Kind::Broadcast) };
        allgather / allgather_into () => draft(Kind::Allgather);
        reduce_scatter / reduce_scatter_into (op: Op) => Draft { op, ..draft(Kind::ReduceScatter) };
        alltoall / alltoall_into () => draft(Kind::Alltoall);
        gather / gather_into (root: usize) => Draft { root, ..draft(Kind::Gather) };
        scatter / scatter_into (root: usize) => Draft { root, ..draft(Kind::Scatter) };
        scan / scan_into (op: Op) => Draft { op, ..draft(Kind::Scan) };
        shift / shift_into () => draft(Kind::Sendrecv);
        allgatherv / allgatherv_into (counts: &[usize]) => uneven(Kind::Allgather, counts);
        reduce_scatterv / reduce_scatterv_into (counts: &[usize], op: Op) => Draft { op, ..uneven(Kind::ReduceScatter, counts) };
        gatherv / gatherv_into (counts: &[usize], root: usize) => Draft { root, ..uneven(Kind::Gather, counts) };
        scatterv / scatterv_into (counts: &[usize], root: usize) => Draft { root, ..uneven(Kind::Scatter, counts) };
    }

    /// Enqueues [`Communicator::alltoallv`].
    pub fn alltoallv<T: Element>(&mut self, data: &mut impl DevicePtrMut<T>, counts: &[usize]) -> Result<()> {
        self.in_place(uneven(Kind::Alltoall, &self.comm.agree_on_counts(counts, counts)?), data)
    }

    /// Enqueues [`Communicator::alltoallv_into`].
    pub fn alltoallv_into<T: Element>(
        &mut self,
        input: &impl DevicePtr<T>,
        send_counts: &[usize],
        output: &mut impl DevicePtrMut<T>,
        recv_counts: &[usize],
    ) -> Result<()> {
        self.apart(
            uneven(Kind::Alltoall, &self.comm.agree_on_counts(send_counts, recv_counts)?),
            input,
            output,
        )
    }

    /// Enqueues [`Communicator::custom_into`].
    pub fn custom_into<T: Element>(
        &mut self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        count: usize,
        op: Op,
    ) -> Result<()> {
        self.apart(Draft { op, counts: Some(Counts::Even(count)), ..draft(Kind::Custom) }, input, output)
    }

    /// No rank's stream passes this point before all have reached it.
    pub fn barrier(&mut self) -> Result<()> {
        // SAFETY: there is no memory.
        unsafe { self.submit::<u8>(draft(Kind::Barrier), RawBuffers::Apart([(0, 0); 2])) }
    }
}

impl GpuCommunicator<'_> {
    fn in_place<T: Element>(&mut self, draft: Draft, data: &mut impl DevicePtrMut<T>) -> Result<()> {
        let (stream, len) = (self.stream.clone(), data.len());
        self.check_gpu(data)?;
        let (address, _note_the_use) = data.device_ptr_mut(&stream);
        // SAFETY: cudarc keeps memory in the order of the streams that it is told of.
        unsafe { self.submit::<T>(draft, RawBuffers::InPlace(address, len)) }
    }

    fn apart<T: Element>(
        &mut self,
        draft: Draft,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let (stream, lengths) = (self.stream.clone(), [input.len(), output.len()]);
        self.check_gpu(input).and(self.check_gpu(output))?;
        let ((from, _note_the_read), (to, _note_the_write)) =
            (input.device_ptr(&stream), output.device_ptr_mut(&stream));
        // SAFETY: as in `in_place`, and the borrows keep the two apart.
        unsafe { self.submit::<T>(draft, RawBuffers::Apart([(from, lengths[0]), (to, lengths[1])])) }
    }

    fn check_gpu<T>(&self, memory: &impl cudarc::driver::DeviceSlice<T>) -> Result<()> {
        match [memory.stream(), &self.stream].map(|stream| stream.context()) {
            [its, own] if its.cu_ctx() == own.cu_ctx() => Ok(()),
            [its, own] => Err(self.fail(Error::invalid(format!(
                "a buffer is on GPU {}, but the stream is on GPU {} or in another context",
                its.ordinal(),
                own.ordinal()
            )))),
        }
    }

    unsafe fn submit<T: Element>(
        &mut self,
        Draft { kind, op, root, counts }: Draft,
        buffers: RawBuffers,
    ) -> Result<()> {
        let inferred = || {
            Ok::<_, Error>(Counts::Even(
                buffers.block_len(self.comm.collective(kind, root)?, self.comm.0.rank())?,
            ))
        };
        let counts = counts.map_or_else(inferred, Ok).map_err(|error| self.fail(error))?;
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(RawCall { kind, dtype: T::DTYPE, op, root, counts }, buffers) }
    }
}
