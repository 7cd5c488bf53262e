//! Detectors for abuse that stays within the limits: agent loops, prompt injection, usage anomalies and extraction
//! sweeps. Fingerprints and watermarks trace the provenance of a text.
//!
//! This crate performs no I/O and reads no clock.

pub mod fingerprint;
pub mod loops;
pub mod screen;
pub mod watch;
pub mod watermark;
