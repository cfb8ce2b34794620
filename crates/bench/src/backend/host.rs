//! Tutti and MPI on host memory.

use std::ops::DerefMut;

use tutti_ccl::{Communicator, Kind};
use tutti_vendor::mpi::Mpi;

use super::Contender;
use crate::Result;
use crate::config::Case;
use crate::data::Number;

type Buffer<'a, T> = Box<dyn DerefMut<Target = [T]> + 'a>;

struct OnHost<'a, T, Call> {
    input: Buffer<'a, T>,
    output: Buffer<'a, T>,
    call: Call,
    /// Asked for the route.
    comm: Option<&'a Communicator>,
}

impl<T, Call: FnMut(&[T], &mut [T]) -> Result<()>> Contender<T> for OnHost<'_, T, Call> {
    fn fill(&mut self, write: &mut dyn FnMut(&mut [T], &mut [T])) -> Result<()> {
        write(&mut self.input, &mut self.output);
        Ok(())
    }

    fn output(&mut self) -> Result<&mut [T]> {
        Ok(&mut self.output)
    }

    fn run(&mut self, calls: usize) -> Result<()> {
        let (input, output): (&[T], &mut [T]) = (&self.input, &mut self.output);
        (0..calls).try_for_each(|_| (self.call)(input, output))
    }

    fn route(&self) -> (String, &'static str) {
        self.comm
            .and_then(Communicator::last_route)
            .map_or(("default".into(), ""), |route| (route.algorithm, route.transfer))
    }
}

fn ordinary<'a, T: Number>(len: usize) -> Buffer<'a, T> {
    Box::new(vec![T::zeroed(); len])
}

pub(super) fn tutti<'a, T: Number>(
    comm: &'a Communicator,
    case: Case,
    shared: bool,
    has_algo: bool,
) -> Result<Box<dyn Contender<T> + 'a>> {
    let alloc =
        |len| -> Result<Buffer<T>> { Ok(if shared { Box::new(comm.alloc(len)?) } else { ordinary(len) }) };
    let (op, root, (rank, size)) = (case.op, case.collective.root(), (comm.rank(), comm.size()));
    // Only the collective form of sendrecv has a schedule.
    let tagged = case.kind() == Kind::Sendrecv && !has_algo;
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let call = move |input: &[T], output: &mut [T]| {
        Ok(match case.kind() {
            Kind::Allreduce => comm.allreduce_into(input, output, op),
            Kind::Reduce => comm.reduce_into(input, output, op, root),
            Kind::Broadcast => comm.broadcast(output, root),
            Kind::Allgather => comm.allgather_into(input, output),
            Kind::ReduceScatter => comm.reduce_scatter_into(input, output, op),
            Kind::Alltoall => comm.alltoall_into(input, output),
            Kind::Gather => comm.gather_into(input, output, root),
            Kind::Scatter => comm.scatter_into(input, output, root),
            Kind::Sendrecv if tagged => comm.sendrecv(input, next, output, previous, 0).map(drop),
            Kind::Sendrecv => comm.shift_into(input, output),
            Kind::Scan => comm.scan_into(input, output, op),
            Kind::Barrier => comm.barrier(),
            Kind::Custom => comm.custom_into(input, output, case.count, op),
        }?)
    };
    let (input, output) = case.lengths(rank);
    Ok(Box::new(OnHost {
        input: alloc(input)?,
        output: alloc(output)?,
        call,
        comm: (!tagged).then_some(comm),
    }))
}

pub(super) fn mpi<'a, T: Number>(
    mpi: &'a Mpi,
    case: Case,
    shared: bool,
) -> Result<Box<dyn Contender<T> + 'a>> {
    let alloc =
        |len| -> Result<Buffer<T>> { Ok(if shared { Box::new(mpi.alloc(len)?) } else { ordinary(len) }) };
    let prepared = mpi.prepare(case.kind(), case.count, case.op, case.collective.root())?;
    let call = move |input: &[T], output: &mut [T]| Ok(prepared.call(input, output)?);
    let (input, output) = case.lengths(mpi.rank());
    Ok(Box::new(OnHost { input: alloc(input)?, output: alloc(output)?, call, comm: None }))
}
