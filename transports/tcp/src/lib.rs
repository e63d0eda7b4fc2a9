//! TCP listeners and byte streams.
