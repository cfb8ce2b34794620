//! Calls whose type is known only at run time.

use super::{Communicator, Request};
use crate::call::Buffers;
use crate::messages::{Message, Receipt};
use crate::offload::Offload;
use crate::{RawBuffers, RawCall, Result};

/// An empty buffer may have any address, but slices are made of it.
#[inline]
fn pointer(address: u64, len: usize) -> *mut u8 {
    if len == 0 {
        std::ptr::dangling_mut::<u64>().cast()
    } else {
        std::ptr::with_exposed_provenance_mut(address as usize)
    }
}

fn sliceable(message: Message) -> Message {
    Message { buffer: pointer(message.buffer.expose_provenance() as u64, message.bytes), ..message }
}

/// # Calls on raw addresses
impl Communicator {
    /// Runs any collective.
    ///
    /// # Safety
    /// The buffers must be valid during the call, and nothing else may write them or read the output.
    #[inline(always)]
    pub unsafe fn run_raw(&self, call: RawCall, buffers: RawBuffers) -> Result<()> {
        let counts = call.counts;
        let (call, _, located) =
            Offload(self).examine(call, buffers).map_err(|error| self.refuse(error.to_string()))?;
        let ([input, output], (inputs, outputs)) = (located.addresses, located.lengths);
        let (input, output) = (pointer(input, inputs), pointer(output, outputs));
        let buffers = Buffers {
            input,
            output,
            lengths: located.lengths,
            in_place: located.in_place,
            shelf: std::ptr::null_mut(),
        };
        // SAFETY: the caller's promise, and the buffers are apart or overlap as the collective aliases them.
        self.with_engine(|engine| unsafe { engine.run(&call, counts, &buffers) }.map_err(|error| *error))
    }

    /// Sends and receives some messages, all at once.
    ///
    /// # Safety
    /// Their buffers must be valid, and left alone, during the call.
    pub unsafe fn transfer_raw<const N: usize>(&self, messages: [Message; N]) -> Result<[Receipt; N]> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.transfer(messages.map(sliceable)) }
    }

    /// The same for any number of messages. `meanwhile` runs once the sends have begun.
    ///
    /// # Safety
    /// As for [`transfer_raw`](Self::transfer_raw), and `meanwhile` must not panic.
    pub unsafe fn transfer_raw_during(&self, messages: &[Message], meanwhile: impl FnOnce()) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.transfer_all(messages.iter().copied().map(sliceable), meanwhile) }
    }

    /// Starts a message that goes on in the background. The request gives `owner` back.
    ///
    /// # Safety
    /// The buffer must be valid for as long as `owner` lives, and left alone until the message is through.
    pub unsafe fn start_raw<B: Send + 'static>(&self, message: Message, owner: B) -> Request<(B, Receipt)> {
        // SAFETY: the caller's promise.
        unsafe {
            Request::message(&self.mailbox, owner, |_| sliceable(message), |owner, receipt| (owner, receipt))
        }
    }
}
