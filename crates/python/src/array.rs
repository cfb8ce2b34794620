//! Borrows an array's memory, through the buffer protocol or DLPack.

use std::ffi::{CStr, c_void};

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::python::{DlpackStream, ImportRequest, StreamArg, consumer::stream};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use tutti_ccl::DType;
use tutti_dynamic::{Item, Region};

use crate::errors::invalid;

pub struct Array {
    pub item: Item,
    pub region: Region,
    /// The GPU's number.
    pub device: Option<usize>,
    pub is_writable: bool,
    pub loan: Loan,
}

/// Keeps an array's memory where it is. It must be dropped with the GIL.
pub enum Loan {
    /// Boxed, because the exporter may point into it.
    Buffer(Box<ffi::Py_buffer>),
    Tensor {
        _deleter: dlpark::AllocationDeleter,
    },
}

// SAFETY: a loan is only ever dropped, and that happens with the GIL.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Self::Buffer(view) = self {
            // SAFETY: the view was filled in by its exporter, and this thread has the GIL.
            unsafe { ffi::PyBuffer_Release(&mut **view) };
        }
    }
}

/// The stream on which a tensor must be ready.
struct Consumer(usize);

// SAFETY: the stream is the default one, or the caller has vouched for it.
unsafe impl DlpackStream for Consumer {
    fn as_python_arg(&self, _: Python, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(std::ptr::with_exposed_provenance_mut(self.0)))
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, producer: *mut c_void) -> PyResult<bool> {
        Ok(producer.addr() == self.0)
    }
}

fn integer(signed: bool, bytes: usize) -> Option<DType> {
    use DType::*;
    [[U8, I8], [U16, I16], [U32, I32], [U64, I64]]
        .map(|pair| pair[usize::from(signed)])
        .into_iter()
        .find(|dtype| dtype.size() == bytes)
}

fn float(bytes: usize) -> Option<DType> {
    [DType::F16, DType::F32, DType::F64].into_iter().find(|dtype| dtype.size() == bytes)
}

/// `format` is as for the `struct` module, with the additions of PEP 3118.
fn item_of_format(format: &[u8], bytes: usize) -> PyResult<Item> {
    let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = format
        .strip_prefix(b"@")
        .or(format.strip_prefix(b"="))
        .or(format.strip_prefix(&[native]))
        .unwrap_or(format);
    let item = match code {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => integer(true, bytes).map(Item::Number),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => integer(false, bytes).map(Item::Number),
        [b'e' | b'f' | b'd'] => float(bytes).map(Item::Number),
        [b'Z', b'e' | b'f' | b'd'] => float(bytes / 2).map(Item::Complex),
        b"?" => Some(Item::Bool),
        // The names of fields stand between colons.
        _ if format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O')) => {
            return Err(PyTypeError::new_err(
                "an array of Python objects cannot travel; pickle them into bytes",
            ));
        }
        _ => None,
    };
    Ok(item.unwrap_or(Item::Opaque(bytes)))
}

fn item_of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<Item> {
    let all_bits = usize::from(bits) * usize::from(lanes);
    if !all_bits.is_multiple_of(8) {
        return Err(invalid(format_args!("elements of {all_bits} bits cannot travel; view them as bytes")));
    }
    let bytes = all_bits / 8;
    let item = match code {
        _ if lanes != 1 => None,
        Code::INT | Code::UINT => integer(code == Code::INT, bytes).map(Item::Number),
        Code::FLOAT => float(bytes).map(Item::Number),
        Code::COMPLEX => float(bytes / 2).map(Item::Complex),
        Code::BFLOAT if bytes == 2 => Some(Item::Number(DType::Bf16)),
        Code::FLOAT8_E4M3FN if bytes == 1 => Some(Item::Number(DType::F8e4m3)),
        Code::FLOAT8_E5M2 if bytes == 1 => Some(Item::Number(DType::F8e5m2)),
        Code::BOOL if bytes == 1 => Some(Item::Bool),
        _ => None,
    };
    Ok(item.unwrap_or(Item::Opaque(bytes)))
}

/// The stride of an axis with one element means nothing.
fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let mut axes = shape.iter().zip(strides).rev();
    axes.try_fold(1, |step, (&extent, &stride)| (extent == 1 || stride == step).then(|| step * extent))
        .is_some()
}

fn not_contiguous() -> PyErr {
    invalid(
        "the array is strided or transposed; pass a C-contiguous one, as numpy.ascontiguousarray or Tensor.contiguous gives",
    )
}

impl Array {
    /// A tensor on a GPU is made ready for `stream`.
    #[inline]
    pub fn borrow(object: &Bound<PyAny>, stream: usize) -> PyResult<Self> {
        // SAFETY: the object is alive, and this thread has the GIL.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return Self::of_tensor(object, stream);
        }
        // JAX and CuPy have both protocols, and refuse this one for device memory and for some types.
        Self::of_buffer(object).or_else(|refusal| Self::of_tensor(object, stream).map_err(|_| refusal))
    }

    #[inline]
    fn of_buffer(object: &Bound<PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: as above. On success the exporter has filled in the view, whose format is null or a C string.
        let (format, is_contiguous) = unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            (format, ffi::PyBuffer_IsContiguous(&*view, b'C' as _) == 1)
        };
        let (item_bytes, is_writable) = (view.itemsize as usize, view.readonly == 0);
        let region = Region {
            address: view.buf.expose_provenance() as u64,
            len: view.len as usize / item_bytes.max(1),
        };
        let loan = Loan::Buffer(view);
        let item = item_of_format(format.to_bytes(), item_bytes)?;
        is_contiguous
            .then_some(Self { item, region, device: None, is_writable, loan })
            .ok_or_else(not_contiguous)
    }

    fn of_tensor(object: &Bound<PyAny>, stream: usize) -> PyResult<Self> {
        let (py, request) = (object.py(), ImportRequest::new(object.as_borrowed())?);
        let Ok(DLDevice { device_type, device_id }) = request.device() else {
            let name = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array with the buffer protocol or DLPack, not {name}"
            )));
        };
        let device = match device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(device_id as usize),
            other => {
                return Err(invalid(format_args!(
                    "the array is on DLPack's device type {}, not on the CPU or CUDA",
                    other.0
                )));
            }
        };
        let consumer = Consumer(stream);
        let imported = request.import(device.map(|_| &consumer as &dyn DlpackStream), None)?;
        let tensor = imported.validate().map_err(invalid)?;
        let (item, len) = (item_of_dlpack(tensor.dtype())?, tensor.num_elements());
        if len > 0 && tensor.strides().is_some_and(|strides| !is_contiguous(tensor.shape(), strides)) {
            return Err(not_contiguous());
        }
        // PyTorch exports the memory of such a view as it is.
        if matches!(item, Item::Complex(_))
            && let Some(is_conj) = object.getattr_opt(intern!(py, "is_conj"))?
            && is_conj.call0()?.is_truthy()?
        {
            return Err(invalid("the tensor is a conjugated view; pass what resolve_conj gives"));
        }
        let region =
            Region { address: tensor.data_ptr().expose_provenance() as u64 + tensor.byte_offset(), len };
        if len > 0 && tensor.data_ptr().is_null() {
            return Err(invalid(format_args!("this {} has no memory of its own", object.get_type().name()?)));
        }
        // A write to a copy would be lost.
        let is_writable = !imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
        Ok(Self {
            item,
            region,
            device,
            is_writable,
            loan: Loan::Tensor { _deleter: imported.into_deleter() },
        })
    }
}
