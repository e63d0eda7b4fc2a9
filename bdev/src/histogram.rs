//! A volume's latencies, in few enough buckets that every core can keep them for every volume.

use std::ops::AddAssign;

use tiderace_reactor::{LatencySummary, wide};

const BUCKETS: usize = 24;
/// The first bucket ends at 2 to this power, in microseconds.
const FIRST_POWER: u32 = 2;

/// Each bucket ends at twice the latency of the one before it, from 4 µs to 17 s. The last has no end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    pub buckets: [u64; BUCKETS],
    pub sum_ns: u64,
}

impl Histogram {
    /// The longest latency in a bucket. `None` for the last.
    pub fn bound_us(bucket: usize) -> Option<u64> {
        (bucket < BUCKETS - 1).then(|| 1 << FIRST_POWER << bucket)
    }

    #[inline]
    pub fn record(&mut self, nanos: u64, count: u64) {
        // A latency that is just a bound belongs to the bucket that ends there.
        let in_first_bounds = nanos.saturating_sub(1) / (1000 << FIRST_POWER);
        let bucket = wide(u64::BITS - in_first_bounds.leading_zeros());
        self.buckets[bucket.min(BUCKETS - 1)] += count;
        self.sum_ns = self.sum_ns.wrapping_add(nanos.wrapping_mul(count));
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// An estimate, which takes the latencies in a bucket to be evenly spread. `None` if there are none.
    pub fn quantile_us(&self, quantile: f64) -> Option<f64> {
        let rank = quantile * self.count() as f64;
        let mut below = 0.0;
        for (bucket, &count) in self.buckets.iter().enumerate().filter(|(_, count)| **count > 0) {
            let count = count as f64;
            if below + count >= rank {
                let low = bucket.checked_sub(1).and_then(Self::bound_us).unwrap_or(0) as f64;
                let high = Self::bound_us(bucket).map_or(low, |bound| bound as f64);
                return Some(low + (high - low) * (rank - below) / count);
            }
            below += count;
        }
        None
    }

    pub fn summary(&self) -> LatencySummary {
        let micros = |quantile| (self.quantile_us(quantile).unwrap_or(0.0) * 10.0).round() / 10.0;
        LatencySummary { p50: micros(0.5), p99: micros(0.99), p999: micros(0.999), max: micros(1.0) }
    }
}

impl AddAssign<&Self> for Histogram {
    fn add_assign(&mut self, other: &Self) {
        for (count, more) in self.buckets.iter_mut().zip(other.buckets) {
            *count += more;
        }
        self.sum_ns = self.sum_ns.wrapping_add(other.sum_ns);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct VolumeLatency {
    pub reads: Histogram,
    pub writes: Histogram,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_is_in_the_first_bucket_whose_bound_it_does_not_pass() {
        let bucket_of = |nanos| {
            let mut histogram = Histogram::default();
            histogram.record(nanos, 1);
            histogram.buckets.iter().position(|&count| count == 1).unwrap()
        };
        for bucket in 0..BUCKETS - 1 {
            let bound = Histogram::bound_us(bucket).unwrap() * 1000;
            assert_eq!([bucket_of(bound), bucket_of(bound + 1)], [bucket, bucket + 1]);
        }
        assert_eq!([bucket_of(0), bucket_of(u64::MAX)], [0, BUCKETS - 1]);
    }

    #[test]
    fn percentiles_lie_in_the_buckets_of_the_true_ones() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile_us(0.5), None);
        histogram.record(100_000, 980);
        histogram.record(5_000_000, 19);
        histogram.record(60_000_000_000, 1);
        let LatencySummary { p50, p99, max, .. } = histogram.summary();
        assert!((64.0..=128.0).contains(&p50) && (4096.0..=8192.0).contains(&p99), "{p50} {p99}");
        assert_eq!(max, 16_777_216.0);
        assert_eq!((histogram.count(), histogram.sum_ns), (1000, 60_193_000_000));
    }
}
