//! A scriptable iSCSI initiator for tests and benchmarks.
