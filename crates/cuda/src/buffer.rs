//! Device memory that peers use without staging.

use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use crate::Registration;
use crate::driver::Allocation;

/// Registered device memory, from [`GpuCommunicator::alloc`](crate::GpuCommunicator::alloc). It, and any part
/// of it, can be passed wherever cudarc takes device memory. Dropping it waits for the GPU.
pub struct GpuBuffer<T> {
    /// It does not own the memory, and so is never handed out.
    slice: Option<CudaSlice<T>>,
    _registration: Registration,
    _memory: Arc<Allocation>,
}

impl<T> GpuBuffer<T> {
    pub(crate) fn new(memory: Arc<Allocation>, len: usize, registration: Registration) -> Self {
        // SAFETY: the allocation holds `len` zeroed elements, and outlives the slice.
        let slice = Some(unsafe { registration.stream.upgrade_device_ptr(memory.address, len) });
        Self { slice, _registration: registration, _memory: memory }
    }

    fn whole(&self) -> &CudaSlice<T> {
        self.slice.as_ref().expect("only dropping takes the slice")
    }

    fn whole_mut(&mut self) -> &mut CudaSlice<T> {
        self.slice.as_mut().expect("only dropping takes the slice")
    }

    /// A part of it. Panics if the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> CudaView<'_, T> {
        self.whole().slice(range)
    }

    /// The same for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> CudaViewMut<'_, T> {
        self.whole_mut().slice_mut(range)
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        self.slice.take().map(CudaSlice::leak);
    }
}

impl<T> DeviceSlice<T> for GpuBuffer<T> {
    fn len(&self) -> usize {
        self.whole().len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.whole().stream()
    }
}

impl<T> DevicePtr<T> for GpuBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.whole().device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for GpuBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.whole_mut().device_ptr_mut(stream)
    }
}
