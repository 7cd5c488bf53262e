use fastrand::Rng;
use spendstop_detect::fingerprint::{Confidence, Fingerprint, Match, Search, Secret};

const SECRET: Secret = [7; 32];

/// Draws words from a Zipf-like distribution, so that unrelated texts share some shingles.
fn generate_text(rng: &mut Rng, word_count: usize) -> String {
    (0..word_count).map(|_| format!("w{}", 5000_f64.powf(rng.f64()) as u32)).collect::<Vec<_>>().join(" ")
}

fn replace_random_words(rng: &mut Rng, text: &str) -> String {
    text.split(' ').map(|word| if rng.f64() < 0.2 { "thing" } else { word }).collect::<Vec<_>>().join(" ")
}

fn take_excerpt(text: &str, start_index: usize, word_count: usize) -> String {
    text.split(' ').skip(start_index).take(word_count).collect::<Vec<_>>().join(" ")
}

fn build_fingerprint(response: &str) -> Fingerprint {
    Fingerprint::from_response(&SECRET, response, [].into_iter()).unwrap()
}

/// Uses the index of each response as the time at which it was served.
fn find_matches(responses: &[(impl AsRef<str>, impl AsRef<str>)], queries: &[String]) -> Vec<Match> {
    let mut search = Search::new(&SECRET, queries);
    for (time, (key, response)) in (0..).zip(responses) {
        search.compare_fingerprint(key.as_ref(), time, &build_fingerprint(response.as_ref()));
    }
    search.into_matches()
}

fn find_matching_keys(responses: &[(impl AsRef<str>, impl AsRef<str>)], query: &str) -> Vec<String> {
    find_matches(responses, &[query.to_owned()]).into_iter().map(|key_match| key_match.key).collect()
}

#[test]
fn traces_edited_texts_and_no_others() {
    let mut rng = Rng::with_seed(1);
    let responses: Vec<_> = (0..3000).map(|index| (format!("key{index}"), generate_text(&mut rng, 80))).collect();
    let mut queries: Vec<_> =
        responses[..300].iter().map(|(_, response)| replace_random_words(&mut rng, response)).collect();
    queries.extend((0..3000).map(|_| generate_text(&mut rng, 80)));
    let matches = find_matches(&responses, &queries);
    assert!(matches.len() >= 294, "{} traced", matches.len());
    for key_match in matches {
        assert_eq!((key_match.text_count, key_match.key), (1, format!("key{}", key_match.top_examples[0].0)));
    }
}

#[test]
fn ignores_case_punctuation_spacing_and_invisible_characters() {
    let response =
        "Don't cross the Straße at dusk: the ferry's late, the lamps are out, and nobody at the inn waits up.";
    let variant = "**DONT** cr\u{200b}oss ＴＨＥ STRASSE\n\nat dusk — the ferry’s late… the _lamps_ are out\tand nobody \
                   at the inn waits up!!";
    assert_eq!(build_fingerprint(response), build_fingerprint(variant));
}

#[test]
fn traces_a_script_without_spaces() {
    let mut rng = Rng::with_seed(2);
    let mut generate_words =
        || -> Vec<String> { (0..60).map(|_| (0..2).map(|_| rng.char('一'..='伀')).collect()).collect() };
    let mut response = generate_words();
    let unrelated_response = generate_words();
    let responses = [("ann", response.concat())];
    response.iter_mut().step_by(5).for_each(|word| *word = "那个，".to_owned());
    assert_eq!(find_matching_keys(&responses, &response.concat()), ["ann"]);
    assert!(find_matching_keys(&responses, &unrelated_response.concat()).is_empty());
}

#[test]
fn finds_excerpts_and_embedded_responses() {
    let mut rng = Rng::with_seed(3);
    let responses = [("ann", generate_text(&mut rng, 450))];
    let response = &responses[0].1;
    let prefix = generate_text(&mut rng, 3000);
    let suffix = generate_text(&mut rng, 3000);
    assert_eq!(find_matching_keys(&responses, &take_excerpt(response, 100, 20)), ["ann"]);
    assert_eq!(
        find_matching_keys(&responses, &format!("{prefix} {} {suffix}", replace_random_words(&mut rng, response))),
        ["ann"]
    );
    assert_eq!(
        find_matching_keys(&responses, &format!("{prefix} {} {suffix}", take_excerpt(response, 100, 50))),
        ["ann"]
    );
}

#[test]
fn scattered_phrases_do_not_match() {
    let mut rng = Rng::with_seed(4);
    let responses = [("ann", generate_text(&mut rng, 400))];
    let phrases = (0..80)
        .map(|index| format!("{} {} ", take_excerpt(&responses[0].1, 5 * index, 5), generate_text(&mut rng, 200)));
    assert!(find_matching_keys(&responses, &phrases.collect::<String>()).is_empty());
}

#[test]
fn long_query_matches_every_embedded_response() {
    let mut rng = Rng::with_seed(5);
    let responses: Vec<_> = (0..200).map(|index| (format!("key{index}"), generate_text(&mut rng, 60) + " ")).collect();
    let concatenated_text: String = responses.iter().map(|(_, response)| response.as_str()).collect();
    assert_eq!(find_matching_keys(&responses, &concatenated_text).len(), 200);
}

#[test]
fn sampled_fingerprint_of_long_response_matches_excerpts() {
    let mut rng = Rng::with_seed(6);
    let responses = [("ann", generate_text(&mut rng, 20_000))];
    assert!(build_fingerprint(&responses[0].1).to_bytes().len() <= 2048);
    assert_eq!(find_matching_keys(&responses, &replace_random_words(&mut rng, &responses[0].1)), ["ann"]);
    assert_eq!(find_matching_keys(&responses, &take_excerpt(&responses[0].1, 7000, 500)), ["ann"]);
    assert!(find_matching_keys(&responses, &generate_text(&mut rng, 20_000)).is_empty());
}

#[test]
fn excludes_prompt_text_from_fingerprint() {
    let mut rng = Rng::with_seed(7);
    let quoted_text = generate_text(&mut rng, 200);
    let generated_text = generate_text(&mut rng, 40);
    let iter_prompt_texts = || ["Repeat this.", &quoted_text].into_iter();
    assert_eq!(Fingerprint::from_response(&SECRET, &quoted_text, iter_prompt_texts()), None);
    let mut search = Search::new(&SECRET, &[quoted_text.clone(), generated_text.clone()]);
    search.compare_fingerprint(
        "ann",
        5,
        &Fingerprint::from_response(&SECRET, &format!("{quoted_text} {generated_text}"), iter_prompt_texts()).unwrap(),
    );
    assert_eq!(search.into_matches()[0].top_examples, [(1, 5, 1.0)]);
}

#[test]
fn boilerplate_neither_matches_nor_masks_a_key() {
    for key_count in [3, 100] {
        let mut rng = Rng::with_seed(8);
        let notice = generate_text(&mut rng, 60);
        let responses: Vec<_> = (0..key_count)
            .map(|index| (format!("key{index}"), format!("{notice} {}", generate_text(&mut rng, 40))))
            .collect();
        assert!(find_matching_keys(&responses, &format!("{notice} {}", generate_text(&mut rng, 40))).is_empty());
        for (key, response) in [&responses[0], &responses[key_count - 1]] {
            assert_eq!(find_matching_keys(&responses, response), [key.as_str()]);
        }
    }
}

#[test]
fn response_served_to_two_keys_matches_both_with_low_confidence() {
    let mut rng = Rng::with_seed(9);
    let response = generate_text(&mut rng, 120);
    let find_confidences = |responses: &[(&str, &String)], query: &String| -> Vec<_> {
        find_matches(responses, std::slice::from_ref(query))
            .into_iter()
            .map(|key_match| (key_match.key, key_match.confidence))
            .collect()
    };
    let expected_matches = [("bob".to_owned(), Confidence::Low), ("ann".to_owned(), Confidence::Low)];
    assert_eq!(find_confidences(&[("bob", &response)], &response), [("bob".to_owned(), Confidence::High)]);
    assert_eq!(
        find_confidences(&[("bob", &response), ("ann", &response)], &replace_random_words(&mut rng, &response)),
        expected_matches
    );
    assert_eq!(
        find_confidences(&[("bob", &response), ("ann", &format!("Certainly. {response}"))], &response),
        expected_matches
    );
}

#[test]
fn weak_candidates_do_not_evict_a_strong_candidate() {
    let mut rng = Rng::with_seed(14);
    let greeting = generate_text(&mut rng, 30);
    let story = generate_text(&mut rng, 60);
    let mut responses: Vec<_> =
        (0..500).map(|_| ("ann", format!("{greeting} {}", generate_text(&mut rng, 60)))).collect();
    responses.insert(250, ("bob", story.clone()));
    assert_eq!(find_matching_keys(&responses, &format!("{greeting} {story}")), ["bob", "ann"]);
}

#[test]
fn response_served_to_many_keys_matches_none() {
    let response = generate_text(&mut Rng::with_seed(10), 40);
    let responses: Vec<_> = (0..100).map(|index| (format!("key{index}"), &response)).collect();
    assert!(find_matching_keys(&responses, &response).is_empty());
}

#[test]
fn aggregates_matches_per_key() {
    let mut rng = Rng::with_seed(11);
    let mut responses: Vec<_> =
        (0..40).map(|index| (if index < 5 { "ann" } else { "bob" }, generate_text(&mut rng, 50))).collect();
    responses.push(responses[2].clone());
    let mut queries: Vec<_> = responses[1..30].iter().map(|(_, response)| response.clone()).collect();
    queries.extend(vec![responses[3].1.clone(); 100]);
    queries.push(String::new());
    let matches = find_matches(&responses, &queries);
    let summary: Vec<_> = matches
        .iter()
        .map(|key_match| {
            (
                &*key_match.key,
                key_match.text_count,
                key_match.first_served_at,
                key_match.last_served_at,
                key_match.top_examples.len(),
            )
        })
        .collect();
    assert_eq!(summary, [("bob", 25, 5, 29, 10), ("ann", 104, 1, 40, 4)]);
}

#[test]
fn fingerprint_does_not_match_under_another_secret() {
    let response = generate_text(&mut Rng::with_seed(12), 100);
    for byte_index in [0, 31] {
        let mut wrong_secret = SECRET;
        wrong_secret[byte_index] ^= 1;
        let mut search = Search::new(&wrong_secret, std::slice::from_ref(&response));
        search.compare_fingerprint("ann", 0, &build_fingerprint(&response));
        assert_eq!(search.into_matches(), []);
    }
}

#[test]
fn short_responses_have_no_fingerprint() {
    for response in ["", "?!", "Yes, the shop opens at nine on weekdays.", &"ha ".repeat(1000)] {
        assert_eq!(Fingerprint::from_response(&SECRET, response, [].into_iter()), None);
    }
}

#[test]
fn round_trips_bytes_and_rejects_corrupt_input() {
    let fingerprint = build_fingerprint(&generate_text(&mut Rng::with_seed(13), 100));
    let bytes = fingerprint.to_bytes();
    assert_eq!(Fingerprint::from_bytes(&bytes), Some(fingerprint));
    for corrupt_bytes in [&[], &bytes[..9], &bytes[..bytes.len() - 1], &[&[2], &bytes[1..]].concat(), &[1; 4001]] {
        assert_eq!(Fingerprint::from_bytes(corrupt_bytes), None);
    }
}

/// Stored fingerprints must remain readable after an upgrade. If this hash changes, increment `FORMAT_VERSION`.
#[test]
fn serialized_format_is_stable() {
    let bytes = build_fingerprint(
        "The tide left 3 boats on the mud, and 潮水退去以后 the gulls walked between them until evening.",
    )
    .to_bytes();
    assert_eq!(xxhash_rust::xxh3::xxh3_64(&bytes), 4_994_433_032_328_743_458);
}
