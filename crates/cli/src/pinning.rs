//! Gives each rank its own share of the cores.

use rustix::thread::{CpuSet, sched_getaffinity};

/// One set of processors for each rank, or `None` if there are too few to go round.
///
/// The shares cover all that this process may use, so a rank's other threads have room. Hardware
/// threads of one core stay together unless there are more ranks than cores.
pub fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let allowed = sched_getaffinity(None).ok()?;
    let topology = |cpu: usize, name: &str| -> Option<i64> {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    let core_of =
        |cpu| (topology(cpu, "physical_package_id"), topology(cpu, "core_id").unwrap_or(cpu as i64));
    let mut cpus: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| (core_of(cpu), cpu)).collect();
    cpus.sort_unstable();

    let cores: Vec<_> = cpus.chunk_by(|a, b| a.0 == b.0).collect();
    let units = if cores.len() >= ranks { cores } else { cpus.chunks(1).collect() };
    let share = |rank: usize| {
        let mut set = CpuSet::new();
        let own = &units[rank * units.len() / ranks..(rank + 1) * units.len() / ranks];
        own.iter().copied().flatten().for_each(|&(_, cpu)| set.set(cpu));
        set
    };
    (units.len() >= ranks).then(|| (0..ranks).map(share).collect())
}
