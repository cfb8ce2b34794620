//! The transport that needs nothing of the GPUs: data goes to pinned memory, through a host collective, and back.
//!
//! When the stream has copied a slice out, it hands an order to a worker thread and waits at a gate. Two
//! windows take turns, so copies overlap with the host's work.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use cudarc::driver::{CudaStream, sys};
use tutti_ccl::offload::{Attendance, Call, Choice, Offload};
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::Area;
use tutti_ccl::{AbortHandle, SharedBuffer, with_element};

use crate::Result;
use crate::board::{Board, Word, index};
use crate::driver::Pinned;
use crate::job::{Job, OwnedCounts, Ran};
use crate::watchdog::Ward;
use crate::window::{self, Slice};

const WINDOW_BYTES: usize = 4 << 20;

/// Two inputs and two outputs.
struct Windows {
    pinned: Pinned,
    start: *mut u8,
    _memory: SharedBuffer<u8>,
}

// SAFETY: the stream and the worker use a window in turn, as orders and gates pass it between them.
unsafe impl Send for Windows {}
// SAFETY: as above.
unsafe impl Sync for Windows {}

fn offset(window: usize, area: Area) -> usize {
    (2 * window + area as usize) * WINDOW_BYTES
}

struct Order {
    call: Call,
    collective: Collective,
    counts: OwnedCounts,
    choice: Choice,
    window: usize,
    /// Whether a graph hands it over, any number of times.
    recurs: bool,
    worker: Sender<Arc<Order>>,
}

unsafe extern "C" fn hand_over(order: *mut c_void) {
    // SAFETY: it comes from `Arc::into_raw`. One that recurs is kept by the transport, and any other gives up that count here.
    let order = unsafe {
        let order = order.cast_const().cast::<Order>();
        if (*order).recurs {
            Arc::increment_strong_count(order);
        }
        Arc::from_raw(order)
    };
    _ = order.worker.send(order.clone());
}

impl Order {
    fn carry_out(&self, comm: Offload, windows: &Windows) -> tutti_ccl::Result<()> {
        let (counts, at) = (self.counts.get(), |area| windows.start.wrapping_add(offset(self.window, area)));
        let (input, output) = counts.buffer_lengths(self.collective, comm.0.rank());
        comm.adopt(&self.call, &self.choice)?;
        with_element!(self.call.dtype, T => {
            // SAFETY: a slice fits its windows, which are aligned, and the stream leaves them alone until its gate opens.
            let (input, output) = unsafe {
                (std::slice::from_raw_parts(at(Area::Input).cast::<T>(), input), std::slice::from_raw_parts_mut(at(Area::Output).cast::<T>(), output))
            };
            comm.run(&self.call, counts, input, output)
        })
    }
}

pub(crate) struct ViaHost {
    stream: Arc<CudaStream>,
    pub board: Arc<Board>,
    windows: Arc<Windows>,
    worker: Sender<Arc<Order>>,
    in_graphs: Vec<Arc<Order>>,
    all: Vec<Attendance>,
    shares_contexts: bool,
}

impl Ward for AbortHandle {
    fn abort(&self) {
        AbortHandle::abort(self, "its communicator has failed");
    }
}

impl ViaHost {
    /// A collective call. `shares_contexts` says whether any two ranks have the same.
    pub fn new(
        comm: Offload,
        stream: &Arc<CudaStream>,
        shares_contexts: bool,
    ) -> Result<(Self, Box<dyn Ward>)> {
        comm.check_threads()?;
        let (own, board) = (comm.0.split(0, comm.0.rank())?, Board::new(comm, stream.context(), false)?);
        let mut memory = own.alloc::<u8>(4 * WINDOW_BYTES)?;
        // SAFETY: the memory is dropped after it.
        let pinned = unsafe { Pinned::new(stream.context(), &memory) }?;
        let windows = Arc::new(Windows { pinned, start: memory.as_mut_ptr(), _memory: memory });
        let ((worker, orders), ward) = (channel::<Arc<Order>>(), Box::new(own.abort_handle()));
        // The worker holds the GPU's memory only while it works, so that it never is the one to free it.
        let (monitor, gates, memory) = (comm.monitor(), Arc::downgrade(&board), Arc::downgrade(&windows));
        let work = move || {
            for order in orders {
                let Some((board, windows)) = gates.upgrade().zip(memory.upgrade()) else { return };
                match order.carry_out(Offload(&own), &windows) {
                    Ok(()) => board.set_bits(index(order.window, Word::Released), 1),
                    Err(error) => {
                        monitor.fail(error);
                        board.set_bits(crate::board::ALARM, 1);
                    }
                }
            }
        };
        crate::watchdog::spawn("tutti-gpu-host", work)?;
        let all = vec![Attendance::default(); comm.0.size()];
        Ok((
            Self {
                stream: stream.clone(),
                board,
                windows,
                worker,
                in_graphs: Vec::new(),
                all,
                shares_contexts,
            },
            ward,
        ))
    }

    /// # Safety
    /// The job's buffers must be valid until the stream has passed the call.
    pub unsafe fn run(&mut self, job: &Job) -> Result<Ran> {
        job.meet(&job.attendance(Default::default()), &mut self.all)?;
        let mut under_way: Option<(usize, Slice)> = None;
        // SAFETY: the caller's promise.
        unsafe {
            for (window, slice) in [0, 1].into_iter().cycle().zip(window::slices(job, WINDOW_BYTES)?) {
                self.send_out(job, window, &slice)?;
                under_way.replace((window, slice)).map_or(Ok(()), |earlier| self.bring_back(job, earlier))?;
            }
            under_way.map_or(Ok(()), |last| self.bring_back(job, last))?;
        }
        Ok(Ran { schedule: None, transfer: "host", in_halves: false })
    }

    unsafe fn send_out(&mut self, job: &Job, window: usize, slice: &Slice) -> Result<()> {
        let Job { call, collective, choice, .. } = *job;
        let (counts, recurs, worker) = (slice.counts.clone(), job.is_captured()?, self.worker.clone());
        let order = Arc::new(Order {
            call: *call,
            collective,
            counts,
            choice: choice.clone(),
            window,
            recurs,
            worker,
        });
        let order = if recurs { Arc::as_ptr(self.in_graphs.push_mut(order)) } else { Arc::into_raw(order) };
        // SAFETY: the caller's promise. The window's last slice is back, and the order is as `hand_over` expects.
        unsafe {
            slice.copy(
                job,
                &self.stream,
                Area::Input,
                self.windows.pinned.address + offset(window, Area::Input) as u64,
            )?;
            Ok(sys::cuLaunchHostFunc(self.stream.cu_stream(), Some(hand_over), order.cast_mut().cast())
                .result()?)
        }
    }

    unsafe fn bring_back(&self, job: &Job, (window, slice): (usize, Slice)) -> Result<()> {
        // Streams of a context may share a queue, so none waits before all have sent their slice out.
        if self.shares_contexts {
            job.comm.barrier()?;
        }
        self.board.enqueue(
            self.stream.cu_stream(),
            [self.board.wait(window, Word::Released, 1), self.board.write(window, Word::Released, 0)],
        )?;
        // SAFETY: the caller's promise, and the worker has finished with the window.
        unsafe {
            slice.copy(
                job,
                &self.stream,
                Area::Output,
                self.windows.pinned.address + offset(window, Area::Output) as u64,
            )
        }
    }
}
