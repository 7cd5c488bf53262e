//! Delivers alerts to webhooks from a queue in the store, in order for each webhook.
//!
//! Delivery is at least once: if a node crashes while sending, the message is resent with the same ID.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use http::{Request, header};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::Sha256;
use spendstop_core::window::{DAY_MS, Millis, to_timestamp};
use spendstop_store::{Document, Result, ScanQuery, Store};
use tokio_util::sync::CancellationToken;

use super::Alert;
use crate::http_client::HttpClient;
use crate::listener::run_with_grace_period;
use crate::secret;
use crate::settings::{Settings, Webhook};
use crate::state::GatewayHandle;

/// The delay after each consecutive failure. A delivery is dropped when the delays are exhausted.
const RETRY_DELAYS_MS: [Millis; 9] = [1_000, 2_000, 5_000, 15_000, 60_000, 300_000, 900_000, 3_600_000, 3_600_000];
const MAX_RETRY_DELAY_MS: Millis = RETRY_DELAYS_MS[RETRY_DELAYS_MS.len() - 1];
const DELIVERY_TTL_MS: Millis = DAY_MS;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// How long other nodes skip a delivery that one node has started to send.
const LEASE_DURATION_MS: Millis = 15_000;
/// How long a request in flight may continue after shutdown begins, which avoids a duplicate delivery.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SLACK_TEXT_CHARS: usize = 2_900;

/// A queued webhook message. Its record ID is `WEBHOOK_NAME/MESSAGE_ID`.
#[derive(Clone, Deserialize, Serialize)]
struct Delivery {
    event: String,
    alert: Alert,
    #[serde(rename = "queued")]
    queued_at: Millis,
    #[serde(rename = "attempts")]
    attempt_count: usize,
    #[serde(rename = "next")]
    next_attempt_at: Millis,
}

impl Document for Delivery {
    const KIND: &'static str = "delivery";
}

impl Delivery {
    fn new(event: &str, alert: &Alert, now: Millis) -> Self {
        Self { event: event.to_owned(), alert: alert.clone(), queued_at: now, attempt_count: 0, next_attempt_at: now }
    }

    /// An attempt that is further ahead than any retry delay was scheduled while the clock was wrong. It is due, because
    /// it would block every later message of its webhook.
    fn is_due(&self, now: Millis) -> bool {
        self.next_attempt_at <= now || self.next_attempt_at > now + 2 * MAX_RETRY_DELAY_MS
    }

    /// Returns a copy that counts one more attempt and is due at `next_attempt_at`.
    fn with_next_attempt(&self, next_attempt_at: Millis) -> Self {
        Self { next_attempt_at, attempt_count: self.attempt_count + 1, ..self.clone() }
    }
}

/// Queues a delivery of `event` for each configured webhook.
pub fn enqueue_deliveries(settings: &Settings, store: &Store, event: &str, alert: &Alert) {
    let now = store.now();
    for webhook in &settings.alerts.webhooks {
        let record_id = format!("{}/{}", webhook.name, secret::generate_ordered_id(now));
        store.put_record(record_id, &Delivery::new(event, alert, now), now + DELIVERY_TTL_MS);
    }
}

/// Polls the queue and sends due deliveries until `cancellation` is cancelled.
pub async fn run_delivery_loop(gateway_handle: GatewayHandle, cancellation: CancellationToken) {
    let mut active_tasks = Vec::<(String, tokio::task::JoinHandle<_>)>::new();
    while cancellation.run_until_cancelled(tokio::time::sleep(POLL_INTERVAL)).await.is_some() {
        active_tasks.retain(|(_, task)| !task.is_finished());
        let gateway = gateway_handle.load_full();
        // Each webhook has a separate task, so that an unresponsive receiver does not delay the others.
        for webhook in &gateway.settings.alerts.webhooks {
            if !active_tasks.iter().any(|(name, _)| *name == webhook.name) {
                let delivery_future = send_due_deliveries(webhook.clone(), gateway.store.clone(), cancellation.clone());
                active_tasks.push((webhook.name.clone(), gateway.tasks().spawn(delivery_future)));
            }
        }
    }
}

async fn send_due_deliveries(webhook: Webhook, store: Arc<Store>, cancellation: CancellationToken) -> Result<()> {
    let head_query = ScanQuery { prefix: format!("{}/", webhook.name), limit: 1, ..ScanQuery::default() };
    while let Some((record_id, head_delivery)) = store.scan_records::<Delivery>(head_query.clone()).await?.pop()
        && head_delivery.is_due(store.now())
        && !cancellation.is_cancelled()
    {
        let now = store.now();
        // Returns the delivery as it was before the lease, or `None` if another node holds the lease.
        let acquire_lease = |stored_delivery: &mut Option<Delivery>| {
            let due_delivery = stored_delivery.take_if(|delivery| delivery.is_due(now));
            if let Some(delivery) = &due_delivery {
                *stored_delivery = Some(delivery.with_next_attempt(now + LEASE_DURATION_MS));
            }
            Result::Ok(due_delivery)
        };
        let Some(delivery) = store.update_record(&record_id, now + DELIVERY_TTL_MS, acquire_lease).await? else {
            break;
        };
        let send_future = send_delivery(&webhook, &record_id[head_query.prefix.len()..], &delivery);
        let send_result = run_with_grace_period(send_future, &cancellation, SHUTDOWN_GRACE_PERIOD)
            .await
            .unwrap_or_else(|| Err(anyhow!("the gateway is shutting down")));
        let retry = send_result.err().and_then(|error| {
            let retry_delay_ms =
                RETRY_DELAYS_MS.get(delivery.attempt_count).filter(|_| now - delivery.queued_at < DELIVERY_TTL_MS);
            let next_action = if retry_delay_ms.is_some() { "retrying" } else { "dropping it" };
            tracing::warn!(webhook = webhook.name, "cannot deliver an alert; {next_action}: {error:#}");
            retry_delay_ms.map(|delay_ms| delivery.with_next_attempt(store.now() + delay_ms))
        });
        let requeue_or_delete = |stored_delivery: &mut Option<Delivery>| {
            stored_delivery.clone_from(&retry);
            Result::Ok(())
        };
        store.update_record(&record_id, now + DELIVERY_TTL_MS, requeue_or_delete).await?;
    }
    Ok(())
}

/// Sends `alert` to all webhooks concurrently, bypassing the queue. Returns each webhook's name and result.
pub async fn send_test_alert(settings: &Settings, alert: &Alert, now: Millis) -> Vec<(String, anyhow::Result<()>)> {
    let delivery = Delivery::new("alert.test", alert, now);
    let test_webhook =
        async |webhook: &Webhook| (webhook.name.clone(), send_delivery(webhook, &alert.id, &delivery).await);
    join_all(settings.alerts.webhooks.iter().map(test_webhook)).await
}

/// Signs the request according to the Standard Webhooks specification. Errors omit the URL, which may be a secret.
async fn send_delivery(webhook: &Webhook, message_id: &str, delivery: &Delivery) -> anyhow::Result<()> {
    let Delivery { event, alert, queued_at, .. } = delivery;
    let (url, secret) = webhook.read_url_and_secret()?;
    let mut request = Request::post("/").header(header::CONTENT_TYPE, "application/json");
    let body = match secret {
        None => format_slack_message(event, alert).to_string(),
        Some(secret) => {
            let body = json!({ "type": event, "timestamp": to_timestamp(*queued_at), "data": alert }).to_string();
            // Receivers reject a timestamp that differs from their clock, and the store's time stays ahead after the
            // system clock is set back.
            let timestamp_seconds = jiff::Timestamp::now().as_second();
            let mac = Hmac::<Sha256>::new_from_slice(&secret)?
                .chain_update(format!("{message_id}.{timestamp_seconds}.{body}"))
                .finalize();
            let signature = format!("v1,{}", BASE64_STANDARD.encode(mac.into_bytes()));
            request = request
                .header("webhook-id", message_id)
                .header("webhook-timestamp", timestamp_seconds)
                .header("webhook-signature", signature);
            body
        }
    };
    let client = HttpClient::new(&url)?;
    let (parts, _) = tokio::time::timeout(SEND_TIMEOUT, client.send(request, "", body.into()))
        .await
        .map_err(|_| anyhow!("the webhook request timed out after {SEND_TIMEOUT:?}"))??;
    ensure!(parts.status.is_success(), "the webhook returned {}", parts.status.as_u16());
    Ok(())
}

/// Uses plain text, so that a client-supplied name cannot mention a channel or form a link.
fn format_slack_message(event: &str, alert: &Alert) -> Value {
    let state = match event {
        "alert.closed" => "Over",
        _ => "Alert",
    };
    let headline = format!("{state}: {} of {}. {}", alert.signal, alert.format_subject(), alert.message);
    let keys_line = (!alert.keys.is_empty()).then(|| format!("Keys: {}", alert.keys.join(", ")));
    let lines = [&headline].into_iter().chain(&alert.reasons).chain(&keys_line).chain(&alert.actions_taken);
    let escape_markup = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let text: String =
        escape_markup(&lines.cloned().collect::<Vec<_>>().join("\n")).chars().take(MAX_SLACK_TEXT_CHARS).collect();
    let block = json!({ "type": "section", "text": { "type": "plain_text", "text": text, "emoji": false } });
    json!({ "text": escape_markup(&headline), "mrkdwn": false, "unfurl_links": false, "blocks": [block] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delivery_scheduled_by_wrong_clock_is_due() {
        let delivery = Delivery::new("alert.opened", &Alert::default(), 0);
        let is_due = |next_attempt_at| delivery.with_next_attempt(next_attempt_at).is_due(0);
        assert_eq!([0, 1, MAX_RETRY_DELAY_MS, 365 * DAY_MS].map(is_due), [true, false, false, true]);
    }
}
