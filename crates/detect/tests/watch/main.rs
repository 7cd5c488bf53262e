//! Drives the aggregators and histories with seeded traffic, in the same way as a gateway.

mod sweeps;
mod usage;

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use spendstop_core::money::Usd;
use spendstop_core::window::Millis;
use spendstop_detect::watch::*;

const MINUTE_MS: Millis = 60_000;
const HOUR_MS: Millis = 60 * MINUTE_MS;
const DAY_MS: Millis = 24 * HOUR_MS;
const WEEK_MS: Millis = 7 * DAY_MS;

/// Nodes that share a store. Each history is serialized and deserialized at every update.
struct Cluster {
    /// A separate generator, so that the number of nodes does not affect the generated calls.
    routing_rng: Rng,
    rng: Rng,
    nodes: Vec<SampleAggregator>,
    stored_histories: BTreeMap<Subject, Vec<u8>>,
    changes: Vec<(Subject, Millis, AlertChange)>,
}

impl Cluster {
    fn new(node_count: usize) -> Self {
        let nodes = (0..node_count).map(|_| SampleAggregator::default()).collect();
        let routing_rng = Rng::with_seed(1);
        let rng = Rng::with_seed(2);
        Self { routing_rng, rng, nodes, stored_histories: BTreeMap::new(), changes: Vec::new() }
    }

    fn record_call(&mut self, key: &str, time: Millis, modify_sample: impl FnOnce(&mut CallSample, &mut Rng)) {
        let mut sample = CallSample {
            time,
            key: &key.into(),
            tenant: None,
            call_count: 1,
            input_tokens: self.rng.u64(200..1200),
            output_tokens: self.rng.u64(50..350),
            cost: Usd(1_000_000),
            latency_ms: 2_000,
            status: if self.rng.u8(..100) == 0 { CallStatus::Error } else { CallStatus::Ok },
            prompt: None,
        };
        modify_sample(&mut sample, &mut self.rng);
        let node_index = self.routing_rng.usize(..self.nodes.len());
        self.nodes[node_index].add_sample(&sample);
    }

    fn load_history(&self, subject: &Subject) -> Option<History> {
        self.stored_histories.get(subject).map(|bytes| History::from_bytes(bytes).unwrap())
    }

    fn update_history(
        &mut self,
        subject: &Subject,
        now: Millis,
        update: impl FnOnce(&mut History) -> Vec<AlertChange>,
    ) {
        let mut history = self.load_history(subject).unwrap_or_default();
        history.rewind_if_ahead(now);
        self.changes.extend(update(&mut history).into_iter().map(|change| (subject.clone(), now, change)));
        self.stored_histories.insert(subject.clone(), history.to_bytes());
    }

    fn flush_batches(&mut self, now: Millis) {
        self.routing_rng.shuffle(&mut self.nodes);
        for batch in self.nodes.iter_mut().flat_map(SampleAggregator::take_batches).collect::<Vec<_>>() {
            let peers: Vec<_> = batch.peer_subjects().filter_map(|subject| self.load_history(&subject)).collect();
            self.update_history(batch.subject(), now, |history| {
                history.ingest_batch(&batch, &peers.iter().collect::<Vec<_>>())
            });
        }
    }

    fn evaluate_due_histories(&mut self, now: Millis) {
        for subject in self.stored_histories.keys().cloned().collect::<Vec<_>>() {
            if self
                .load_history(&subject)
                .and_then(|history| history.next_evaluation_time())
                .is_some_and(|due_at| due_at <= now)
            {
                self.update_history(&subject, now, |history| history.evaluate_until(now));
            }
        }
    }

    /// Sends about `calls_per_minute` calls by the key `app`, and flushes twice per slot.
    fn run_traffic(
        &mut self,
        time_range: Range<Millis>,
        calls_per_minute: impl Fn(Millis) -> f64,
        modify_sample: impl Fn(&mut CallSample, &mut Rng),
    ) {
        for start in time_range.step_by(5 * MINUTE_MS as usize) {
            for time in (start..start + 5 * MINUTE_MS).step_by(MINUTE_MS as usize) {
                let call_count = (calls_per_minute(time) * (0.5 + self.rng.f64())).round() as u64;
                self.record_call("app", time, |sample, rng| {
                    sample.call_count = call_count;
                    modify_sample(sample, rng);
                });
            }
            self.flush_batches(start + 5 * MINUTE_MS);
        }
    }

    fn run_steady_traffic(&mut self, time_range: Range<Millis>, calls_per_minute: f64) {
        self.run_traffic(time_range, |_| calls_per_minute, |sample, _| sample.status = CallStatus::Ok);
    }

    /// Sends one prompt per minute, round-robin over `keys`. Returns the end time.
    fn send_prompts(
        &mut self,
        keys: &[&str],
        start: Millis,
        prompt_count: usize,
        generate_prompt: impl Fn(&mut Rng) -> String,
    ) -> Millis {
        for (index, key) in keys.iter().cycle().take(prompt_count).enumerate() {
            let time = start + index as Millis * MINUTE_MS;
            self.record_call(key, time, |sample, rng| {
                sample.prompt = Some(Sketch::from_prompt(&generate_prompt(rng), 1))
            });
            self.flush_batches(time);
        }
        start + prompt_count as Millis * MINUTE_MS
    }

    fn get_findings(&self, subject: &Subject, signal: Signal) -> Vec<&Finding> {
        let findings = self.changes.iter().filter(|(changed_subject, ..)| changed_subject == subject).filter_map(
            |(.., change)| match change {
                AlertChange::Opened(finding) => Some(finding),
                AlertChange::Closed(_) => None,
            },
        );
        findings.filter(|finding| finding.signal == signal).collect()
    }

    /// Returns the times at which the alerts of the key `app` opened, and those at which they closed.
    fn get_alert_times(&self, signal: Signal) -> (Vec<Millis>, Vec<Millis>) {
        let subject = app_subject();
        let open_times = self.get_findings(&subject, signal).iter().map(|finding| finding.time).collect();
        let close_events = self.changes.iter().filter(|(changed_subject, _, change)| {
            *changed_subject == subject && *change == AlertChange::Closed(signal)
        });
        (open_times, close_events.map(|(_, time, _)| *time).collect())
    }

    #[track_caller]
    fn assert_one_alert(
        &self,
        signal: Signal,
        expected_open_range: Range<Millis>,
        expected_close_range: Range<Millis>,
    ) {
        let (open_times, close_times) = self.get_alert_times(signal);
        let is_expected = match (&*open_times, &*close_times) {
            ([opened_at], [closed_at]) => {
                expected_open_range.contains(opened_at) && expected_close_range.contains(closed_at)
            }
            _ => false,
        };
        assert!(
            is_expected,
            "{signal:?} opened at {open_times:?} (expected once in {expected_open_range:?}) \
             and closed at {close_times:?} (expected once in {expected_close_range:?})"
        );
    }
}

fn app_subject() -> Subject {
    Subject::Key("app".into())
}
