//! Data-parallel gradient descent: each rank has its own samples, and all get the same model.
//!
//!     cargo build --release --bin tutti --example gradients
//!     target/release/tutti run -n 4 -- target/release/examples/gradients

use tutti_ccl::{Communicator, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::world()?;
    // This rank's share of 1,000 points on the line y = 3x + 1.
    let points = (comm.rank()..1000).step_by(comm.size()).map(|index| index as f32 / 1000.0);
    let samples: Vec<_> = points.map(|x| (x, 3.0 * x + 1.0)).collect();

    let (mut slope, mut offset) = (0.0, 0.0);
    for _ in 0..2000 {
        let mut gradient = [0.0; 2];
        for (x, y) in &samples {
            let error = (slope * x + offset - y) / 1000.0;
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        comm.allreduce(&mut gradient, Op::Sum)?;
        (slope, offset) = (slope - gradient[0], offset - gradient[1]);
    }
    if comm.rank() == 0 {
        println!("{} ranks found y = {slope:.3}x + {offset:.3}", comm.size());
    }
    Ok(())
}
