//! Latency histograms that never allocate after they are made.

use hdrhistogram::Histogram;
use schemars::JsonSchema;
use serde::Serialize;

const LONGEST_NANOS: u64 = 600_000_000_000;

pub struct Latency(Histogram<u64>);

/// In microseconds, to two significant figures.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct LatencySummary {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Default for Latency {
    fn default() -> Self {
        let mut histogram = Histogram::new_with_bounds(1, LONGEST_NANOS, 2).expect("constant, valid bounds");
        // Faults its pages in.
        std::hint::black_box(&mut histogram).clear();
        Self(histogram)
    }
}

impl Latency {
    #[inline]
    pub fn record(&mut self, nanos: u64, count: u64) {
        self.0.saturating_record_n(nanos, count);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    pub fn summary(&self) -> LatencySummary {
        let micros = |quantile| self.0.value_at_quantile(quantile) as f64 / 1000.0;
        LatencySummary { p50: micros(0.5), p99: micros(0.99), p999: micros(0.999), max: micros(1.0) }
    }
}
