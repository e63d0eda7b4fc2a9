//! The OpenRPC document, made from the table of methods and the table of error codes.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::method::{Describe, Method};
use super::params::NoParams;
use super::table::TABLE;
use super::{Methods, Result};
use crate::rpc::ErrorCode;

pub fn openrpc_document() -> Value {
    // OpenRPC 1.3 is built on this draft.
    let settings = SchemaSettings::draft07().with(|it| it.definitions_path = "/components/schemas".into());
    // A type has another schema when it is read than when it is written, so only results share theirs.
    let mut read = settings.clone().for_deserialize().with(|it| it.inline_subschemas = true).into_generator();
    let mut written = settings.for_serialize().into_generator();
    let methods = Vec::from_iter(TABLE.iter().map(|method| {
        json!({
            "name": method.name,
            "summary": method.summary,
            "paramStructure": "by-name",
            "params": describe_params(method, &mut read),
            "result": { "name": "result", "schema": schema_of(method.result, &mut written) },
        })
    }));
    let errors = ErrorCode::ALL.iter();
    let errors =
        errors.map(|&(code, meaning)| (format!("{code:?}"), json!({ "code": code as i64, "message": meaning })));
    json!({
        "openrpc": "1.3.2",
        "info": {
            "title": "Tiderace",
            "description": "JSON-RPC 2.0 on a Unix socket, one message to a line. A null parameter counts as absent.",
            "version": env!("CARGO_PKG_VERSION"),
        },
        "methods": methods,
        "components": { "schemas": written.take_definitions(true), "errors": Map::from_iter(errors) },
    })
}

pub(super) fn discover(_: &Methods, _: NoParams) -> Result<Document> {
    Ok(Document(openrpc_document()))
}

/// An OpenRPC document.
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub(super) struct Document(#[schemars(with = "Map<String, Value>")] Value);

fn schema_of(describe: Describe, generator: &mut SchemaGenerator) -> Value {
    let mut schema = describe(generator);
    // These turn it into the chosen draft. The generator applies them by itself only to root and shared schemas.
    for transform in generator.transforms_mut() {
        transform.transform(&mut schema);
    }
    schema.to_value()
}

fn describe_params(method: &Method, generator: &mut SchemaGenerator) -> Vec<Value> {
    let mut params = Vec::new();
    for &describe in &method.params {
        let object = schema_of(describe, generator);
        for (name, schema) in object["properties"].as_object().into_iter().flatten() {
            let is_required = object["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
            let mut param = json!({ "name": name, "required": is_required, "schema": schema });
            if let Some(description) = param["schema"].as_object_mut().and_then(|it| it.remove("description")) {
                param["description"] = description;
            }
            params.push(param);
        }
    }
    // OpenRPC wants the required ones first.
    params.sort_by_key(|param| param["required"] == false);
    params
}
