//! Checks values against the part of JSON Schema draft 7 that the OpenRPC document uses.

use serde_json::Value;

pub fn resolve<'a>(document: &'a Value, reference: &Value) -> Option<&'a Value> {
    document.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// Panics at a keyword that it does not know, so that none passes unchecked.
pub fn check(document: &Value, schema: &Value, value: &Value) -> Result<(), String> {
    if let Some(admits_all) = schema.as_bool() {
        return if admits_all { Ok(()) } else { Err(format!("{value} has no place here")) };
    }
    let check_part = |place: &str, schema: &Value, part: &Value| {
        check(document, schema, part).map_err(|problem| format!("{place}: {problem}"))
    };
    let fields = || value.as_object().into_iter().flatten();
    for (keyword, rule) in schema.as_object().unwrap() {
        let choices = rule.as_array().map_or(std::slice::from_ref(rule), Vec::as_slice);
        let matches = || choices.iter().filter(|choice| check(document, choice, value).is_ok()).count();
        let holds = match keyword.as_str() {
            "description" | "title" | "default" | "format" => true,
            "type" => choices.iter().any(|name| has_type(value, name.as_str().unwrap())),
            "const" => value == rule,
            "enum" => choices.contains(value),
            "minimum" => !value.is_number() || value.as_f64() >= rule.as_f64(),
            "maximum" => !value.is_number() || value.as_f64() <= rule.as_f64(),
            "required" => !value.is_object() || choices.iter().all(|name| value.get(name.as_str().unwrap()).is_some()),
            "anyOf" => matches() > 0,
            "oneOf" => matches() == 1,
            "allOf" => {
                choices.iter().try_for_each(|schema| check(document, schema, value))?;
                continue;
            }
            "$ref" => {
                check(document, resolve(document, rule).unwrap(), value)?;
                continue;
            }
            "items" => {
                for (index, item) in value.as_array().into_iter().flatten().enumerate() {
                    check_part(&index.to_string(), rule, item)?;
                }
                continue;
            }
            "properties" => {
                for (name, field) in fields().filter(|(name, _)| rule.get(name).is_some()) {
                    check_part(name, &rule[name], field)?;
                }
                continue;
            }
            "additionalProperties" => {
                for (name, field) in fields().filter(|(name, _)| schema["properties"].get(name).is_none()) {
                    check_part(name, rule, field)?;
                }
                continue;
            }
            _ => panic!("teach this check the keyword {keyword}"),
        };
        if !holds {
            return Err(format!("{value} breaks \"{keyword}\": {rule}"));
        }
    }
    Ok(())
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => name == "number" || (name == "integer" && !number.is_f64()),
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}
