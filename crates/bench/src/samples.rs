//! The times of a cell, in bounded memory.

use crate::results::CallTime;

/// Past this, only every second time is kept, then every fourth, and so on.
const MOST_KEPT: usize = 1 << 20;

pub(crate) struct Samples {
    pub kept: Vec<CallTime>,
    limit: usize,
    seen: usize,
    stride: usize,
    /// Over all times, kept or not, of the time after the last arrival.
    pub least: f64,
    pub most: f64,
    total: f64,
    calls: usize,
}

/// The least value that is not below so large a share of them.
pub(crate) fn quantiles<const N: usize>(values: impl IntoIterator<Item = f64>, shares: [f64; N]) -> [f64; N] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    let index = |share: f64| ((share * values.len() as f64) as usize).min(values.len().saturating_sub(1));
    shares.map(|share| values.get(index(share)).copied().unwrap_or(f64::NAN))
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantiles(values, [0.5])[0]
}

impl Samples {
    pub fn new(keeps_all: bool) -> Self {
        let limit = if keeps_all { usize::MAX } else { MOST_KEPT };
        Self {
            kept: Vec::new(),
            limit,
            seen: 0,
            stride: 1,
            least: f64::INFINITY,
            most: 0.0,
            total: 0.0,
            calls: 0,
        }
    }

    /// Adds the mean time of so many calls.
    pub fn add(&mut self, time: CallTime, calls: usize) {
        (self.least, self.most) = (self.least.min(time.after_late), self.most.max(time.after_late));
        (self.total, self.calls) = (self.total + time.after_late * calls as f64, self.calls + calls);
        if self.kept.len() == self.limit {
            self.kept = self.kept.iter().copied().step_by(2).collect();
            self.stride *= 2;
        }
        self.kept.extend(self.seen.is_multiple_of(self.stride).then_some(time));
        self.seen += 1;
    }

    pub fn mean(&self) -> f64 {
        self.total / self.calls as f64
    }

    pub fn quantiles<const N: usize>(&self, shares: [f64; N]) -> [f64; N] {
        quantiles(self.kept.iter().map(|time| time.after_late), shares)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_extremes_the_mean_and_the_quantiles() {
        let (mut samples, count) = (Samples::new(false), 5 * MOST_KEPT);
        (1..=count).for_each(|time| samples.add(CallTime { seconds: 0.0, after_late: time as f64 }, 1));
        let ([median, p99], count) = (samples.quantiles([0.5, 0.99]), count as f64);
        assert!(samples.kept.len() <= MOST_KEPT);
        assert_eq!([samples.least, samples.most, samples.mean()], [1.0, count, (count + 1.0) / 2.0]);
        assert!((median / count - 0.5).abs() < 1e-5 && (p99 / count - 0.99).abs() < 1e-5);
    }
}
