//! What the ranks settle before they read any rows, on CPUs and GPUs alike.

use std::sync::LazyLock;

use tutti_ccl::{Communicator, Op};

use crate::plan::Plan;
use crate::rows::Source;
use crate::{Options, Result, Table};

pub(crate) const LEAST_MEMORY: usize = 64 << 10;
const MOST_BROADCAST: u64 = 32 << 20;

pub(crate) struct Terms {
    /// The side that is held in hash tables.
    pub build: usize,
    /// Over all ranks, if all can tell.
    pub build_rows: Option<u64>,
    /// Likewise, without the bytes of variable fields.
    pub probe_bytes: Option<u64>,
    /// The least that any rank may use on its host.
    pub memory: usize,
}

impl Terms {
    /// A collective call, with the rows that this rank has on the left and on the right.
    pub fn agree(
        comm: &Communicator,
        rows: [Option<u64>; 2],
        plan: &Plan,
        options: &Options,
    ) -> Result<Self> {
        let mut counts = rows.map(|rows| [rows.unwrap_or(0), rows.is_none().into()]);
        comm.allreduce(counts.as_flattened_mut(), Op::Sum)?;
        let rows = counts.map(|[rows, unknown]| (unknown == 0).then_some(rows));
        let is_left_smaller = rows[0].is_some_and(|left| rows[1].is_none_or(|right| left < right));
        let build = usize::from(!options.tuning.build_left.unwrap_or(is_left_smaller));
        let share = || installed_memory() / 2 / comm.local_size();
        let mut memory = [options.memory_limit.unwrap_or_else(share).max(LEAST_MEMORY) as u64];
        comm.allreduce(&mut memory, Op::Min)?;
        let probe_bytes =
            rows[1 - build].map(|rows| rows.saturating_mul(plan.layouts[1 - build].fixed_len as u64));
        Ok(Self { build, build_rows: rows[build], probe_bytes, memory: memory[0] as usize })
    }

    /// The build side, and the probe side.
    pub fn sources<'a>(&self, tables: [Table<'a>; 2], plan: &'a Plan) -> [Source<'a>; 2] {
        let [left, right] = tables;
        let mut sources =
            [(left, 0), (right, 1)].map(|(table, side)| Source::new(table, &plan.layouts[side], side));
        sources.swap(0, self.build);
        sources
    }

    /// A collective call. The sum of all ranks' bytes, if all have read their whole share.
    pub fn whole_bytes(comm: &Communicator, own: usize, has_ended: bool) -> Result<Option<u64>> {
        let mut sums = [own as u64, (!has_ended).into()];
        comm.allreduce(&mut sums, Op::Sum)?;
        Ok((sums[1] == 0).then_some(sums[0]))
    }

    /// Whether a build side of this size goes to all ranks.
    pub fn broadcasts(&self, comm: &Communicator, bytes: u64, options: &Options) -> bool {
        let pays = self.probe_bytes.is_none_or(|probe| bytes * comm.size() as u64 <= probe.max(1 << 20));
        bytes <= MOST_BROADCAST.min(self.memory as u64 / 4) && options.tuning.broadcast.unwrap_or(pays)
    }

    /// The most bytes in a rank's wave of probe rows that the over-decomposition allows.
    pub fn wave(&self, comm: &Communicator, options: &Options) -> usize {
        let asked = self.probe_bytes.zip(options.tuning.over_decomposition);
        asked.map_or(usize::MAX, |(bytes, factor)| bytes as usize / comm.size() / factor.max(1) + 1)
    }
}

/// This host's, or what the process's control group allows if that is less.
pub fn installed_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let (system, limit) =
            (rustix::system::sysinfo(), std::fs::read_to_string("/sys/fs/cgroup/memory.max"));
        let limit = limit.ok().and_then(|text| text.trim().parse().ok());
        (system.totalram as usize * system.mem_unit as usize).min(limit.unwrap_or(usize::MAX))
    });
    *BYTES
}
