use std::collections::HashMap;

use fastrand::Rng;
use spendstop_detect::fingerprint::Secret;
use spendstop_detect::watermark::{DEFAULT_STRENGTH, GreenList, TokenPool, extract_prose};

const SECRET: Secret = [7; 32];
const VOCABULARY_SIZE: u32 = 20_000;

fn parse_biases(json: &str) -> HashMap<u32, f64> {
    serde_json::from_str::<Vec<(u32, f64)>>(json).unwrap().into_iter().collect()
}

/// Simulates a model that samples from three equally likely tokens per step, drawn from a Zipf-like distribution.
fn generate_tokens(rng: &mut Rng, biases: &HashMap<u32, f64>) -> TokenPool {
    let sample_token = |_| {
        let choices = [(); 3].map(|()| {
            let token = f64::from(VOCABULARY_SIZE).powf(rng.f64()) as u32;
            let noise = -(-rng.f64().ln()).ln();
            (token, noise + biases.get(&token).unwrap_or(&0.0))
        });
        choices.into_iter().max_by(|left, right| left.1.total_cmp(&right.1)).unwrap().0
    };
    build_pool((0..1000).map(sample_token))
}

fn build_pool(tokens: impl Iterator<Item = u32>) -> TokenPool {
    let mut pool = TokenPool::default();
    pool.add_tokens(tokens);
    pool
}

#[test]
fn detects_watermark_only_with_matching_list() {
    let mut rng = Rng::with_seed(1);
    let green_list = GreenList::new(&SECRET, "acme");
    let biases = parse_biases(&green_list.format_logit_bias(VOCABULARY_SIZE, DEFAULT_STRENGTH, &[]));
    for _ in 0..20 {
        let marked_pool = generate_tokens(&mut rng, &biases);
        assert!(marked_pool.compute_evidence(&green_list).is_significant(1));
        assert!(!marked_pool.compute_evidence(&GreenList::new(&SECRET, "globex")).is_significant(1));
        assert!(!marked_pool.compute_evidence(&GreenList::new(&[8; 32], "acme")).is_significant(1));
    }
}

#[test]
fn p_values_of_unmarked_text_are_calibrated() {
    let unmarked_pool = generate_tokens(&mut Rng::with_seed(2), &HashMap::new());
    let evidence: Vec<_> =
        (0..2000).map(|index| unmarked_pool.compute_evidence(&GreenList::new(&SECRET, &index.to_string()))).collect();
    let count_at_or_below = |p_value| evidence.iter().filter(|evidence| evidence.p_value <= p_value).count();
    assert!((150..240).contains(&count_at_or_below(0.1)), "{}", count_at_or_below(0.1));
    assert!(count_at_or_below(0.01) <= 32);
    assert!(evidence.iter().filter(|evidence| evidence.is_significant(1)).count() <= 2);
}

#[test]
fn p_value_is_exact_and_ignores_repeated_tokens() {
    let green_list = &GreenList::new(&SECRET, "acme");
    let take_tokens = |is_green, count| (0..).filter(move |token| green_list.contains(*token) == is_green).take(count);
    let mut tokens = build_pool(take_tokens(true, 15).chain(take_tokens(false, 1)));
    tokens.add_tokens(take_tokens(true, 15));
    let evidence = tokens.compute_evidence(green_list);
    assert_eq!((evidence.distinct_count, evidence.green_count, evidence.z_score), (16, 15, 3.5));
    assert!((evidence.p_value - 17.0 / 65_536.0).abs() < 1e-12);

    let empty_evidence = TokenPool::default().compute_evidence(green_list);
    assert_eq!((empty_evidence.z_score, empty_evidence.p_value), (0.0, 1.0));
    let tail_p_value = build_pool(take_tokens(true, 200)).compute_evidence(green_list).p_value;
    assert!((tail_p_value.log2() + 200.0).abs() < 1e-6);
    let large_pool_p_value =
        build_pool(take_tokens(true, 125_000).chain(take_tokens(false, 125_000))).compute_evidence(green_list).p_value;
    assert!((large_pool_p_value - 0.5008).abs() < 1e-4, "{large_pool_p_value}");
}

#[test]
fn significance_threshold_tightens_with_list_count() {
    let green_list = GreenList::new(&SECRET, "acme");
    let evidence = build_pool((0..).filter(|token| green_list.contains(*token)).take(16)).compute_evidence(&green_list);
    assert_eq!([1, 6, 7].map(|list_count| evidence.is_significant(list_count)), [true, true, false]);
}

#[test]
fn logit_bias_matches_green_list_except_for_neutral_tokens() {
    let green_list = GreenList::new(&SECRET, "acme");
    let neutral_tokens =
        [true, false].map(|is_green| (0..).find(|token| green_list.contains(*token) == is_green).unwrap());
    let biases = parse_biases(&green_list.format_logit_bias(VOCABULARY_SIZE, 2.0, &neutral_tokens));
    assert!((9700..10_300).contains(&biases.len()));
    for token in 0..VOCABULARY_SIZE + 64 {
        let green_bias = (token < VOCABULARY_SIZE && green_list.contains(token)).then_some(2.0);
        assert_eq!(biases.get(&token).copied(), if neutral_tokens.contains(&token) { Some(1.43) } else { green_bias });
    }
    assert_eq!(green_list.format_logit_bias(0, 2.0, &neutral_tokens), "[]");
}

/// Text that an earlier version watermarked must remain detectable.
#[test]
fn green_list_is_stable() {
    let green_list = GreenList::new(&SECRET, "acme");
    assert_eq!(
        (60..76).filter(|token| green_list.contains(*token)).collect::<Vec<_>>(),
        [60, 61, 62, 63, 65, 66, 67, 68, 69, 70, 72, 73, 74]
    );
}

#[test]
fn extract_prose_keeps_prose_unchanged() {
    for text in [
        "",
        "# Tides\n\n1. The moon pulls (gently) on the sea; so does the sun.\n- **Spring** tides are the highest.",
        "\"Come in,\" she said. \"It's 5 o'clock.\"\r\n",
        "Wait; listen.\n",
        "月亮牵引着海水。",
    ] {
        assert_eq!(extract_prose(text), text);
    }
}

#[test]
fn extract_prose_removes_code_and_data() {
    for (text, expected_prose) in [
        ("Try this:\n```python\nimport tides\n```\nIt works.", "Try this:\nIt works."),
        ("Before\n````\n```\ninner words\n```\n````\nAfter", "Before\nAfter"),
        ("Cut short:\n  ~~~\nimport tides", "Cut short:\n"),
        ("Call `high_tide()` first, or press the ` key.", "Call  first, or press the  key."),
        ("```one line``` and more\nAfter", " and more\nAfter"),
        ("Result:\n{\n  \"port\": \"a long and wordy value\",\n  \"tides\": [\n    1,\n    2\n  ]\n}\n", "Result:\n"),
        ("So:\nlet height = tides[0];\nif calm {\n<p>Low water</p>\n| port | time |\n", "So:\n"),
    ] {
        assert_eq!(extract_prose(text), expected_prose);
    }
}
