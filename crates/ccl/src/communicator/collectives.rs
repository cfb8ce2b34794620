//! The collectives whose blocks all have one size.

use tutti_schedule::Kind;
use tutti_schedule::plan::Counts;

use super::Communicator;
use crate::call::Call;
use crate::{Element, Op, Result};

/// # Collectives
impl Communicator {
    /// Replaces `data` on every rank by the element-wise reduction of all ranks' `data`.
    pub fn allreduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(Call { op, ..call::<T>(Kind::Allreduce, data.len()) }, data)
    }

    /// Writes the element-wise reduction of all ranks' `input` to `output` on every rank.
    pub fn allreduce_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.out_of_place(Call { op, ..call::<T>(Kind::Allreduce, input.len()) }, input, output)
    }

    /// Replaces the root's `data` by the reduction of all ranks' `data`. The others keep theirs.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        self.in_place(Call { op, root, ..call::<T>(Kind::Reduce, data.len()) }, data)
    }

    /// Writes the reduction of all ranks' `input` to the root's `output`. Elsewhere `output` is ignored.
    pub fn reduce_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op, root: usize) -> Result<()> {
        let call = Call { op, root, ..call::<T>(Kind::Reduce, input.len()) };
        self.out_of_place(call, input, self.only_at(root, output))
    }

    /// Runs the collective of the schedule that was last given to [`use_schedule`](Self::use_schedule),
    /// with `count` elements in each block. `op` combines the parts of a block, where it has several.
    pub fn custom_into<T: Element>(&self, input: &[T], output: &mut [T], count: usize, op: Op) -> Result<()> {
        self.out_of_place(Call { op, ..call::<T>(Kind::Custom, count) }, input, output)
    }

    /// Replaces `data` on every rank by the root's.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.in_place(Call { root, ..call::<T>(Kind::Broadcast, data.len()) }, data)
    }

    /// Writes the root's `input` to `output` on every rank. Elsewhere `input` is ignored.
    pub fn broadcast_into<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = Call { root, ..call::<T>(Kind::Broadcast, output.len()) };
        self.out_of_place(call, self.only_at(root, input), output)
    }

    /// `data` has one block for each rank. Fills in every block from the rank that it belongs to.
    pub fn allgather<T: Element>(&self, data: &mut [T]) -> Result<()> {
        self.in_place(self.call_per_rank::<T>(Kind::Allgather, data.len())?, data)
    }

    /// Writes all ranks' `input`, in rank order, to `output` on every rank.
    pub fn allgather_into<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.out_of_place(call::<T>(Kind::Allgather, input.len()), input, output)
    }

    /// `data` has one block for each rank. Replaces this rank's own block by the reduction of that
    /// block over all ranks, and returns it.
    pub fn reduce_scatter<'a, T: Element>(&self, data: &'a mut [T], op: Op) -> Result<&'a mut [T]> {
        let call = Call { op, ..self.call_per_rank::<T>(Kind::ReduceScatter, data.len())? };
        self.run_in_place(call, Counts::Even(call.count), data)
    }

    /// `input` has one block for each rank. Writes the reduction of everybody's block r to rank r's `output`.
    pub fn reduce_scatter_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.out_of_place(Call { op, ..call::<T>(Kind::ReduceScatter, output.len()) }, input, output)
    }

    /// `data` has one block for each rank. Swaps each block with the rank that it is for.
    pub fn alltoall<T: Element>(&self, data: &mut [T]) -> Result<()> {
        self.in_place(self.call_per_rank::<T>(Kind::Alltoall, data.len())?, data)
    }

    /// Sends block r of `input` to rank r, and receives block r of `output` from rank r.
    pub fn alltoall_into<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.out_of_place(self.call_per_rank::<T>(Kind::Alltoall, input.len())?, input, output)
    }

    /// The root's `data` has one block for each rank, its own filled in, and gets the others.
    /// Elsewhere `data` is the one block to send.
    pub fn gather<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.in_place(self.call_with_blocks_at::<T>(Kind::Gather, root, data.len())?, data)
    }

    /// Writes all ranks' `input`, in rank order, to the root's `output`. Elsewhere `output` is ignored.
    pub fn gather_into<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = Call { root, ..call::<T>(Kind::Gather, input.len()) };
        self.out_of_place(call, input, self.only_at(root, output))
    }

    /// The root's `data` has one block for each rank. Elsewhere `data` is one block, and receives
    /// its rank's. Returns this rank's block.
    pub fn scatter<'a, T: Element>(&self, data: &'a mut [T], root: usize) -> Result<&'a mut [T]> {
        let call = self.call_with_blocks_at::<T>(Kind::Scatter, root, data.len())?;
        self.run_in_place(call, Counts::Even(call.count), data)
    }

    /// Writes block r of the root's `input` to rank r's `output`. Elsewhere `input` is ignored.
    pub fn scatter_into<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = Call { root, ..call::<T>(Kind::Scatter, output.len()) };
        self.out_of_place(call, self.only_at(root, input), output)
    }

    /// Replaces `data` on rank r by the reduction of the `data` of ranks 0 to r, both included.
    pub fn scan<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(Call { op, ..call::<T>(Kind::Scan, data.len()) }, data)
    }

    /// Writes the reduction of the `input` of ranks 0 to r, both included, to rank r's `output`.
    pub fn scan_into<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.out_of_place(Call { op, ..call::<T>(Kind::Scan, input.len()) }, input, output)
    }

    /// Replaces `data` by that of the rank before this one, in a ring. This is [`Kind::Sendrecv`].
    pub fn shift<T: Element>(&self, data: &mut [T]) -> Result<()> {
        self.in_place(call::<T>(Kind::Sendrecv, data.len()), data)
    }

    /// Writes the `input` of the rank before this one, in a ring, to `output`.
    pub fn shift_into<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.out_of_place(call::<T>(Kind::Sendrecv, input.len()), input, output)
    }

    /// Returns when every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.out_of_place::<u8>(call::<u8>(Kind::Barrier, 0), &[], &mut [])
    }
}

#[inline]
fn call<T: Element>(kind: Kind, count: usize) -> Call {
    Call::new(kind, T::DTYPE, count)
}

impl Communicator {
    #[inline]
    fn in_place<T: Element>(&self, call: Call, data: &mut [T]) -> Result<()> {
        self.run_in_place(call, Counts::Even(call.count), data).map(drop)
    }

    #[inline]
    fn out_of_place<T: Element>(&self, call: Call, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_into(call, Counts::Even(call.count), input, output)
    }

    /// The buffer on the root, and an empty one elsewhere.
    #[inline]
    pub(super) fn only_at<B: Default>(&self, root: usize, buffer: B) -> B {
        if self.rank() == root { buffer } else { B::default() }
    }

    /// The call for a buffer of `len` elements that has one block for each rank.
    #[inline]
    fn call_per_rank<T: Element>(&self, kind: Kind, len: usize) -> Result<Call> {
        let ranks = self.size();
        if !len.is_multiple_of(ranks) {
            let problem = format!(
                "{kind} cannot cut {len} elements into {ranks} equal blocks; {kind}v takes uneven ones"
            );
            return Err(self.refuse(problem));
        }
        Ok(call::<T>(kind, len / ranks))
    }

    fn call_with_blocks_at<T: Element>(&self, kind: Kind, root: usize, len: usize) -> Result<Call> {
        let call =
            if self.rank() == root { self.call_per_rank::<T>(kind, len)? } else { call::<T>(kind, len) };
        Ok(Call { root, ..call })
    }
}
