//! The measuring loop. Back ends take *turns*, so that drift hits them alike. After each turn the ranks
//! share their times, so they all decide alike when to stop.

use std::time::{Duration, Instant};

use tutti_ccl::{Communicator, Op, Route};

use crate::backend::Contender;
use crate::data::{Data, Verdict};
use crate::late::Clock;
use crate::results::CallTime;
use crate::samples::Samples;
use crate::{Audience, Config, Error, Late, Pattern, Result};

/// A cell has this many turns, unless it is given a time or fewer calls.
const TURNS: usize = 15;
const TURN_TIME: Duration = Duration::from_millis(2);
/// A graph may hold nothing for a call, which then takes no time.
const MOST_CALLS_IN_TURN: usize = 1 << 16;

/// How long to go on: until the first of the two is reached. With neither, the loop chooses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Extent {
    /// A number of calls.
    pub calls: Option<usize>,
    /// A time, with the loop's own work between calls.
    pub time: Option<Duration>,
}

impl Extent {
    /// Exactly so many calls.
    pub fn calls(calls: usize) -> Self {
        Self { calls: Some(calls), time: None }
    }

    fn is_reached(self, spent: Spent, turns_otherwise: usize) -> bool {
        self.calls.is_some_and(|calls| spent.calls >= calls)
            || self.time.is_some_and(|time| spent.time >= time)
            || self == Self::default() && spent.turns >= turns_otherwise
    }

    fn calls_left(self, spent: Spent) -> usize {
        self.calls.unwrap_or(usize::MAX) - spent.calls
    }
}

/// What is timed as one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Pace {
    /// A batch of calls, back to back.
    #[default]
    Batches,
    /// Exactly so many.
    Batch(usize),
    /// Each call, until it has ended on the device too.
    Blocking {
        /// Whether an untimed barrier comes before each.
        barrier: bool,
    },
}

/// How calls are timed and checked.
#[derive(Debug, Clone)]
pub struct Timing {
    /// The untimed calls.
    pub warmup: Extent,
    /// The timed ones.
    pub run: Extent,
    /// What is timed as one.
    pub pace: Pace,
    /// Whether to rewrite the input and read the output between calls.
    pub fresh: bool,
    /// Whether the results list every time.
    pub keeps_all: bool,
    /// Whether to time the calls once more, by a Gaudi's own clock.
    pub on_device: bool,
    /// How many outputs are checked: that of the timed calls, and then those of calls on other data.
    pub checks: usize,
}

impl Default for Timing {
    fn default() -> Self {
        let (warmup, run, pace) = Default::default();
        Self { warmup, run, pace, fresh: false, keeps_all: false, on_device: false, checks: 2 }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Spent {
    pub calls: usize,
    turns: usize,
    time: Duration,
}

/// One contestant's share of a case.
pub(crate) struct Entry<'a> {
    pub contender: Box<dyn Contender + 'a>,
    pub spent: Spent,
    /// Of the slowest rank.
    pub samples: Samples,
    /// This rank's own time for a call, in each turn.
    pub own: Samples,
    pub verdict: Verdict,
    /// Of the last call that was timed.
    pub route: Option<Route>,
    calls_in_turn: usize,
}

impl<'a> Entry<'a> {
    pub fn new(contender: Box<dyn Contender + 'a>, keeps_all: bool) -> Self {
        let (spent, verdict, route) = Default::default();
        let (samples, own) = (Samples::new(keeps_all), Samples::new(false));
        Self { contender, spent, samples, own, verdict, route, calls_in_turn: 1 }
    }

    fn check(&mut self, data: &Data) -> Result<()> {
        data.check(&mut *self.contender, &mut self.verdict)
    }
}

pub(crate) struct Stopwatch<'a> {
    /// A group of its own, which the algorithm under test cannot touch.
    pub comm: &'a Communicator,
    pub config: &'a Config,
    pub audience: &'a Audience,
    pub clock: Clock,
}

impl Stopwatch<'_> {
    /// This rank's nanoseconds for each timed piece of a turn.
    fn time_calls(&self, contender: &mut dyn Contender, data: &Data, calls: usize) -> Result<Vec<i64>> {
        let Timing { pace, fresh, .. } = self.config.timing;
        let (is_blocking, meets) =
            (matches!(pace, Pace::Blocking { .. }), fresh || pace == Pace::Blocking { barrier: true });
        let (pieces, calls_in_piece) = if is_blocking || fresh { (calls, 1) } else { (1, calls) };
        let (mut times, mut began) = (Vec::with_capacity(pieces + 2), Instant::now());
        for _ in 0..pieces {
            if fresh {
                data.refresh(contender)?;
            }
            if meets {
                self.comm.barrier()?;
                began = Instant::now();
            }
            contender.engine().run(calls_in_piece)?;
            let ended = Instant::now();
            times.push((ended - std::mem::replace(&mut began, ended)).as_nanos() as i64);
        }
        Ok(if is_blocking { times } else { vec![times.iter().sum()] })
    }

    /// One call, to which the late ranks come late. Returns when this rank arrived, negated and not, and when it finished.
    fn time_late_call(&self, contender: &mut dyn Contender, call: usize) -> Result<Vec<i64>> {
        let late = &self.config.late;
        let ranks = Late::ranks(late, self.comm.size(), call).map_err(Error::Usage)?;
        ranks
            .iter()
            .position(|&rank| rank == self.comm.rank())
            .inspect(|&index| std::thread::sleep(late[index].delay));
        let arrived = self.clock.now();
        contender.engine().run(1)?;
        Ok(vec![-arrived, arrived, self.clock.now()])
    }

    /// Returns how long the turn has lasted.
    fn turn(&self, entry: &mut Entry, data: &[Data; 2], calls: usize) -> Result<Duration> {
        let Config { timing, late, .. } = self.config;
        // A call with late ranks may run another plan than the last, so each is checked.
        let checked = (!late.is_empty()).then_some(&data[entry.spent.calls % 2]);
        checked.iter().try_for_each(|data| data.reset(&mut *entry.contender))?;
        entry
            .contender
            .engine()
            .prepare(if matches!(timing.pace, Pace::Blocking { .. }) || timing.fresh { 1 } else { calls })?;
        self.comm.barrier()?;
        let began = Instant::now();
        let mut times = match checked {
            Some(_) => self.time_late_call(&mut *entry.contender, entry.spent.calls)?,
            None => self.time_calls(&mut *entry.contender, &data[0], calls)?,
        };
        let own = if checked.is_some() { times[2] - times[1] } else { times.iter().sum() };
        times.extend([began.elapsed().as_nanos() as i64, self.audience.has_interrupted().into()]);
        self.comm.allreduce(&mut times, Op::Max)?;
        let &[ref times @ .., lasted, 0] = &times[..] else { return Err(Error::Interrupted) };

        entry.route = entry.contender.engine().route();
        let ways = if matches!(data[0].case.pattern, Pattern::PingPong(_)) { 2.0 } else { 1.0 };
        let time = |whole: i64, after_late: i64, calls: usize| {
            let [seconds, after_late] =
                [whole, after_late].map(|nanos| nanos.max(1) as f64 / 1e9 / ways / calls as f64);
            CallTime { seconds, after_late }
        };
        entry.own.add(time(own, own, calls), calls);
        match (checked, times) {
            (Some(data), &[first, last, finished]) => {
                entry.samples.add(time(finished + first, finished - last, 1), 1);
                entry.check(data)?;
            }
            _ => times.iter().for_each(|&piece| {
                entry.samples.add(time(piece, piece, calls / times.len()), calls / times.len())
            }),
        }
        let (lasted, Spent { calls: made, turns, time }) =
            (Duration::from_nanos(lasted.max(1) as u64), entry.spent);
        entry.spent = Spent { calls: made + calls, turns: turns + 1, time: time + lasted };
        Ok(lasted)
    }

    /// Makes the untimed calls, and finds how many fill a turn.
    pub fn warm_up(&self, entry: &mut Entry, data: &[Data; 2]) -> Result<()> {
        let Config { timing: Timing { warmup, run, keeps_all, .. }, late, .. } = self.config;
        let is_by_count = *warmup != Extent::default() && run.calls.is_some() && run.time.is_none();
        let mut is_calibrated = is_by_count || !late.is_empty();
        data[0].reset(&mut *entry.contender)?;
        while !(is_calibrated && warmup.is_reached(entry.spent, 1)) {
            let is_warm = warmup.is_reached(entry.spent, 1);
            let calls =
                entry.calls_in_turn.min(if is_warm { usize::MAX } else { warmup.calls_left(entry.spent) });
            let lasted = self.turn(entry, data, calls)?;
            // The first call pays for setting up.
            if entry.spent.turns > 1 && late.is_empty() {
                let filling = (calls as f64 * TURN_TIME.div_duration_f64(lasted)).ceil() as usize;
                is_calibrated |= filling <= 4 * calls || calls == MOST_CALLS_IN_TURN;
                entry.calls_in_turn = filling.min(4 * calls).min(MOST_CALLS_IN_TURN);
            }
        }
        (entry.spent, entry.samples, entry.own) =
            (Spent::default(), Samples::new(*keeps_all), Samples::new(false));
        data[0].reset(&mut *entry.contender)
    }

    fn calls_in_next_turn(&self, &Entry { spent, calls_in_turn, .. }: &Entry) -> usize {
        let Config { timing: Timing { run, pace, .. }, late, .. } = self.config;
        match (run.calls_left(spent), pace) {
            _ if !late.is_empty() => 1,
            (left, &Pace::Batch(calls)) => left.min(calls),
            (left, _) if run.calls.is_none() || run.time.is_some() => left.min(calls_in_turn),
            (left, _) => left.div_ceil(TURNS.saturating_sub(spent.turns).max(1)).min(MOST_CALLS_IN_TURN),
        }
    }

    /// Makes the timed calls of entries that are warm, and checks them.
    pub fn run(&self, entries: &mut [Entry], data: &[Data; 2]) -> Result<()> {
        let Config { timing, graph, late, .. } = self.config;
        let is_unfinished =
            |entry: &Entry| entry.spent.turns == 0 || !timing.run.is_reached(entry.spent, TURNS);
        let share_caches = entries.len() > 1 && late.is_empty() && !graph;
        while entries.iter().any(is_unfinished) {
            for entry in entries.iter_mut().filter(|entry| is_unfinished(entry)) {
                // An untimed call takes the caches back from the other back ends, if they can hold its data.
                if share_caches && data[0].case.bytes() < 32 << 20 {
                    entry.contender.engine().run(1)?;
                }
                self.turn(entry, data, self.calls_in_next_turn(entry))?;
            }
        }
        for entry in entries {
            // The second check would catch a call that returned an earlier call's data.
            for (index, data) in
                data.iter().cycle().take(if late.is_empty() { timing.checks } else { 0 }).enumerate()
            {
                if index > 0 || !data.case.is_repeatable() {
                    data.reset(&mut *entry.contender)?;
                    entry.contender.engine().run(1)?;
                }
                entry.check(data)?;
            }
        }
        Ok(())
    }
}
