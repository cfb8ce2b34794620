//! The collectives whose blocks differ in size.

use tutti_schedule::Kind;
use tutti_schedule::plan::Counts;

use super::Communicator;
use crate::call::{Call, Form};
use crate::{DType, Element, Error, Op, Result};

/// # Uneven collectives
///
/// `counts[r]` is the number of elements in rank r's block, and blocks follow each other without
/// gaps. Except in `alltoallv`, all ranks pass the same `counts`.
impl Communicator {
    /// [`allgather`](Self::allgather) with uneven blocks.
    pub fn allgatherv<T: Element>(&self, data: &mut [T], counts: &[usize]) -> Result<()> {
        self.run_in_place(self.uneven::<T>(Kind::Allgather, counts)?, Counts::Uneven(counts), data).map(drop)
    }

    /// [`allgather_into`](Self::allgather_into) with uneven blocks.
    pub fn allgatherv_into<T: Element>(&self, input: &[T], output: &mut [T], counts: &[usize]) -> Result<()> {
        self.run_into(self.uneven::<T>(Kind::Allgather, counts)?, Counts::Uneven(counts), input, output)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) with uneven blocks.
    pub fn reduce_scatterv<'a, T: Element>(
        &self,
        data: &'a mut [T],
        counts: &[usize],
        op: Op,
    ) -> Result<&'a mut [T]> {
        self.run_in_place(
            Call { op, ..self.uneven::<T>(Kind::ReduceScatter, counts)? },
            Counts::Uneven(counts),
            data,
        )
    }

    /// [`reduce_scatter_into`](Self::reduce_scatter_into) with uneven blocks.
    pub fn reduce_scatterv_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        let call = Call { op, ..self.uneven::<T>(Kind::ReduceScatter, counts)? };
        self.run_into(call, Counts::Uneven(counts), input, output)
    }

    /// [`gather`](Self::gather) with uneven blocks.
    pub fn gatherv<T: Element>(&self, data: &mut [T], counts: &[usize], root: usize) -> Result<()> {
        let call = Call { root, ..self.uneven::<T>(Kind::Gather, counts)? };
        self.run_in_place(call, Counts::Uneven(counts), data).map(drop)
    }

    /// [`gather_into`](Self::gather_into) with uneven blocks.
    pub fn gatherv_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..self.uneven::<T>(Kind::Gather, counts)? };
        self.run_into(call, Counts::Uneven(counts), input, self.only_at(root, output))
    }

    /// [`scatter`](Self::scatter) with uneven blocks.
    pub fn scatterv<'a, T: Element>(
        &self,
        data: &'a mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<&'a mut [T]> {
        self.run_in_place(
            Call { root, ..self.uneven::<T>(Kind::Scatter, counts)? },
            Counts::Uneven(counts),
            data,
        )
    }

    /// [`scatter_into`](Self::scatter_into) with uneven blocks.
    pub fn scatterv_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..self.uneven::<T>(Kind::Scatter, counts)? };
        self.run_into(call, Counts::Uneven(counts), self.only_at(root, input), output)
    }

    /// Swaps `counts[r]` elements with each rank r, which must name the same number for this rank.
    pub fn alltoallv<T: Element>(&self, data: &mut [T], counts: &[usize]) -> Result<()> {
        let (call, matrix) = self.agree_on_counts::<T>(counts, counts)?;
        self.run_in_place(call, Counts::Uneven(&matrix), data).map(drop)
    }

    /// Sends `send_counts[r]` elements to each rank r, and receives `recv_counts[r]` from it. If only
    /// the senders know, an [`alltoall`](Self::alltoall) of the counts tells the receivers.
    pub fn alltoallv_into<T: Element>(
        &self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        recv_counts: &[usize],
    ) -> Result<()> {
        let (call, matrix) = self.agree_on_counts::<T>(send_counts, recv_counts)?;
        self.run_into(call, Counts::Uneven(&matrix), input, output)
    }
}

fn uneven_call<T: Element>(kind: Kind, counts: &[usize]) -> Call {
    Call::with_counts(kind, T::DTYPE, Counts::Uneven(counts))
}

impl Communicator {
    pub(crate) fn uneven<T: Element>(&self, kind: Kind, counts: &[usize]) -> Result<Call> {
        if counts.len() != self.size() {
            let (ranks, given) = (self.size(), counts.len());
            return Err(
                self.refuse(format!("{kind}v needs a count for each of the {ranks} ranks, not {given}"))
            );
        }
        Ok(uneven_call::<T>(kind, counts))
    }

    /// Gives every rank the counts of all pairs, by block id, once senders and receivers agree on them.
    pub(crate) fn agree_on_counts<T: Element>(
        &self,
        send: &[usize],
        recv: &[usize],
    ) -> Result<(Call, Counted<'_>)> {
        self.uneven::<T>(Kind::Alltoall, send)?;
        self.uneven::<T>(Kind::Alltoall, recv)?;
        let n = self.size();
        let mut table = self.count_table.borrow_mut();
        table.resize(2 * n * n, 0);
        table[2 * n * self.rank()..][..n].copy_from_slice(send);
        table[2 * n * self.rank() + n..][..n].copy_from_slice(recv);
        let call = Call { form: Form::AlltoallvCounts, ..Call::new(Kind::Allgather, DType::U64, 2 * n) };
        self.run_in_place(call, Counts::Even(2 * n), bytemuck::cast_slice_mut::<usize, u64>(&mut table))?;

        let (sent, expected) = (|from, to| table[2 * n * from + to], |from, to| table[2 * n * to + n + from]);
        let mut pairs = (0..n).flat_map(|from| (0..n).map(move |to| (from, to)));
        if let Some((from, to)) = pairs.find(|&(from, to)| sent(from, to) != expected(from, to)) {
            let calls = [
                format!("alltoallv sending {} elements to rank {to}", sent(from, to)),
                format!("alltoallv expecting {} from rank {from}", expected(from, to)),
            ];
            let sequence = self.calls_made();
            return Err(self.group().fail(Error::Mismatch { sequence, ranks: [from, to], calls }));
        }
        (0..n).for_each(|from| table.copy_within(2 * n * from..2 * n * from + n, n * from));
        table.truncate(n * n);
        Ok((uneven_call::<T>(Kind::Alltoall, &table), table))
    }
}

type Counted<'a> = std::cell::RefMut<'a, Vec<usize>>;
