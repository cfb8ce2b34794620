//! Keeps a benchmark's results when it is told to stop.

use std::sync::Arc;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tutti_bench::Audience;

use crate::failure::{INTERRUPTED, Result, tell};

/// What the ranks get to stop together. Open MPI kills them a second after it has asked.
const GRACE: Duration = Duration::from_millis(600);

/// If the calls under way do not end in time, the results are written from here.
pub fn watch(audience: Arc<Audience>, speaks: bool) -> Result {
    let mut signals = Signals::new(
        [SIGINT, SIGTERM].into_iter().chain((!crate::launch::ignores_hangups()).then_some(SIGHUP)),
    )?;
    std::thread::spawn(move || {
        signals.forever().next();
        audience.interrupt();
        std::thread::sleep(if speaks { GRACE } else { GRACE * 3 / 2 });
        if speaks {
            audience.finish(false).map_or_else(tell, |()| tell(tutti_bench::Error::Interrupted));
        }
        // Exit handlers could wait for the calls too.
        signal_hook::low_level::exit(INTERRUPTED.into());
    });
    Ok(())
}
