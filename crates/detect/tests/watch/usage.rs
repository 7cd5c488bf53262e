//! Tests of the surge, slow spend, call size and failure rate detectors.

use super::*;

fn build_warm_cluster(node_count: usize) -> Cluster {
    let mut cluster = Cluster::new(node_count);
    cluster.run_steady_traffic(0..WEEK_MS, 20.0);
    cluster
}

#[test]
fn daily_traffic_cycle_raises_no_alert() {
    let mut cluster = Cluster::new(1);
    let get_rate = |time| if time % DAY_MS < 9 * HOUR_MS { 60.0 } else { 3.0 };
    cluster.run_traffic(0..2 * WEEK_MS, get_rate, |sample, _| sample.status = CallStatus::Ok);
    assert_eq!(cluster.changes, []);
}

#[test]
fn tenfold_surge_opens_and_closes_one_alert_per_signal() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(WEEK_MS..WEEK_MS + HOUR_MS, 200.0);
    cluster.run_steady_traffic(WEEK_MS + HOUR_MS..WEEK_MS + 6 * HOUR_MS, 20.0);
    for signal in [Signal::Requests, Signal::Concurrency, Signal::Spend] {
        cluster.assert_one_alert(signal, WEEK_MS..WEEK_MS + HOUR_MS + 1, WEEK_MS + HOUR_MS..WEEK_MS + 4 * HOUR_MS);
    }
    let finding = cluster.get_findings(&app_subject(), Signal::Requests)[0];
    assert!((18.0..22.0).contains(&finding.baseline) && finding.message.contains("requests a minute"), "{finding:?}");
    assert_eq!(cluster.get_findings(&Subject::Deployment, Signal::Requests).len(), 1);
}

#[test]
fn spike_alert_opens_in_first_slot_and_closes_when_idle() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(WEEK_MS..WEEK_MS + SLOT_MS, 2000.0);
    (1..30).for_each(|slot_count| cluster.evaluate_due_histories(WEEK_MS + slot_count * SLOT_MS + GRACE_PERIOD_MS));
    cluster.assert_one_alert(
        Signal::Requests,
        WEEK_MS + SLOT_MS..WEEK_MS + SLOT_MS + 1,
        WEEK_MS + HOUR_MS..WEEK_MS + 3 * HOUR_MS,
    );
    cluster.evaluate_due_histories(WEEK_MS + 400 * DAY_MS);
    assert_eq!(cluster.load_history(&app_subject()).unwrap().next_evaluation_time(), None);
}

#[test]
fn detects_multi_hour_ramp() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_traffic(
        WEEK_MS..WEEK_MS + 12 * HOUR_MS,
        |time| 20.0 + 20.0 * (time - WEEK_MS) as f64 / HOUR_MS as f64,
        |_, _| {},
    );
    assert_eq!(cluster.get_alert_times(Signal::Requests).0.len(), 1);
}

#[test]
fn recurring_surge_becomes_baseline_after_two_days() {
    let mut cluster = build_warm_cluster(1);
    for day_start in (WEEK_MS..WEEK_MS + 4 * DAY_MS).step_by(DAY_MS as usize) {
        cluster.run_steady_traffic(day_start..day_start + 5 * HOUR_MS, 20.0);
        cluster.run_steady_traffic(day_start + 5 * HOUR_MS..day_start + 7 * HOUR_MS, 200.0);
        cluster.run_steady_traffic(day_start + 7 * HOUR_MS..day_start + DAY_MS, 20.0);
    }
    assert_eq!(
        cluster.get_alert_times(Signal::Requests).0.iter().map(|time| time / DAY_MS).collect::<Vec<_>>(),
        [7, 8]
    );
}

#[test]
fn sustained_level_becomes_baseline() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(WEEK_MS..2 * WEEK_MS, 200.0);
    cluster.assert_one_alert(Signal::Requests, WEEK_MS..WEEK_MS + HOUR_MS + 1, WEEK_MS + DAY_MS..WEEK_MS + 2 * DAY_MS);
    cluster.assert_one_alert(Signal::Spend, WEEK_MS..WEEK_MS + HOUR_MS + 1, WEEK_MS + DAY_MS..WEEK_MS + 3 * DAY_MS);
}

#[test]
fn raises_no_alert_during_warm_up_or_below_floor() {
    let mut new_cluster = Cluster::new(1);
    new_cluster.run_steady_traffic(0..HOUR_MS, 20.0);
    new_cluster.run_steady_traffic(HOUR_MS..3 * HOUR_MS, 2000.0);
    let mut low_rate_cluster = Cluster::new(1);
    low_rate_cluster.run_traffic(0..WEEK_MS, |time| if time % SLOT_MS == 0 { 1.0 } else { 0.0 }, |_, _| {});
    low_rate_cluster.run_steady_traffic(WEEK_MS..WEEK_MS + 3 * HOUR_MS, 3.0);
    assert_eq!([new_cluster.changes, low_rate_cluster.changes], [[], []]);
}

#[test]
fn idle_key_retains_its_baseline() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(9 * WEEK_MS..9 * WEEK_MS + 2 * HOUR_MS, 200.0);
    assert_eq!(cluster.get_alert_times(Signal::Requests).0.len(), 1);
}

#[test]
fn slow_spend_increase_raises_spend_alert_but_no_request_alert() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(WEEK_MS..WEEK_MS + DAY_MS, 80.0);
    cluster.run_steady_traffic(WEEK_MS + DAY_MS..WEEK_MS + 4 * DAY_MS, 20.0);
    cluster.assert_one_alert(Signal::Spend, WEEK_MS..WEEK_MS + DAY_MS, WEEK_MS + DAY_MS..WEEK_MS + 2 * DAY_MS);
    assert!(cluster.get_alert_times(Signal::Requests).0.is_empty());
}

#[test]
fn call_sizes_and_failures_raise_their_own_signals() {
    type SampleMutator = fn(&mut CallSample, &mut Rng);
    let cases: [(Signal, SampleMutator); 3] = [
        (Signal::InputTokens, |sample, _| sample.input_tokens *= 6),
        (Signal::OutputTokens, |sample, _| sample.output_tokens *= 6),
        (Signal::Errors, |sample, _| {
            sample.status = if sample.time % (4 * MINUTE_MS) == 0 { CallStatus::Timeout } else { CallStatus::Ok }
        }),
    ];
    for (signal, modify_sample) in cases {
        let mut cluster = build_warm_cluster(1);
        cluster.run_traffic(WEEK_MS..WEEK_MS + HOUR_MS, |_| 20.0, modify_sample);
        cluster.run_steady_traffic(WEEK_MS + HOUR_MS..WEEK_MS + 5 * HOUR_MS, 20.0);
        cluster.assert_one_alert(signal, WEEK_MS..WEEK_MS + HOUR_MS, WEEK_MS + HOUR_MS..WEEK_MS + 4 * HOUR_MS);
        assert_eq!(cluster.changes.iter().filter(|(subject, ..)| *subject == app_subject()).count(), 2);
    }
}

#[test]
fn baseline_error_rate_raises_no_alert() {
    let mut cluster = Cluster::new(1);
    for time in (0..3 * DAY_MS).step_by(MINUTE_MS as usize) {
        (0..10).for_each(|_| cluster.record_call("app", time, |_, _| {}));
        cluster.flush_batches(time);
    }
    assert_eq!(cluster.changes, []);
}

#[test]
fn refused_calls_count_only_as_requests() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_traffic(WEEK_MS..WEEK_MS + 2 * HOUR_MS, |_| 500.0, |sample, _| sample.status = CallStatus::Refused);
    assert_eq!(cluster.load_history(&app_subject()).unwrap().open_signals().collect::<Vec<_>>(), [Signal::Requests]);
}

#[test]
fn out_of_order_batches_from_several_nodes_yield_same_findings() {
    let collect_findings = |node_count| {
        let mut cluster = Cluster::new(node_count);
        for time in (0..DAY_MS + 2 * HOUR_MS).step_by(MINUTE_MS as usize / 2) {
            let call_count = if time < DAY_MS { 5 } else { 50 };
            (0..call_count)
                .for_each(|_| cluster.record_call("app", time, |sample, rng| sample.time += rng.i64(0..MINUTE_MS)));
            cluster.flush_batches(time);
        }
        cluster.get_findings(&app_subject(), Signal::Requests).into_iter().cloned().collect::<Vec<_>>()
    };
    assert_eq!(collect_findings(1).len(), 1);
    assert_eq!(collect_findings(1), collect_findings(4));
}

#[test]
fn rejects_truncated_history_and_unknown_format_version() {
    let bytes = &build_warm_cluster(1).stored_histories[&app_subject()];
    for corrupt_bytes in [&[], &bytes[..bytes.len() / 2], &[&[0], &bytes[1..]].concat()[..]] {
        assert_eq!(History::from_bytes(corrupt_bytes).err(), Some(HistoryDecodeError));
    }
}

#[test]
fn subject_id_round_trips() {
    for subject in [Subject::Deployment, Subject::Tenant("a:b".into()), Subject::Key("deployment".into())] {
        assert_eq!(Subject::from_id(&subject.to_id()), Some(subject));
    }
}

#[test]
fn surge_is_detected_after_clock_was_ahead() {
    let mut cluster = build_warm_cluster(1);
    cluster.run_steady_traffic(53 * WEEK_MS..53 * WEEK_MS + HOUR_MS, 20.0);
    let surge_start = WEEK_MS + 4 * HOUR_MS;
    cluster.run_steady_traffic(WEEK_MS + HOUR_MS..surge_start, 20.0);
    assert_eq!(cluster.changes, []);
    cluster.run_steady_traffic(surge_start..surge_start + HOUR_MS, 200.0);
    cluster.run_steady_traffic(surge_start + HOUR_MS..surge_start + 6 * HOUR_MS, 20.0);
    cluster.assert_one_alert(
        Signal::Requests,
        surge_start..surge_start + HOUR_MS + 1,
        surge_start + HOUR_MS..surge_start + 4 * HOUR_MS,
    );
}
