//! Connects the test oracles of `spendstop-protocol` to libFuzzer.

#[path = "../../crates/protocol/tests/oracles/mod.rs"]
pub mod oracles;

use oracles::Rng;

/// Applies either a libFuzzer mutation or one that keeps the JSON well formed, with equal probability.
pub fn mutate(seeds: &[Vec<u8>], data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut input = data[..size].to_vec();
    let mut rng = Rng(seed.into());
    if rng.next_index(2) == 0 {
        return libfuzzer_sys::fuzzer_mutate(data, size, max_size);
    }
    oracles::mutate::mutate(&mut input, seeds, &mut rng);
    input.truncate(max_size);
    data[..input.len()].copy_from_slice(&input);
    input.len()
}

/// Defines the fuzz target and the mutator for the oracle module and the seed directory `$name`.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        static SEEDS: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(|| {
            $crate::oracles::mutate::load_seeds(concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/", stringify!($name)))
        });

        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            $crate::oracles::$name::check(input);
        });
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            $crate::mutate(&SEEDS, data, size, max_size, seed)
        });
    };
}
