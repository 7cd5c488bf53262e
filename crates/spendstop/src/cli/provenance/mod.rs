//! `spendstop provenance`: finds the keys that were served a text, by fingerprint and watermark.

mod dataset;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use http::Method;
use serde_json::{Value, json};

use super::client::Client;
use crate::admin::MAX_PROVENANCE_TEXTS;
use crate::cli::table::{self, format_row};
use crate::cli::text::{escape_control_characters, format_value};

#[derive(Args)]
pub struct ProvenanceArgs {
    /// A text file, or a .jsonl, .json, .csv or .tsv dataset with one text per record; - reads standard input
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ProvenanceArgs {
    pub async fn run(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        let texts = dataset::read_texts(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
        ensure!(texts.iter().any(|text| !text.trim().is_empty()), "{} has no text", self.file.display());
        ensure!(
            texts.len() <= MAX_PROVENANCE_TEXTS,
            "{} has {} records; split it into files of at most {MAX_PROVENANCE_TEXTS}",
            self.file.display(),
            texts.len()
        );
        let response = client.request_json(Method::POST, "/admin/provenance", Some(json!({ "texts": texts }))).await?;
        if self.json { writeln!(out, "{response:#}") } else { print_report(&response, texts.len(), out) }
            .map_err(Into::into)
    }
}

fn print_report(response: &Value, text_count: usize, out: &mut impl Write) -> std::io::Result<()> {
    let matches = response["matches"].as_array().map_or(&[][..], Vec::as_slice);
    let fingerprint_count = &response["fingerprints"];
    match matches {
        [] if fingerprint_count == 0 => {
            writeln!(out, "There are no fingerprints. Set `fingerprint = true` in a policy to record them.")?
        }
        [] => writeln!(out, "None of {fingerprint_count} fingerprinted responses matches.")?,
        _ => {
            let mut rows =
                vec![format_row([&"KEY", &"CONFIDENCE", &"FIRST SERVED", &"LAST SERVED", &"TEXTS", &"BEST SHARE"])];
            rows.extend(matches.iter().map(|key_match| {
                let [key, confidence, first_served, last_served] =
                    ["key", "confidence", "first_served", "last_served"].map(|name| format_value(&key_match[name]));
                let share = format!("{:.0}%", key_match["share"].as_f64().unwrap_or_default() * 100.0);
                format_row([
                    &key,
                    &confidence,
                    &first_served,
                    &last_served,
                    &format!("{} of {text_count}", key_match["texts"]),
                    &share,
                ])
            }));
            table::print_table(out, 4, &rows)?;
            writeln!(out, "\nA match shows that a key was served the text, not that its owner redistributed it.")?;
        }
    }
    if let Some(error) = response["watermark_error"].as_str() {
        writeln!(out, "The watermark could not be tested: {}.", escape_control_characters(error))?;
    }
    for watermark in response["watermarks"].as_array().into_iter().flatten() {
        let owner = escape_control_characters(&format!(
            "{} `{}`",
            format_value(&watermark["scope"]),
            format_value(&watermark["name"])
        ));
        let p_value = watermark["p_value"].as_f64();
        let conclusion = if watermark["found"] == true {
            "The text has the watermark of"
        } else {
            "The text has no watermark; the closest match is"
        };
        let green_count = &watermark["green_tokens"];
        let distinct_count = &watermark["distinct_tokens"];
        writeln!(
            out,
            "{conclusion} {owner}: {green_count} of {distinct_count} distinct tokens are green, p = {:.1e}.",
            p_value.unwrap_or(1.0)
        )?;
    }
    Ok(())
}
