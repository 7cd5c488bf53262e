//! Writes the o200k token table: the tokens in rank order, each prefixed with its length in one byte.

use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let tokenizer = tiktoken_rs::o200k_base()?;
    let mut table = Vec::new();
    for token in (0..).map_while(|rank| tokenizer.decode_bytes(&[rank]).ok()) {
        table.push(u8::try_from(token.len())?);
        table.extend(token);
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("o200k"), table)?;
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
