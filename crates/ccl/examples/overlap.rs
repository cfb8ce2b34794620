//! Threads as ranks, with sub-groups, a zero-copy buffer and work that overlaps with a collective.
//!
//!     cargo run --release --example overlap

use tutti_ccl::{Communicator, Op};

fn main() -> tutti_ccl::Result<()> {
    let lines = Communicator::run_threads(4, |comm| {
        let row = comm.split(comm.rank() / 2, comm.rank())?;
        let mut data = row.alloc::<f32>(1 << 20)?;
        data.fill(comm.rank() as f32);
        let average = row.iallreduce(data, Op::Avg);

        // Meanwhile, pass a token round the whole ring.
        let (next, previous) = ((comm.rank() + 1) % 4, (comm.rank() + 3) % 4);
        let mut token = [0u32];
        comm.send(&[comm.rank() as u32], next, 0)?;
        comm.recv(&mut token, previous, 0)?;

        Ok(format!("rank {}: row average {}, token from rank {}", comm.rank(), average.wait()?[0], token[0]))
    })?;
    println!("{}", lines.join("\n"));
    Ok(())
}
