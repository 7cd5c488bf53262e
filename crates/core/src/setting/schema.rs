//! The JSON Schemas of the setting types.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::{Count, Patterns, Period, Share, Size, Switch};

/// Implements `JsonSchema` with a literal schema, for a type that has a custom `Deserialize`.
#[macro_export]
macro_rules! impl_json_schema {
    ($name:ty, $($schema:tt)*) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($($schema)*)
            }
        }
    };
}

impl_json_schema!(Period, { "type": "string", "description": "A duration with a unit, such as 30s, 15m or 90d." });
impl_json_schema!(Patterns, { "type": "array", "items": { "type": "string" }, "description": "Name patterns, in which * matches any text and a leading ! excludes." });
impl_json_schema!(Share, { "type": ["number", "string"], "minimum": 0, "maximum": 1, "description": "0.8, or 80% as a string." });

impl<const MIN: u64, const MAX: u64> JsonSchema for Count<MIN, MAX> {
    fn schema_name() -> Cow<'static, str> {
        format!("Count{MIN}To{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "integer", "minimum": MIN, "maximum": MAX })
    }
}

impl<const MAX: u64> JsonSchema for Size<MAX> {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "integer"], "description": "A number of bytes, such as 32KiB." })
    }
}

impl<T: JsonSchema> JsonSchema for Switch<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("FlagOr{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "type": "boolean" }, generator.subschema_for::<T>()] })
    }
}
