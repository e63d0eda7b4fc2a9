//! End-to-end tests: each runs the real program, without root, on a loopback port of its own.

mod access;
mod bench;
mod clients;
mod commands;
mod conformance;
mod damage;
mod faults;
mod load;
mod login;
mod management;
mod program;
mod session;
mod start_errors;
mod support;
mod volumes;
