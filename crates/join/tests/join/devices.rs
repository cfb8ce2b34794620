//! Runs a test on the CPU and on the GPU, or else on its stand-in.

use tutti_join::Device;

use crate::job::{self, Job};
use crate::{skip, stand_in};

/// The libraries are found through the environment, so the test goes on in a process of its own.
pub fn on_gpu(test: impl Fn()) {
    job::if_rank(|_| test());
    let variables = tutti_cuda::device_count().map(|_| Vec::new()).unwrap_or_else(|_| {
        skip::skip("gpu", "there is none, so it runs on the stand-in");
        stand_in::variables()
    });
    Job::start(1, "", &variables).succeed();
}

pub fn on_both(test: impl Fn(Device)) {
    on_gpu(|| test(Device::Cuda));
    test(Device::Cpu);
}
