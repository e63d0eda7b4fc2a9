//! The per-core loop: timers, message rings, io_uring and buffers.
