//! Generates a policy setting's raw field, resolved field, merge rule and watch-mode value from one declaration.

/// Each entry is `NAME: RAW_TYPE => RESOLVED_TYPE`, the types of the setting in the file and in a `Policy`. Its doc
/// comment is also its description in the JSON Schema. Two optional functions may follow:
///
/// - `merge` combines the inherited value with the configured one. By default the configured value replaces it.
/// - `watch` derives the setting's watch-mode value from the policy. By default the value is unchanged.
macro_rules! declare_settings {
    ($(
        $(#[$doc:meta])*
        $vis:vis $name:ident: $raw_type:ty => $resolved_type:ty $(, merge: $merge:expr)? $(, watch: $watch:expr)?;
    )*) => {
        /// A resolved policy. The default value allows nothing, and is the base to which a preset is applied.
        #[derive(Clone, Debug, Default)]
        pub struct Policy {
            pub name: Arc<str>,
            pub limits: Arc<Limits>,
            /// The limits of each end user of a key.
            pub user: Option<Arc<Limits>>,
            /// The model allowlist of a minted key. A model must match both this and `models`.
            pub narrowed_models: Option<Patterns>,
            /// In watch mode, the configured policy. Calls are evaluated against it, and then served under `self`.
            pub shadow_policy: Option<Arc<Policy>>,
            $($(#[$doc])* $vis $name: $resolved_type,)*
        }

        /// One `[policies.NAME]` table.
        #[derive(Clone, Debug, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, expecting = "a table of a policy's limits")]
        pub struct PolicySettings {
            /// The policy from which this one inherits. The default is the preset `chat`.
            pub(super) extends: Option<String>,
            /// The maximum number of calls per key.
            pub(super) requests: Option<Windows<Quantity>>,
            /// The maximum number of input and output tokens per key.
            pub(super) tokens: Option<Windows<Quantity>>,
            /// The maximum spend per key, in dollars.
            pub(super) spend: Option<Windows<Usd>>,
            /// The maximum number of calls in flight or waiting per key.
            pub(super) concurrency: Option<Count>,
            /// The quotas of each end user of a key.
            pub(super) user: Option<UserSettings>,
            $($(#[$doc])* pub(super) $name: Option<$raw_type>,)*
        }

        impl Policy {
            pub(super) fn with_declared_overrides(mut self, overrides: &PolicySettings) -> Self {
                $(if let Some(raw_value) = &overrides.$name {
                    let merge: fn($resolved_type, $raw_type) -> $resolved_type =
                        $crate::policy::declare::merge_or_replace!($($merge)?);
                    let raw_value: $raw_type = Clone::clone(raw_value);
                    self.$name = merge(self.$name, raw_value);
                })*
                self
            }

            pub(super) fn with_watch_settings(&self) -> Self {
                let mut watch_policy = self.clone();
                $($(watch_policy.$name = ($watch as fn(&Self) -> $resolved_type)(self);)?)*
                watch_policy
            }
        }
    };
}

macro_rules! merge_or_replace {
    () => {
        |_, raw_value| raw_value.into()
    };
    ($merge:expr) => {
        $merge
    };
}

pub(super) use {declare_settings, merge_or_replace};
