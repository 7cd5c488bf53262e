//! The admin API and the dashboard. The CLI is a client of this API, so each operation has one implementation.

pub mod access;
mod alerts;
mod auth;
mod budgets;
mod controls;
mod dashboard;
mod error;
mod extract;
mod keys;
mod limits_patch;
mod openapi;
mod pagination;
mod provenance;
mod reports;
mod response;
mod routes;
mod runs;
mod state;
mod status;
mod tenants;
mod validation;
mod write_off;

pub use self::auth::require_tokens;
pub use self::provenance::MAX_PROVENANCE_TEXTS;
pub use self::routes::{build_router, generate_openapi};
pub use self::state::AdminMode;
