//! The configuration document, from text or flags to a checked [`Config`].

mod model;

pub use model::*;
