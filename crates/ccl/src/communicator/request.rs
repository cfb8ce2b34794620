//! The handle on a non-blocking call.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::background::Background;
use crate::messages::{Mailbox, Message, Receipt, Ticket};
use crate::sync::lock;
use crate::{Error, Result};

/// A call that goes on in the background, and owns its buffers until [`wait`](Self::wait) gives
/// them back. Dropping or leaking the request is safe, and does not stop the call.
#[must_use = "the result and the buffers come back through `wait`"]
pub struct Request<R>(State<R>);

pub(super) type Outcome<R> = Arc<Mutex<Option<Result<R>>>>;

enum State<R> {
    Refused(Error),
    Job(Arc<Background>, Outcome<R>),
    Message(Parcel, Box<dyn FnOnce(Box<dyn Any + Send>, Receipt) -> R + Send>),
}

/// A message that is abandoned if it is dropped before its ticket is used.
struct Parcel {
    mailbox: Arc<Mailbox>,
    ticket: Option<Ticket>,
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.mailbox.abandon(ticket);
        }
    }
}

/// Owns a value at a fixed address. Unlike a box, it can move while pointers into the value are in use.
struct Pinned<B>(*mut B);

// SAFETY: it owns the value, as a box would.
unsafe impl<B: Send> Send for Pinned<B> {}

impl<B> Pinned<B> {
    fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, and `drop` does not run.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0) }
    }
}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box that nobody else frees.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl<R> Request<R> {
    pub(super) fn job(queued: Result<Arc<Background>>, outcome: Outcome<R>) -> Self {
        Self(queued.map_or_else(State::Refused, |background| State::Job(background, outcome)))
    }

    /// # Safety
    /// The buffer of the message that `describe` returns must be valid for as long as its argument lives.
    pub(super) unsafe fn message<B: Send + 'static>(
        mailbox: &Arc<Mailbox>,
        owner: B,
        describe: impl FnOnce(&mut B) -> Message,
        finish: impl FnOnce(B, Receipt) -> R + Send + 'static,
    ) -> Self {
        let owner = Pinned(Box::into_raw(Box::new(owner)));
        // SAFETY: nothing else touches the value until the operation is over, and the operation owns it.
        let started = unsafe { mailbox.start(describe(&mut *owner.0), Some(Box::new(owner))) };
        let finish = |owner: Box<dyn Any + Send>, receipt| {
            finish(owner.downcast::<Pinned<B>>().expect("it is the value given above").into_inner(), receipt)
        };
        Self(started.map_or_else(State::Refused, |ticket| {
            State::Message(Parcel { mailbox: mailbox.clone(), ticket: Some(ticket) }, Box::new(finish))
        }))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Refused(_) => true,
            State::Job(background, outcome) => background.is_forked() || lock(outcome).is_some(),
            State::Message(parcel, _) => parcel.ticket.is_none_or(|ticket| parcel.mailbox.is_done(ticket)),
        }
    }

    /// Waits for the call to end, and returns its result.
    pub fn wait(self) -> Result<R> {
        match self.0 {
            State::Refused(error) => Err(error),
            State::Job(background, outcome) => background.work_until(|_| lock(&outcome).take())?,
            State::Message(mut parcel, finish) => {
                let (receipt, owner) =
                    parcel.mailbox.wait(parcel.ticket.take().expect("it is used only here"))?;
                Ok(finish(owner.expect("a non-blocking message has an owner"), receipt))
            }
        }
    }
}

impl<R> std::fmt::Debug for Request<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish()
    }
}
