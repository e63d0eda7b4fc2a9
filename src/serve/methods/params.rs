//! Reads a request's parameters into structs, with errors that name the parameter.

use std::collections::BTreeMap;
use std::fmt::Display;

use schemars::JsonSchema;
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::Value;

use super::Result;
use crate::rpc::RpcError;

#[derive(Deserialize, JsonSchema)]
pub(super) struct NoParams {}

/// What becomes of parameters that a method does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unknown {
    /// A misspelt `dry_run` must not be passed over.
    Refused,
    Ignored,
    /// Also those that are given by position, as `status` was released.
    IgnoredEvenInAList,
}

/// Named parameters, which are taken out as they are used.
pub(super) struct Params<'a> {
    left: BTreeMap<&'a str, &'a Value>,
    unknown: Unknown,
}

impl<'a> Params<'a> {
    pub fn new(params: Option<&'a Value>, unknown: Unknown) -> Result<Self> {
        let left = match params {
            Some(Value::Object(named)) => named.iter().map(|(name, value)| (name.as_str(), value)).collect(),
            Some(Value::Array(listed)) if !listed.is_empty() && unknown != Unknown::IgnoredEvenInAList => {
                return Err(RpcError::invalid_params("give the parameters by name, in an object"));
            }
            _ => BTreeMap::new(),
        };
        Ok(Self { left, unknown })
    }

    /// Takes out the fields of a struct. It cannot use `#[serde(flatten)]`, with which serde does not name them.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T> {
        T::deserialize(self)
    }

    /// Takes the last struct, after which any parameter is an unknown one.
    pub fn finish<T: DeserializeOwned>(mut self) -> Result<T> {
        let last = self.take()?;
        match self.left.keys().next() {
            Some(name) if self.unknown == Unknown::Refused => {
                Err(RpcError::invalid_params(&format!("this method has no parameter \"{name}\"")))
            }
            _ => Ok(last),
        }
    }
}

impl<'a> Deserializer<'a> for &mut Params<'a> {
    type Error = RpcError;

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value> {
        let given = fields.iter().filter_map(|name| self.left.remove_entry(*name));
        // Many client libraries send null for what the caller has left out.
        visitor.visit_map(Fields(given.filter(|(_, value)| !value.is_null()).rev().collect()))
    }

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value> {
        Err(RpcError::internal("this method's parameters are not a struct of named fields, without `flatten`"))
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// The next to be read is the last.
struct Fields<'a>(Vec<(&'a str, &'a Value)>);

impl<'a> MapAccess<'a> for Fields<'a> {
    type Error = RpcError;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.0.last().map(|(name, _)| seed.deserialize(StrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Result<V::Value> {
        let (name, value) = self.0.pop().expect("serde asks for a value only after its key");
        seed.deserialize(value).map_err(|error| RpcError::invalid_params(&format!("\"{name}\": {error}")))
    }
}

impl de::Error for RpcError {
    fn custom<T: Display>(message: T) -> Self {
        Self::invalid_params(&message.to_string())
    }

    fn missing_field(name: &'static str) -> Self {
        Self::invalid_params(&format!("the parameter \"{name}\" is missing"))
    }
}
