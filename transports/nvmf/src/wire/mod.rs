//! The layouts that the transports add to those of [`tiderace_nvme::wire`], by the same conventions.

pub mod rdma;
pub mod tcp;
