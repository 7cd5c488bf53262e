//! Finds which key was served a text, from fingerprints of responses or from a tenant's watermark.

pub mod fingerprints;
pub(crate) mod secret;
pub mod watermark;
