//! Buffers in host memory, and Tutti's calls on them.

use std::ops::DerefMut;

use bytemuck::{cast_slice, cast_slice_mut};
use tutti_ccl::offload::{Call, Offload};
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{Communicator, Element, Kind, Route, with_element};

use super::{Contender, Engine};
use crate::case::{Layout, Round};
use crate::{Case, Error, Result};

pub(super) type Buffer<'a, T> = Box<dyn DerefMut<Target = [T]> + 'a>;

pub(super) struct OnHost<'a, T, Call> {
    pub layout: Layout,
    pub buffers: [Buffer<'a, T>; 2],
    pub call: Call,
    /// Asked for the route.
    pub comm: Option<&'a Communicator>,
}

impl<T: Element, Call: FnMut(&[T], &mut [T]) -> Result<()>> Contender for OnHost<'_, T, Call> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn write(&mut self, buffer: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        cast_slice_mut(&mut self.buffers[buffer])[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, offset: usize, len: usize) -> Result<&[u8]> {
        Ok(&cast_slice(&self.buffers[1])[offset..][..len])
    }

    fn engine(&mut self) -> &mut dyn Engine {
        self
    }
}

impl<T, Call: FnMut(&[T], &mut [T]) -> Result<()>> Engine for OnHost<'_, T, Call> {
    fn start(&mut self, calls: usize) -> Result<()> {
        let [input, output] = &mut self.buffers;
        let (input, output): (&[T], &mut [T]) = (input, output);
        (0..calls).try_for_each(|_| (self.call)(input, output))
    }

    fn route(&self) -> Option<Route> {
        self.comm?.last_route()
    }
}

/// The two buffers, from a library's own allocator if one is given.
pub(super) fn buffers<'a, T: Element>(
    layout: Layout,
    own: Option<impl Fn(usize) -> Result<Buffer<'a, T>>>,
) -> Result<[Buffer<'a, T>; 2]> {
    let [input, output] = layout.lengths.map(|bytes| match (&own, bytes / size_of::<T>()) {
        (Some(alloc), len) => alloc(len),
        (None, len) => match bytemuck::try_zeroed_vec(len) {
            Ok(memory) => Ok(Box::new(memory) as Buffer<T>),
            Err(()) => Err(Error::Usage(format!("there is no memory for a buffer of {bytes} bytes"))),
        },
    });
    Ok([input?, output?])
}

pub(super) fn tutti<'a>(
    comm: &'a Communicator,
    case: &'a Case,
    layout: Layout,
    is_shared: bool,
    has_algo: bool,
) -> Result<Box<dyn Contender + 'a>> {
    // Only the collective form of sendrecv has a schedule, or works in place.
    let collective = case
        .collective()
        .filter(|collective| collective.kind() != Kind::Sendrecv || has_algo || case.in_place);
    with_element!(case.dtype, T => {
        let buffers = buffers::<T>(layout, is_shared.then_some(|len| Ok(Box::new(comm.alloc(len)?) as Buffer<T>)))?;
        Ok(match collective {
            Some(collective) => Box::new(OnHost { layout, buffers, call: call(comm, case, collective), comm: Some(comm) }),
            None => Box::new(OnHost { layout, buffers, call: messages(comm, case), comm: None }),
        })
    })
}

fn call<T: Element>(
    comm: &Communicator,
    case: &Case,
    collective: Collective,
) -> impl FnMut(&[T], &mut [T]) -> Result<()> {
    let (&Case { op, count, in_place, .. }, kind, root) = (case, collective.kind(), collective.root());
    move |input, output| {
        Ok(match (kind, in_place) {
            (Kind::Allreduce, false) => comm.allreduce_into(input, output, op),
            (Kind::Allreduce, true) => comm.allreduce(output, op),
            (Kind::Reduce, false) => comm.reduce_into(input, output, op, root),
            (Kind::Reduce, true) => comm.reduce(output, op, root),
            (Kind::Broadcast, false) => comm.broadcast_into(input, output, root),
            (Kind::Broadcast, true) => comm.broadcast(output, root),
            (Kind::Allgather, false) => comm.allgather_into(input, output),
            (Kind::Allgather, true) => comm.allgather(output),
            (Kind::ReduceScatter, false) => comm.reduce_scatter_into(input, output, op),
            (Kind::ReduceScatter, true) => comm.reduce_scatter(output, op).map(drop),
            (Kind::Alltoall, false) => comm.alltoall_into(input, output),
            (Kind::Alltoall, true) => comm.alltoall(output),
            (Kind::Gather, false) => comm.gather_into(input, output, root),
            (Kind::Gather, true) => comm.gather(output, root),
            (Kind::Scatter, false) => comm.scatter_into(input, output, root),
            (Kind::Scatter, true) => comm.scatter(output, root).map(drop),
            (Kind::Sendrecv, false) => comm.shift_into(input, output),
            (Kind::Sendrecv, true) => comm.shift(output),
            (Kind::Scan, false) => comm.scan_into(input, output, op),
            (Kind::Scan, true) => comm.scan(output, op),
            (Kind::Barrier, _) => comm.barrier(),
            (Kind::Custom, _) => comm.custom_into(input, output, count, op),
        }?)
    }
}

/// Tagged messages or, where a rank has several peers on one side, an uneven alltoall.
fn messages<T: Element>(comm: &Communicator, case: &Case) -> impl FnMut(&[T], &mut [T]) -> Result<()> {
    let rounds: Vec<Round> = case.rounds(comm.rank()).unwrap_or_default();
    let alltoall = case.fans_out().then(|| case.as_alltoalls(comm.size()).remove(0));
    move |input, output| {
        if let Some(counts) = alltoall.as_deref().map(Counts::Uneven) {
            return Ok(Offload(comm).run(
                &Call::with_counts(Kind::Alltoall, T::DTYPE, counts),
                counts,
                input,
                output,
            )?);
        }
        rounds.iter().try_for_each(|[to, from]| {
            Ok(match (to.first(), from.first()) {
                (Some(&to), Some(&from)) => comm.sendrecv(input, to, output, from, 0).map(drop),
                (Some(&to), None) => comm.send(input, to, 0),
                (None, Some(&from)) => comm.recv(output, from, 0).map(drop),
                (None, None) => Ok(()),
            }?)
        })
    }
}
