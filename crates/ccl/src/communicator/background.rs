//! Non-blocking collectives: a queue of jobs that take turns with the engine, on a thread of their
//! own or on one that would otherwise only wait for them.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::request::Outcome;
use super::{Communicator, Request};
use crate::engine::Engine;
use crate::messages::Mailbox;
use crate::shm::NAP;
use crate::sync::{lock, see_out};
use crate::{Element, Error, Op, Result, interrupt};

/// Runs the caller's closure, and returns the step that publishes its outcome.
type Job = Box<dyn FnOnce(&Communicator) -> Box<dyn FnOnce()> + Send>;

pub(super) struct Background {
    mailbox: Arc<Mailbox>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct Queue {
    jobs: VecDeque<Job>,
    /// Here while neither a job nor the communicator has it.
    engine: Option<Box<Engine>>,
    running: bool,
    closed: bool,
    worker: Option<JoinHandle<()>>,
}

/// # Non-blocking calls
///
/// They take their buffers by value, such as a `Vec` or a [`SharedBuffer`](crate::SharedBuffer),
/// and the request gives them back. They run in the order of the calls, blocking collectives included,
/// on a background thread that needs no help from the caller.
impl Communicator {
    /// Runs any calls in the background.
    ///
    /// ```
    /// # use tutti_ccl::Communicator;
    /// # Communicator::run_threads(3, |comm| {
    /// let mine = vec![comm.rank() as u32; 2];
    /// let request = comm.spawn(move |comm| {
    ///     let mut all = vec![0; 2 * comm.size()];
    ///     comm.allgather_into(&mine, &mut all)?;
    ///     Ok(all)
    /// });
    /// // Compute here.
    /// assert_eq!(request.wait()?, [0, 0, 1, 1, 2, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn spawn<R: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<R> + Send + 'static,
    ) -> Request<R> {
        let outcome = Outcome::default();
        let destination = outcome.clone();
        let job: Job = Box::new(move |comm| {
            let result = catch_unwind(AssertUnwindSafe(|| calls(comm))).unwrap_or_else(|_| {
                let reason = "a non-blocking call panicked".into();
                Err(comm.group().fail(Error::Aborted { rank: comm.rank(), reason }))
            });
            Box::new(move || *lock(&destination) = Some(result))
        });
        Request::job(self.enqueue(job), outcome)
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn iallreduce<T: Element, B: AsMut<[T]> + Send + 'static>(&self, mut data: B, op: Op) -> Request<B> {
        self.spawn(move |comm| comm.allreduce(data.as_mut(), op).map(|()| data))
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn ibroadcast<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        mut data: B,
        root: usize,
    ) -> Request<B> {
        self.spawn(move |comm| comm.broadcast(data.as_mut(), root).map(|()| data))
    }

    /// Returns when all non-blocking collectives so far are over. Their requests have the outcomes.
    pub fn wait_for_background(&self) {
        _ = self.with_engine(|_| Ok(()));
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Request<()> {
        self.spawn(Self::barrier)
    }
}

impl Communicator {
    fn enqueue(&self, job: Job) -> Result<Arc<Background>> {
        self.group().birthplace.check()?;
        let background = match self.background.get() {
            Some(background) => background,
            None => {
                let started =
                    Background::start(self.mailbox.clone()).map_err(|error| self.group().fail(error))?;
                self.background.get_or_init(|| started)
            }
        };
        let mut queue = lock(&background.queue);
        if let Some(engine) = self.engine.take() {
            queue.engine = Some(engine);
        }
        queue.jobs.push_back(job);
        drop(queue);
        background.changed.notify_all();
        Ok(background.clone())
    }

    #[cold]
    pub(super) fn reclaim_engine(&self) -> Result<Box<Engine>> {
        let background = self.background.get().expect("only the background takes the engine away");
        background.work_until(|queue| if queue.jobs.is_empty() { queue.engine.take() } else { None })
    }
}

impl Background {
    fn start(mailbox: Arc<Mailbox>) -> Result<Arc<Self>> {
        mailbox.group.check_threads()?;
        let background = Arc::new(Self { mailbox, queue: Mutex::default(), changed: Condvar::new() });
        let worker = background.clone();
        let serve =
            move || _ = worker.work_until(|queue| (queue.closed && queue.jobs.is_empty()).then_some(()));
        let thread = std::thread::Builder::new()
            .name("tutti-worker".into())
            .spawn(serve)
            .map_err(Error::system("start a thread"))?;
        lock(&background.queue).worker = Some(thread);
        Ok(background)
    }

    pub fn is_forked(&self) -> bool {
        !self.mailbox.group.birthplace.is_here()
    }

    /// Runs jobs, or waits while another thread does, until `finished` gives a result.
    pub fn work_until<R>(&self, mut finished: impl FnMut(&mut Queue) -> Option<R>) -> Result<R> {
        self.mailbox.group.birthplace.check()?;
        let mut queue = lock(&self.queue);
        loop {
            if let Some(result) = finished(&mut queue) {
                return Ok(result);
            }
            let Some(job) = (!queue.running).then(|| queue.jobs.pop_front()).flatten() else {
                queue = self.rest(queue);
                continue;
            };
            queue.running = true;
            let stand_in = Communicator {
                mailbox: self.mailbox.clone(),
                engine: RefCell::new(queue.engine.take()),
                background: OnceCell::new(),
                count_table: RefCell::default(),
                owns_rank: false,
            };
            drop(queue);
            let publish = job(&stand_in);
            // The job may have started non-blocking calls of its own.
            stand_in.with_engine(|_| Ok(()))?;
            // The job is over before its outcome shows, so that a caller who then drops the
            // communicator does not seem to leave work behind.
            queue = lock(&self.queue);
            (queue.engine, queue.running) = (stand_in.engine.take(), false);
            drop(queue);
            publish();
            queue = lock(&self.queue);
            self.changed.notify_all();
        }
    }

    /// An interrupt fails the job that another thread is running, which then ends the wait.
    fn rest<'a>(&'a self, queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
        if !queue.running {
            return self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
        }
        let (queue, nap) = self.changed.wait_timeout(queue, NAP).unwrap_or_else(PoisonError::into_inner);
        if !nap.timed_out() {
            return queue;
        }
        drop(queue);
        _ = interrupt::check().map_err(|error| self.mailbox.group.fail(error));
        lock(&self.queue)
    }

    /// Ends the worker, and says whether jobs were still under way.
    pub fn close(&self) -> bool {
        let mut queue = lock(&self.queue);
        queue.closed = true;
        self.changed.notify_all();
        let (is_busy, worker) = (queue.running || !queue.jobs.is_empty(), queue.worker.take());
        drop(queue);
        see_out(worker.filter(|_| !is_busy));
        is_busy
    }
}
