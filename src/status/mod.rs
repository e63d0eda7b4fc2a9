//! Lays out a status: as text for people, and as metrics for Prometheus.

mod metrics;
mod render;
mod table;

pub use self::metrics::metrics;
pub use self::render::{columns, describe_pause, render, render_connection};
pub use self::table::{Column, items, table};
