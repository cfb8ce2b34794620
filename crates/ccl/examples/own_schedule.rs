//! Writes an allreduce by hand, proves it right, and runs it.
//!
//!     cargo run --release --example own_schedule

use tutti_ccl::schedule::{Action, Collective, Schedule, Slot, Step, Transfer};
use tutti_ccl::{Communicator, Kind, Op};

fn main() -> tutti_ccl::Result<()> {
    let transfer = |action, from, src, to| Transfer { action, from, src, to, dst: Slot::Output(0) };
    let to_hub = |from| transfer(if from == 0 { Action::Copy } else { Action::Add }, from, Slot::Input(0), 0);
    let from_hub = |to| transfer(Action::Copy, 0, Slot::Output(0), to);
    let star = Schedule {
        name: "star".into(),
        collective: Collective::new(Kind::Allreduce, 3)?,
        chunks: 1,
        scratch: 0,
        late: None,
        steps: vec![
            Step { transfers: (0..3).map(to_hub).collect() },
            Step { transfers: (1..3).map(from_hub).collect() },
        ],
    };

    let mut broken = star.clone();
    broken.steps[0].transfers.pop();
    println!("without one transfer: {}", broken.verify().unwrap_err());

    let star = std::sync::Arc::new(star.verify()?);
    let sums = Communicator::run_threads(3, |comm| {
        comm.use_schedule(star.clone())?;
        let mut data = [comm.rank() as i64 + 1];
        comm.allreduce(&mut data, Op::Sum)?;
        Ok(data[0])
    })?;
    println!("with all of them: {sums:?}");
    Ok(())
}
