//! A warm call allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tutti_ccl::Op;

use crate::job::processes;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it is the system's allocator, with a counter that allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_call_allocates_nothing() {
    processes(&[3], &[], |comm| {
        let (mut ordinary, mut shared) = (vec![0f32; 600_000], comm.alloc::<f32>(600_000).unwrap());
        let mut calls = || {
            let before = ALLOCATIONS.get();
            for len in [3, 3000, 600_000] {
                for data in [&mut ordinary[..len], &mut shared[..len]] {
                    comm.allreduce(data, Op::Sum).unwrap();
                    comm.broadcast(data, 1).unwrap();
                    comm.alltoallv(data, &[len / 3; 3]).unwrap();
                }
                comm.sendrecv(&ordinary[..len], (comm.rank() + 1) % 3, &mut shared, (comm.rank() + 2) % 3, 0)
                    .unwrap();
            }
            ALLOCATIONS.get() - before
        };
        let rounds = [(); 12].map(|()| calls());
        assert!(rounds[0] > 0 && rounds[11] == 0, "{rounds:?}");
    });
}
