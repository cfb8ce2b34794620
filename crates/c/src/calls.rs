//! The collectives and messages.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use tutti_ccl::schedule::{Collective, plan};
use tutti_ccl::{DType, Direction, Kind, Op, RawBuffers, RawCall};
use tutti_dynamic::{Endpoint, Error, Item, OnGpu, Operation, Region, Result, Shares, Side, Transfer};

use crate::comm::{tuttiComm, tuttiComm_t, with};
use crate::group;
use crate::result::tuttiResult_t;
use crate::types::{HOST, dtype, index, operator, tuttiDataType_t, tuttiRedOp_t, tuttiStream_t};

/// The elements in the blocks.
#[derive(Clone, Copy)]
enum Counts {
    Each(usize),
    /// One for each rank.
    Listed(*const usize),
    /// Those to each rank, and those from it.
    Pairwise([*const usize; 2]),
}

#[derive(Clone, Copy)]
struct Arguments {
    kind: Kind,
    buffers: [*const c_void; 2],
    counts: Counts,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    root: c_int,
}

/// NULL has no elements, so a call that needs some there is refused.
#[inline]
fn region(buffer: *const c_void, len: usize) -> Region {
    Region { address: buffer.expose_provenance() as u64, len: if buffer.is_null() { 0 } else { len } }
}

/// The GPU that all of these buffers are on.
fn on_gpu(stream: tuttiStream_t, regions: impl Iterator<Item = Region>) -> Result<OnGpu> {
    let hint = |error| Error::invalid(format!("{error}; for host memory, pass TUTTI_HOST as the stream"));
    let devices = regions
        .filter(|region| region.len > 0)
        .map(|region| tutti_cuda::device_holding(region.address).map_err(hint));
    match devices.collect::<Result<Vec<_>>>()?[..] {
        [one, other] if one != other => {
            Err(Error::invalid(format!("the buffers are on GPUs {one} and {other}")))
        }
        ref devices => Ok(OnGpu {
            device: devices.first().copied(),
            stream: stream.expose_provenance(),
            synchronize: false,
        }),
    }
}

impl Arguments {
    #[inline(always)]
    fn new(
        kind: Kind,
        buffers: [*const c_void; 2],
        counts: Counts,
        datatype: MaybeUninit<tuttiDataType_t>,
    ) -> Self {
        Self { kind, buffers, counts, datatype, op: MaybeUninit::new(tuttiRedOp_t::tuttiSum), root: 0 }
    }

    /// # Safety
    /// The type and the operator must be initialized ints.
    #[inline(always)]
    unsafe fn terms(&self) -> Result<(DType, Op, usize)> {
        // SAFETY: the caller's promise.
        unsafe { Ok((dtype(self.datatype)?, operator(self.op)?, index("root", self.root)?)) }
    }

    /// The elements in the input and the output, from those in the rank's own block and in all blocks.
    #[inline(always)]
    fn lens(&self, own: usize, all: usize) -> [usize; 2] {
        match self.kind {
            Kind::Allgather | Kind::Gather => [own, all],
            Kind::ReduceScatter | Kind::Scatter => [all, own],
            Kind::Alltoall => [all, all],
            _ => [own, own],
        }
    }

    /// # Safety
    /// A list of counts must be null, or have one for each rank.
    unsafe fn describe(self, endpoint: &Endpoint, stream: tuttiStream_t) -> Result<Operation> {
        let (kind, rank, ranks) = (self.kind, endpoint.comm().rank(), endpoint.comm().size());
        // SAFETY: C has passed ints.
        let (dtype, op, root) = unsafe { self.terms() }?;
        let item = Item::Number(dtype);
        let list = |counts: *const usize| match counts.is_null() {
            true => Err(Error::invalid("a list of counts is NULL".into())),
            // SAFETY: the caller's promise.
            false => Ok(unsafe { std::slice::from_raw_parts(counts, ranks) }.to_vec()),
        };
        let total = |counts: &[usize]| counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        let (lens, shares) = match self.counts {
            Counts::Each(count) => (self.lens(count, count.saturating_mul(ranks)), Shares::Each(count)),
            Counts::Listed(counts) => list(counts)
                .map(|counts| (self.lens(counts[rank], total(&counts)), Shares::Listed(counts)))?,
            Counts::Pairwise([send, recv]) => {
                let (send, recv) = (list(send)?, list(recv)?);
                ([total(&send), total(&recv)], Shares::Pairwise([Some(send), Some(recv)]))
            }
        };
        let (input, output) = (region(self.buffers[0], lens[0]), region(self.buffers[1], lens[1]));
        let locate = || {
            let collective = Collective::rooted(kind, ranks, root)?;
            let sides = [(input, collective.input_blocks(rank)), (output, collective.output_blocks(rank))];
            on_gpu(stream, sides.into_iter().filter_map(|(region, blocks)| (blocks > 0).then_some(region)))
        };
        let gpu = (stream.addr() != HOST).then(locate).transpose()?;
        Ok(Operation {
            kind,
            item,
            op,
            root,
            input: Side::Flat(input),
            output: Some(Side::Flat(output)),
            shares,
            gpu,
        })
    }

    /// # Safety
    /// The pointers must be as the header's preamble says.
    #[inline(always)]
    unsafe fn run(self, comm: tuttiComm_t, stream: tuttiStream_t) -> tuttiResult_t {
        let (Counts::Each(count), HOST, false) = (self.counts, stream.addr(), group::is_open()) else {
            // SAFETY: the caller's promise.
            return unsafe { self.run_as_operation(comm, stream) };
        };
        // SAFETY: the caller's promise.
        unsafe {
            // Building an operation would take as long as a small call does.
            with(comm, |tuttiComm { endpoint, .. }| {
                let (comm, (dtype, op, root)) =
                    (endpoint.comm(), self.terms().map_err(|error| group::refuse(endpoint, error))?);
                let lens = self.lens(count, count.saturating_mul(comm.size()));
                let raw = |Region { address, len }| (address, len);
                let buffers = [raw(region(self.buffers[0], lens[0])), raw(region(self.buffers[1], lens[1]))];
                let call = RawCall { kind: self.kind, dtype, op, root, counts: plan::Counts::Even(count) };
                Ok(comm.run_raw(call, RawBuffers::Apart(buffers))?)
            })
        }
    }

    #[inline(never)]
    unsafe fn run_as_operation(self, comm: tuttiComm_t, stream: tuttiStream_t) -> tuttiResult_t {
        // SAFETY: the caller's promise, which lasts until a group ends.
        unsafe {
            with(comm, |tuttiComm { endpoint, .. }| {
                let operation =
                    self.describe(endpoint, stream).map_err(|error| group::refuse(endpoint, error))?;
                if group::is_open() {
                    return endpoint.start(operation, Box::new(())).map(|pending| group::add(pending));
                }
                endpoint.run(&operation)
            })
        }
    }
}

/// # Safety
/// The pointers must be as the header's preamble says.
unsafe fn message(
    (direction, peer): (Direction, c_int),
    (buffer, count): (*const c_void, usize),
    datatype: MaybeUninit<tuttiDataType_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let describe = || {
        if buffer.is_null() && count > 0 {
            return Err(Error::invalid(format!("the buffer of a {direction} is NULL")));
        }
        // SAFETY: C has passed an int.
        let (item, region) = (Item::Number(unsafe { dtype(datatype) }?), region(buffer, count));
        let gpu = (stream.addr() != HOST).then(|| on_gpu(stream, [region].into_iter())).transpose()?;
        Ok(Transfer { direction, peer: index("peer", peer)?, tag: 0, item, region, must_fill: true, gpu })
    };
    // SAFETY: the caller's promise, which lasts until a group ends.
    unsafe {
        with(comm, |tuttiComm { endpoint, .. }| {
            let transfer = describe().map_err(|error| group::refuse(endpoint, error))?;
            if group::is_open() {
                return endpoint.start_transfer(transfer, Box::new(())).map(|pending| group::add(pending));
            }
            endpoint.transfer([transfer]).map(drop)
        })
    }
}

/// Gives every rank the reduction of all ranks' count elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiAllReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        op,
        ..Arguments::new(Kind::Allreduce, [sendbuff, recvbuff], Counts::Each(count), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives the root the reduction of all ranks' count elements. Elsewhere recvbuff is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    root: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        op,
        root,
        ..Arguments::new(Kind::Reduce, [sendbuff, recvbuff], Counts::Each(count), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives every rank the root's count elements. Elsewhere sendbuff is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiBroadcast(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    root: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        root,
        ..Arguments::new(Kind::Broadcast, [sendbuff, recvbuff], Counts::Each(count), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// tuttiBroadcast in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiBcast(
    buff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    root: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call =
        Arguments { root, ..Arguments::new(Kind::Broadcast, [buff, buff], Counts::Each(count), datatype) };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives every rank the sendcount elements of each, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiAllGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    sendcount: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments::new(Kind::Allgather, [sendbuff, recvbuff], Counts::Each(sendcount), datatype);
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives rank r the reduction of everybody's block r, of recvcount elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiReduceScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        op,
        ..Arguments::new(Kind::ReduceScatter, [sendbuff, recvbuff], Counts::Each(recvcount), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives rank r everybody's block r, of count elements, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiAlltoAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments::new(Kind::Alltoall, [sendbuff, recvbuff], Counts::Each(count), datatype);
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives the root the count elements of each rank, in rank order. Elsewhere recvbuff is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    root: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        root,
        ..Arguments::new(Kind::Gather, [sendbuff, recvbuff], Counts::Each(count), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives rank r the root's block r, of count elements. Elsewhere sendbuff is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    root: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        root,
        ..Arguments::new(Kind::Scatter, [sendbuff, recvbuff], Counts::Each(count), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Gives rank r the reduction of the count elements of ranks 0 to r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiScan(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call =
        Arguments { op, ..Arguments::new(Kind::Scan, [sendbuff, recvbuff], Counts::Each(count), datatype) };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// tuttiAllGather with counts[r] elements from rank r. All ranks pass the same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiAllGatherv(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    counts: *const usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments::new(Kind::Allgather, [sendbuff, recvbuff], Counts::Listed(counts), datatype);
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// tuttiReduceScatter with counts[r] elements for rank r. All ranks pass the same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiReduceScatterv(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    counts: *const usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    op: MaybeUninit<tuttiRedOp_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments {
        op,
        ..Arguments::new(Kind::ReduceScatter, [sendbuff, recvbuff], Counts::Listed(counts), datatype)
    };
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// tuttiAlltoAll with sendcounts[r] elements to rank r and recvcounts[r] from it. It has no in-place form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiAlltoAllv(
    sendbuff: *const c_void,
    sendcounts: *const usize,
    recvbuff: *mut c_void,
    recvcounts: *const usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    let call = Arguments::new(
        Kind::Alltoall,
        [sendbuff, recvbuff],
        Counts::Pairwise([sendcounts, recvcounts]),
        datatype,
    );
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// With TUTTI_HOST, returns when all ranks have called it. Otherwise no stream passes it before all have reached it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiBarrier(comm: tuttiComm_t, stream: tuttiStream_t) -> tuttiResult_t {
    let call = Arguments::new(
        Kind::Barrier,
        [std::ptr::null(); 2],
        Counts::Each(0),
        MaybeUninit::new(tuttiDataType_t::tuttiUint8),
    );
    // SAFETY: the preamble's rules.
    unsafe { call.run(comm, stream) }
}

/// Sends count elements to a rank. From a GPU, it waits for the stream and sends through the host's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiSend(
    sendbuff: *const c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    peer: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    // SAFETY: the preamble's rules.
    unsafe { message((Direction::Out, peer), (sendbuff, count), datatype, comm, stream) }
}

/// Receives exactly count elements from a rank. It waits for them, also on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiRecv(
    recvbuff: *mut c_void,
    count: usize,
    datatype: MaybeUninit<tuttiDataType_t>,
    peer: c_int,
    comm: tuttiComm_t,
    stream: tuttiStream_t,
) -> tuttiResult_t {
    // SAFETY: the preamble's rules.
    unsafe { message((Direction::In, peer), (recvbuff, count), datatype, comm, stream) }
}
