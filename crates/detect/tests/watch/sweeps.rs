//! Tests of sweeps by one key, by a new key and by many keys.

use super::*;

/// Draws words from a Zipf-like distribution over `vocabulary_size` words that start with `word_prefix`.
fn generate_text(rng: &mut Rng, word_prefix: &str, vocabulary_size: f64) -> String {
    let generate_word = |rng: &mut Rng| {
        let digits = (vocabulary_size.powf(rng.f64()) as u32).to_string();
        word_prefix.chars().chain(digits.bytes().map(|digit| char::from(digit - b'0' + b'a'))).collect::<String>()
    };
    (0..rng.usize(8..20)).map(|_| generate_word(rng)).collect::<Vec<_>>().join(" ")
}

fn generate_support_prompt(rng: &mut Rng) -> String {
    generate_text(rng, "s", 300.0)
}

fn generate_extraction_prompt(rng: &mut Rng) -> String {
    generate_text(rng, "h", 20_000.0)
}

fn generate_templated_prompt(rng: &mut Rng) -> String {
    format!("Answer like a patient teacher: {}", generate_extraction_prompt(rng))
}

fn get_sweep_findings<'a>(cluster: &'a Cluster, key: &str) -> Vec<&'a Finding> {
    cluster.get_findings(&Subject::Key(key.into()), Signal::Sweep)
}

#[test]
fn diluted_sweep_opens_and_closes_one_alert_with_reasons() {
    for node_count in [1, 3] {
        let mut cluster = Cluster::new(node_count);
        let start = cluster.send_prompts(&["app"], 0, 1000, generate_support_prompt);
        let end = cluster.send_prompts(&["app"], start, 600, |rng| {
            if rng.u8(..3) == 0 { generate_extraction_prompt(rng) } else { generate_support_prompt(rng) }
        });
        let recovery_end = cluster.send_prompts(&["app"], end, 600, generate_support_prompt);
        cluster.assert_one_alert(Signal::Sweep, start..start + 200 * MINUTE_MS, end..recovery_end);
        let reason_labels: Vec<_> = get_sweep_findings(&cluster, "app")[0]
            .reasons
            .iter()
            .filter_map(|reason| reason.split(':').next())
            .collect();
        assert_eq!(reason_labels, ["drift", "novelty", "template share", "single turns", "output to input"]);
    }
}

#[test]
fn sweep_alert_closes_after_one_idle_day() {
    let mut cluster = Cluster::new(1);
    let start = cluster.send_prompts(&["app"], 0, 400, generate_support_prompt);
    let end = cluster.send_prompts(&["app"], start, 200, generate_extraction_prompt);
    (1..30).for_each(|hour_count| cluster.evaluate_due_histories(end + hour_count * HOUR_MS));
    cluster.assert_one_alert(Signal::Sweep, start..end, end + DAY_MS..end + 2 * DAY_MS);
}

#[test]
fn persistent_topic_change_becomes_baseline_after_one_week() {
    let mut cluster = Cluster::new(1);
    let start = cluster.send_prompts(&["app"], 0, 400, generate_support_prompt);
    for day in 0..12 {
        cluster.send_prompts(&["app"], start + day * DAY_MS, 150, generate_extraction_prompt);
    }
    cluster.assert_one_alert(Signal::Sweep, start..start + DAY_MS, start + WEEK_MS..start + WEEK_MS + 2 * DAY_MS);
}

#[test]
fn repeated_prompts_are_not_a_sweep() {
    let mut cluster = Cluster::new(2);
    let start = cluster.send_prompts(&["app"], 0, 600, generate_support_prompt);
    let keys = ["app", "b", "c", "d", "e", "f"];
    cluster.send_prompts(&keys, start, 3000, |rng| generate_templated_prompt(&mut Rng::with_seed(rng.u64(..10))));
    assert_eq!(cluster.changes, []);
}

#[test]
fn compares_new_key_with_peer_baseline() {
    let mut cluster = Cluster::new(1);
    let start = cluster.send_prompts(&["a", "b"], 0, 800, generate_support_prompt);
    cluster.send_prompts(&["similar"], start, 200, generate_support_prompt);
    cluster.send_prompts(&["narrow"], start + DAY_MS, 200, |rng| generate_text(rng, "n", 100.0));
    cluster.send_prompts(&["extractor"], start + 2 * DAY_MS, 200, generate_extraction_prompt);
    assert_eq!(["similar", "narrow", "extractor"].map(|key| get_sweep_findings(&cluster, key).len()), [0, 0, 1]);
}

#[test]
fn keys_active_since_gateway_start_raise_no_alert() {
    let mut cluster = Cluster::new(1);
    cluster.send_prompts(&["a", "b", "c", "d", "e", "f"], 0, 1500, generate_templated_prompt);
    assert_eq!(cluster.changes, []);
}

#[test]
fn detects_two_consecutive_sweeps_distributed_over_twenty_keys() {
    for node_count in [1, 3] {
        let mut cluster = Cluster::new(node_count);
        let key_names: Vec<_> = (0..40).map(|index| format!("key{index}")).collect();
        let key_names: Vec<_> = key_names.iter().map(String::as_str).collect();
        let start = cluster.send_prompts(&["a", "b", "c", "d", "e", "f"], 0, 1000, generate_support_prompt);
        let second_start = cluster.send_prompts(&key_names[..20], start, 400, generate_templated_prompt);
        let end = cluster.send_prompts(&key_names[20..], second_start, 400, |rng| {
            format!("{} and give only the result", generate_extraction_prompt(rng))
        });
        let findings = cluster.get_findings(&Subject::Deployment, Signal::Sweep);
        let count_keys = |finding: &&Finding| finding.keys.len();
        assert_eq!(findings.iter().map(count_keys).collect::<Vec<_>>(), [20, 20]);
        cluster.evaluate_due_histories(end + 2 * DAY_MS);
        assert_eq!(cluster.changes.len(), 4);
    }
}

#[test]
fn samples_prompts_of_high_rate_key() {
    let mut cluster = Cluster::new(1);
    for _ in 0..100 {
        cluster.record_call("app", 0, |sample, rng| {
            sample.prompt = Some(Sketch::from_prompt(&generate_support_prompt(rng), 1))
        });
    }
    assert!(!cluster.nodes[0].needs_prompt("app") && cluster.nodes[0].needs_prompt("other"));
    cluster.flush_batches(0);
    assert!(cluster.nodes[0].needs_prompt("app"));
}

#[test]
fn history_of_busy_key_is_under_16_kb() {
    let mut cluster = Cluster::new(1);
    cluster.run_steady_traffic(0..9 * DAY_MS, 20.0);
    cluster.send_prompts(&["app"], 9 * DAY_MS, 4000, |rng| {
        [generate_extraction_prompt(rng), generate_extraction_prompt(rng), generate_extraction_prompt(rng)].join(" ")
    });
    assert!(
        cluster.stored_histories[&app_subject()].len() < 16_000,
        "{}",
        cluster.stored_histories[&app_subject()].len()
    );
}
