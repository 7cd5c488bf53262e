//! The `[plans.NAME]` tables.

use std::path::{Path, PathBuf};

use jsonschema::{PatternOptions, Validator};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use spendstop_core::money::Usd;
use spendstop_core::setting::{Count, SettingsError};

const MAX_SCHEMA_BYTES: u64 = 1 << 20;
/// The size limit of the compiled regex for one `pattern` keyword.
const MAX_COMPILED_PATTERN_BYTES: usize = 2 << 20;

/// The schema and limits that a planner's output must satisfy.
#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub schema: Validator,
    /// Whether the schema has references. Only such a schema can make validation of a small plan slow.
    pub has_references: bool,
    /// The maximum number of retries after an invalid plan.
    pub max_replans: u64,
    /// The expected cost of executing one item.
    pub item_cost: Option<Usd>,
    /// A JSON pointer to the array of items. `None` counts every top-level array of the plan.
    pub items_pointer: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table that describes a plan")]
pub struct PlanTable {
    /// The file with the JSON Schema that a plan must satisfy.
    schema: PathBuf,
    /// The maximum number of retries after an invalid plan.
    replans: Option<Count<0, 10>>,
    /// The expected cost of executing one item, in dollars.
    item_cost: Option<Usd>,
    /// A JSON pointer to the array of items. By default every top-level array of the plan is counted.
    items: Option<String>,
}

impl PlanTable {
    pub fn resolve(self, name: &str, base_dir: &Path) -> Result<Plan, SettingsError> {
        if self.items.as_ref().is_some_and(|pointer| !pointer.is_empty() && !pointer.starts_with('/')) {
            return Err(SettingsError::new(&["plans", name, "items"], r#"expected a JSON pointer, such as "/tasks""#));
        }
        let schema_path = base_dir.join(&self.schema);
        let to_schema_error = |cause| {
            SettingsError::new(&["plans", name, "schema"], format!("cannot use {}: {cause}", schema_path.display()))
        };
        let schema_json = read_json(&schema_path).map_err(to_schema_error)?;
        let max_replans = self.replans.map_or(1, |count| count.0);
        let schema = compile_schema(&schema_json).map_err(to_schema_error)?;
        let schema_text = schema_json.to_string();
        let has_references =
            ["$ref", "$dynamicRef", "$recursiveRef"].iter().any(|keyword| schema_text.contains(keyword));
        Ok(Plan {
            name: name.to_owned(),
            schema,
            has_references,
            max_replans,
            item_cost: self.item_cost,
            items_pointer: self.items,
        })
    }
}

fn read_json(path: &Path) -> Result<Value, String> {
    if path.metadata().is_ok_and(|metadata| metadata.len() > MAX_SCHEMA_BYTES) {
        return Err("the file is larger than 1 MiB".to_owned());
    }
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| format!("the file is not JSON: {error}"))
}

fn compile_schema(schema: &Value) -> Result<Validator, String> {
    // The `regex` engine matches in linear time for every pattern, which prevents catastrophic backtracking.
    let options = jsonschema::options()
        .offline()
        .with_pattern_options(PatternOptions::regex().size_limit(MAX_COMPILED_PATTERN_BYTES));
    options.build(schema).map_err(|error| match error.kind() {
        jsonschema::error::ValidationErrorKind::Referencing(_) => {
            format!("a `$ref` or `$schema` must point into the same file, not to a URL or another file ({error})")
        }
        _ if error.to_string().contains("regex") => {
            format!(
                "at {}, {error}; a pattern must have no look-around, no back-reference and no very large repetition",
                error.instance_path()
            )
        }
        _ => format!("the file is not a JSON Schema: at {}, {error}", error.instance_path()),
    })
}
