//! A row of the table. The types in its handler's signature give both the parsing and the schemas.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tiderace_engine::manage::Options;

use super::jobs::{JobAnswer, JobParams};
use super::params::{Params, Unknown};
use super::{Methods, Result};
use crate::rpc::Answer;

type Run = dyn Fn(&Methods, Params) -> Result<Answer> + Send + Sync;
pub(super) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Method {
    pub name: &'static str,
    pub summary: &'static str,
    /// The structs whose fields are its parameters.
    pub params: Vec<Describe>,
    pub result: Describe,
    unknown: Unknown,
    run: Box<Run>,
}

#[derive(Deserialize, JsonSchema)]
struct ChangeParams {
    /// Give the steps, and change nothing.
    #[serde(default)]
    dry_run: bool,
    /// Also take the steps that lose something.
    #[serde(default)]
    force: bool,
    /// Refuse the change unless this generation of the config is in force.
    generation: Option<u64>,
}

impl Method {
    pub fn new<P: DeserializeOwned + JsonSchema, R: Serialize + JsonSchema + 'static>(
        name: &'static str,
        summary: &'static str,
        handler: impl Fn(&Methods, P) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        Self::of(name, summary, vec![P::json_schema], move |methods, params| handler(methods, params.finish()?))
    }

    /// It changes nothing, so an unknown parameter does no harm.
    pub fn query<P: DeserializeOwned + JsonSchema, R: Serialize + JsonSchema + 'static>(
        name: &'static str,
        summary: &'static str,
        handler: impl Fn(&Methods, P) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, summary, handler).with(Unknown::Ignored)
    }

    /// It also takes `dry_run`, `force` and `generation`.
    pub fn change<P: DeserializeOwned + JsonSchema, R: Serialize + JsonSchema + 'static>(
        name: &'static str,
        summary: &'static str,
        handler: impl Fn(&Methods, P, Options) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        Self::of(name, summary, vec![P::json_schema, ChangeParams::json_schema], move |methods, mut params| {
            let own = params.take()?;
            let ChangeParams { dry_run, force, generation } = params.finish()?;
            handler(methods, own, Options { dry_run, force, generation })
        })
    }

    /// It also takes `no_wait` and `rate`.
    pub fn job<P: DeserializeOwned + JsonSchema>(
        name: &'static str,
        summary: &'static str,
        handler: impl Fn(&Methods, P, JobParams) -> Result<JobAnswer> + Send + Sync + 'static,
    ) -> Self {
        Self::of(name, summary, vec![P::json_schema, JobParams::json_schema], move |methods, mut params| {
            handler(methods, params.take()?, params.finish()?)
        })
    }

    fn of<R: Serialize + JsonSchema + 'static>(
        name: &'static str,
        summary: &'static str,
        params: Vec<Describe>,
        run: impl Fn(&Methods, Params) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        let run: Box<Run> = Box::new(move |methods, params| run(methods, params).map(Answer::new));
        Self { name, summary, params, result: SchemaGenerator::subschema_for::<R>, unknown: Unknown::Refused, run }
    }

    pub fn with(self, unknown: Unknown) -> Self {
        Self { unknown, ..self }
    }

    pub fn call(&self, methods: &Methods, params: Option<&Value>) -> Result<Answer> {
        (self.run)(methods, Params::new(params, self.unknown)?)
    }
}
