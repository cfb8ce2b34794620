//! The collectives and messages, blocking or not.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
use tutti_ccl::{DType, Direction, Kind, Message, Op};
use tutti_dynamic::{Item, Keep, OnGpu, Operation, Region, Shares, Side, Transfer};

use crate::array::{Array, Loan};
use crate::errors::{invalid, named};
use crate::rank::Rank;
use crate::request::{Request, arrival};

/// An argument whose conversion fails only once the call can tell the other ranks.
pub struct Checked<T>(PyResult<T>);

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Checked<T> {
    type Error = std::convert::Infallible;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> Result<Self, Self::Error> {
        Ok(Self(object.extract::<T>().map_err(Into::into)))
    }
}

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Counts = Option<Checked<Vec<usize>>>;

/// The arrays of one call, which must be of one type and in one place.
struct Arrays {
    stream: Option<usize>,
    first: Option<(Item, Option<usize>)>,
    loans: SmallVec<[Loan; 2]>,
}

/// As a Python object, so that a thread without the GIL leaves its release to one that has it.
#[pyclass(frozen)]
struct Lease {
    _loans: SmallVec<[Loan; 2]>,
}

impl Arrays {
    #[inline]
    fn region(&mut self, object: Object, is_written: bool) -> PyResult<Region> {
        let Array { item, region, device, is_writable, loan } =
            Array::borrow(object, self.stream.unwrap_or(0))?;
        if is_written && !is_writable {
            return Err(invalid(
                "the array is read-only, but this call writes to it; pass a writable one, or one as `out`",
            ));
        }
        let first = *self.first.get_or_insert((item, device));
        if first != (item, device) {
            let [one, other] = [first, (item, device)].map(|(item, device)| {
                device.map_or(format!("{item} on the CPU"), |gpu| format!("{item} on GPU {gpu}"))
            });
            return Err(invalid(format_args!(
                "the arrays of a call must be alike, but one has {one} and another {other}"
            )));
        }
        self.loans.push(loan);
        Ok(region)
    }

    #[inline]
    fn side(&mut self, object: Object, is_written: bool) -> PyResult<Side> {
        if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
            return object
                .try_iter()?
                .map(|block| self.region(&block?, is_written))
                .collect::<PyResult<_>>()
                .map(Side::Blocks);
        }
        Ok(Side::Flat(if object.is_none() { Region::default() } else { self.region(object, is_written)? }))
    }

    fn item(&self) -> Item {
        self.first.map_or(Item::Number(DType::U8), |(item, _)| item)
    }

    fn gpu(&self) -> Option<OnGpu> {
        let device = self.first?.1?;
        Some(OnGpu {
            device: Some(device),
            stream: self.stream.unwrap_or(0),
            synchronize: self.stream.is_none(),
        })
    }

    fn transfer(
        &mut self,
        direction: Direction,
        object: Object,
        peer: usize,
        tag: u32,
    ) -> PyResult<Transfer> {
        let region = self.region(object, direction == Direction::In)?;
        Ok(Transfer { direction, peer, tag, item: self.item(), region, must_fill: false, gpu: self.gpu() })
    }

    fn keep(self, py: Python) -> PyResult<Keep> {
        Ok(Box::new(Py::new(py, Lease { _loans: self.loans })?))
    }
}

/// A call's arguments apart from its arrays.
struct Terms<'a> {
    op: Option<Checked<&'a str>>,
    root: Checked<usize>,
    shares: PyResult<Shares>,
}

const PLAIN: Terms = Terms { op: None, root: ZERO, shares: Ok(Shares::Inferred) };
const ZERO: Checked<usize> = Checked(Ok(0));

fn listed(counts: Counts) -> PyResult<Shares> {
    counts.map_or(Ok(Shares::Inferred), |counts| counts.0.map(Shares::Listed))
}

/// The calls of a communicator, in one manner: blocking or not, and on one CUDA stream or none.
#[pyclass(frozen, subclass, generic, module = "tutti_ccl")]
pub struct Calls {
    pub rank: Arc<Rank>,
    stream: Option<usize>,
    is_blocking: bool,
}

impl Calls {
    pub fn new(rank: Arc<Rank>) -> Self {
        Self { rank, stream: None, is_blocking: true }
    }

    fn arrays(&self) -> Arrays {
        Arrays { stream: self.stream, first: None, loans: SmallVec::new() }
    }

    #[inline]
    fn collective(
        &self,
        kind: Kind,
        data: Object,
        out: Option<Object>,
        terms: Terms,
    ) -> PyResult<Option<Request>> {
        let (py, mut arrays) = (data.py(), self.arrays());
        let describe = || {
            let op = terms.op.map_or(Ok(Op::Sum), |op| {
                op.0.and_then(|name| name.parse().or_else(|_| named("operator", name)))
            })?;
            let (input, output) =
                (arrays.side(data, out.is_none())?, out.map(|out| arrays.side(out, true)).transpose()?);
            if arrays.first.is_none() && kind != Kind::Barrier {
                return Err(invalid(format_args!("{kind} needs an array")));
            }
            let (root, shares) = (terms.root.0?, terms.shares?);
            Ok(Operation { kind, item: arrays.item(), op, root, input, output, shares, gpu: arrays.gpu() })
        };
        let operation = describe().map_err(|problem| self.rank.refuse(py, problem))?;
        if self.is_blocking {
            // SAFETY: the arrays are on loan until this returns. With a stream, the caller keeps them in its order.
            return self.rank.with(py, |endpoint| unsafe { endpoint.run(&operation) }).map(|()| None);
        }
        let keep = arrays.keep(py)?;
        // SAFETY: `keep` has the loans.
        self.rank
            .with(py, |endpoint| unsafe { endpoint.start(operation, keep) })
            .map(|pending| Some(Request::new(pending)))
    }

    fn message<'py>(
        &self,
        direction: Direction,
        data: Object<'_, 'py>,
        peer: PyResult<usize>,
        tag: Option<Checked<u32>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut arrays) = (data.py(), self.arrays());
        let describe = || arrays.transfer(direction, data, peer?, tag.map_or(Ok(0), |tag| tag.0)?);
        let transfer = describe().map_err(|problem| self.rank.refuse(py, problem))?;
        if self.is_blocking {
            // SAFETY: the array is on loan until this returns.
            let arrived = self.rank.with(py, |endpoint| unsafe { endpoint.transfer([transfer]) })?;
            return arrival(arrived).into_pyobject(py);
        }
        let keep = arrays.keep(py)?;
        // SAFETY: `keep` has the loan.
        let pending = self.rank.with(py, |endpoint| unsafe { endpoint.start_transfer(transfer, keep) })?;
        Ok(Bound::new(py, Request::new(pending))?.into_any())
    }

    /// A send and a receive at once.
    pub fn exchange(
        &self,
        [data, buffer]: [Object; 2],
        peers: [Checked<usize>; 2],
        tag: Option<Checked<u32>>,
    ) -> PyResult<Option<(usize, usize)>> {
        let (py, [mut outgoing, mut incoming], [to, source]) =
            (data.py(), [self.arrays(), self.arrays()], peers);
        let describe = || {
            let tag = tag.map_or(Ok(0), |tag| tag.0)?;
            let both = [
                outgoing.transfer(Direction::Out, data, to.0?, tag)?,
                incoming.transfer(Direction::In, buffer, source.0?, tag)?,
            ];
            let [sent, received] = both.map(|one| {
                one.region.address..one.region.address + (one.region.len * one.item.bytes()) as u64
            });
            let is_apart = sent.start.max(received.start) >= sent.end.min(received.end);
            is_apart.then_some(both).ok_or_else(|| invalid("the two arrays of sendrecv overlap"))
        };
        let both = describe().map_err(|problem| self.rank.refuse(py, problem))?;
        // SAFETY: the arrays are on loan until this returns.
        self.rank.with(py, |endpoint| unsafe { endpoint.transfer(both) }).map(arrival)
    }
}

type Started = PyResult<Option<Request>>;

#[pymethods]
impl Calls {
    /// The same calls, which go on in the background and return a `Request`.
    #[getter]
    fn nonblocking(&self) -> Self {
        Self { rank: self.rank.clone(), stream: self.stream, is_blocking: false }
    }

    /// The same calls, which for CUDA memory are enqueued on this stream and do not wait for the GPU.
    fn on_stream(&self, stream: usize) -> Self {
        Self { rank: self.rank.clone(), stream: Some(stream), is_blocking: self.is_blocking }
    }

    /// Gives every rank the element-wise reduction of all ranks' data.
    #[pyo3(signature = (data, op = None, *, out = None), text_signature = "($self, data, op='sum', *, out=None)")]
    fn allreduce(&self, data: Object, op: Option<Checked<&str>>, out: Option<Object>) -> Started {
        self.collective(Kind::Allreduce, data, out, Terms { op, ..PLAIN })
    }

    /// Gives the root the element-wise reduction of all ranks' data.
    #[pyo3(signature = (data, op = None, root = ZERO, *, out = None), text_signature = "($self, data, op='sum', root=0, *, out=None)")]
    fn reduce(
        &self,
        data: Object,
        op: Option<Checked<&str>>,
        root: Checked<usize>,
        out: Option<Object>,
    ) -> Started {
        self.collective(Kind::Reduce, data, out, Terms { op, root, ..PLAIN })
    }

    /// Gives every rank the root's data.
    #[pyo3(signature = (data, root = ZERO, *, out = None), text_signature = "($self, data, root=0, *, out=None)")]
    fn broadcast(&self, data: Object, root: Checked<usize>, out: Option<Object>) -> Started {
        self.collective(Kind::Broadcast, data, out, Terms { root, ..PLAIN })
    }

    /// Gives every rank the blocks of all, in rank order.
    #[pyo3(signature = (data, *, out = None, counts = None))]
    fn allgather(&self, data: Object, out: Option<Object>, counts: Counts) -> Started {
        self.collective(Kind::Allgather, data, out, Terms { shares: listed(counts), ..PLAIN })
    }

    /// Gives rank r the reduction of everybody's block r.
    #[pyo3(signature = (data, op = None, *, out = None, counts = None), text_signature = "($self, data, op='sum', *, out=None, counts=None)")]
    fn reduce_scatter(
        &self,
        data: Object,
        op: Option<Checked<&str>>,
        out: Option<Object>,
        counts: Counts,
    ) -> Started {
        self.collective(Kind::ReduceScatter, data, out, Terms { op, shares: listed(counts), ..PLAIN })
    }

    /// Gives rank r everybody's block r, in rank order.
    #[pyo3(signature = (data, *, out = None, counts = None, out_counts = None))]
    fn alltoall(&self, data: Object, out: Option<Object>, counts: Counts, out_counts: Counts) -> Started {
        let shares = match out_counts {
            None if out.is_none() || counts.is_none() => listed(counts),
            _ => {
                let [send, recv] =
                    [counts, out_counts].map(|counts| counts.map(|counts| counts.0).transpose());
                send.and_then(|send| Ok(Shares::Pairwise([send, recv?])))
            }
        };
        self.collective(Kind::Alltoall, data, out, Terms { shares, ..PLAIN })
    }

    /// Gives the root the blocks of all, in rank order.
    #[pyo3(signature = (data, root = ZERO, *, out = None, counts = None), text_signature = "($self, data, root=0, *, out=None, counts=None)")]
    fn gather(&self, data: Object, root: Checked<usize>, out: Option<Object>, counts: Counts) -> Started {
        self.collective(Kind::Gather, data, out, Terms { root, shares: listed(counts), ..PLAIN })
    }

    /// Gives rank r the root's block r.
    #[pyo3(signature = (data, root = ZERO, *, out = None, counts = None), text_signature = "($self, data, root=0, *, out=None, counts=None)")]
    fn scatter(&self, data: Object, root: Checked<usize>, out: Option<Object>, counts: Counts) -> Started {
        self.collective(Kind::Scatter, data, out, Terms { root, shares: listed(counts), ..PLAIN })
    }

    /// Gives rank r the reduction of the data of ranks 0 to r.
    #[pyo3(signature = (data, op = None, *, out = None), text_signature = "($self, data, op='sum', *, out=None)")]
    fn scan(&self, data: Object, op: Option<Checked<&str>>, out: Option<Object>) -> Started {
        self.collective(Kind::Scan, data, out, Terms { op, ..PLAIN })
    }

    /// Gives every rank the data of the one before it, in a ring.
    #[pyo3(signature = (data, *, out = None))]
    fn shift(&self, data: Object, out: Option<Object>) -> Started {
        self.collective(Kind::Sendrecv, data, out, PLAIN)
    }

    /// Runs the collective of the schedule that was last given to `use_schedule`, with `count` elements in each block.
    #[pyo3(signature = (data, count, op = None, *, out), text_signature = "($self, data, count, op='sum', *, out)")]
    fn custom(&self, data: Object, count: Checked<usize>, op: Option<Checked<&str>>, out: Object) -> Started {
        self.collective(
            Kind::Custom,
            data,
            Some(out),
            Terms { op, shares: count.0.map(Shares::Each), ..PLAIN },
        )
    }

    /// Ends when every rank has called it.
    fn barrier(&self, py: Python) -> Started {
        self.collective(Kind::Barrier, &py.None().into_bound(py), None, PLAIN)
    }

    /// Sends an array to a rank.
    #[pyo3(signature = (data, to, tag = None), text_signature = "($self, data, to, tag=0)")]
    fn send<'py>(
        &self,
        data: Object<'_, 'py>,
        to: Checked<usize>,
        tag: Option<Checked<u32>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.message(Direction::Out, data, to.0, tag)
    }

    /// Receives from a rank, or from any. The result is that rank and the number of elements.
    #[pyo3(signature = (buffer, source = None, tag = None), text_signature = "($self, buffer, source=None, tag=0)")]
    fn recv<'py>(
        &self,
        buffer: Object<'_, 'py>,
        source: Option<Checked<usize>>,
        tag: Option<Checked<u32>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.message(Direction::In, buffer, source.map_or(Ok(Message::ANY_RANK), |source| source.0), tag)
    }
}
