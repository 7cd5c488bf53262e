//! Audits the settings against the thirteen controls of the OWASP checklist for LLM10:2025.

use std::net::SocketAddr;

use spendstop_core::amounts::Resource;
use spendstop_core::limits::{Limits, Quota};
use spendstop_core::policy::{Policy, RoundedLogprobs};
use spendstop_core::run::RunLimits;
use spendstop_core::setting::Switch;
use spendstop_core::window::Window;
use spendstop_gateway::settings::{Settings, UpstreamSettings};

use super::ceilings;
use super::finding::{Control, Finding};

/// Returns the controls in checklist order.
pub fn audit_controls(settings: &Settings, active_policies: &[&Policy]) -> Vec<Control> {
    let audit_policies = |audit: fn(&Policy) -> Finding| {
        active_policies.iter().map(move |policy| {
            let watch_mode_finding = || Finding::disabled("WATCH MODE, so not enforced", r#"remove `mode = "watch"`"#);
            if policy.shadow_policy.is_some() { watch_mode_finding() } else { audit(policy) }
                .with_subject(&*policy.name)
        })
    };
    let audit_upstreams = |audit: fn(&UpstreamSettings) -> Finding| {
        let mut findings: Vec<_> = settings
            .upstreams
            .iter()
            .map(|upstream| audit(upstream).with_subject(format!("upstream {}", upstream.name)))
            .collect();
        if findings.len() > 1 && findings.iter().all(|finding| finding.description == findings[0].description) {
            findings = vec![findings.swap_remove(0).with_subject("each upstream")];
        }
        findings
    };
    let metering_findings =
        [audit_metering(settings), audit_alerts(settings), audit_metrics(settings), audit_traces(settings)];
    vec![
        Control::new("input", "Input limits", audit_policies(audit_input_limits)),
        Control::new("output", "Output limit", audit_policies(audit_output_limit)),
        Control::new("context", "History, retrieved context and media", audit_policies(audit_context_limits)),
        Control::new("rate", "Rate limits", audit_policies(audit_rate_limits)),
        Control::new("quotas", "Quotas of tokens and spend", audit_policies(audit_quotas)),
        Control::new(
            "concurrency",
            "Concurrency and queue",
            audit_policies(audit_concurrency).chain(audit_upstreams(audit_queue)),
        ),
        Control::new(
            "timeouts",
            "Timeouts and circuit breaker",
            audit_policies(audit_timeout).chain(audit_upstreams(audit_breaker)),
        ),
        Control::new("budget", "Budget and billing cap", [audit_budget(settings)]),
        Control::new("authentication", "Authentication", audit_authentication(settings)),
        Control::new("metering", "Metering and alerts", metering_findings),
        Control::new("extraction", "Logits, watermark and response log", audit_policies(audit_extraction_defenses)),
        Control::new(
            "shedding",
            "Load shedding",
            audit_policies(audit_degradation).chain(audit_upstreams(audit_load_shedding)),
        ),
        Control::new("agents", "Agent budgets", audit_policies(audit_run_limits)),
    ]
}

fn audit_input_limits(policy: &Policy) -> Finding {
    let tokens = policy
        .input_tokens
        .map_or("tokens up to the model's context window".into(), |max_tokens| format!("{max_tokens} tokens"));
    Finding::enabled(format!("{} per request, {tokens}", policy.request_bytes))
        .with_requirement(policy.input_tokens.is_some(), "set `input_tokens`")
}

fn audit_output_limit(policy: &Policy) -> Finding {
    let choices = if policy.choices > 1 { format!(" in each of {} choices", policy.choices) } else { String::new() };
    let default_tokens = policy.resolve_output_limit(None);
    Finding::enabled(match policy.get_max_output_tokens() {
        Some(max_tokens) => format!("{max_tokens} tokens{choices}, even if the caller sets no limit"),
        None => format!("{default_tokens} tokens{choices} by default, and at most the model's maximum"),
    })
}

fn audit_context_limits(policy: &Policy) -> Finding {
    let Policy { history_turns, rag_chunks, media_items, image_pixels, .. } = policy;
    let size = policy.rag_tokens.map_or("any size".into(), |max_tokens| format!("{max_tokens} tokens in total"));
    let media = format!("{media_items} files or images, {image_pixels} pixels each");
    Finding::enabled(format!("{history_turns} turns; {rag_chunks} chunks of {size}; {media}"))
        .with_requirement(policy.rag_tokens.or(policy.input_tokens).is_some(), "set `rag_tokens`")
}

fn audit_rate_limits(policy: &Policy) -> Finding {
    let is_rate = |quota: &Quota| quota.resource == Resource::Requests;
    let recommendation = "set `requests = { minute = 60 }`";
    let has_short_window =
        policy.limits.quotas.iter().any(|quota| is_rate(quota) && is_rate_limit_window(quota.window));
    match describe_key_and_user_quotas(policy, is_rate) {
        Some(description) => Finding::enabled(description).with_requirement(has_short_window, recommendation),
        None => Finding::disabled("no limit on requests", recommendation),
    }
}

fn is_rate_limit_window(window: Window) -> bool {
    matches!(window, Window::Second | Window::Minute | Window::Hour)
}

fn audit_quotas(policy: &Policy) -> Finding {
    let recommendation = "set `spend = { day = 5 }`";
    match describe_key_and_user_quotas(policy, |quota| quota.resource != Resource::Requests) {
        Some(description) => Finding::enabled(description)
            .with_requirement(policy.limits.compute_max_spend(Window::Day).is_some(), recommendation),
        None => Finding::disabled("no limit on tokens or spend", recommendation),
    }
}

fn describe_key_and_user_quotas(policy: &Policy, is_included: impl Fn(&Quota) -> bool) -> Option<String> {
    let describe_quotas = |limits: &Limits, scope_name| {
        let quotas: Vec<_> = limits.quotas.iter().filter(|quota| is_included(quota)).map(Quota::to_string).collect();
        (!quotas.is_empty()).then(|| format!("{} for each {scope_name}", quotas.join(" and ")))
    };
    let user_quotas = policy.user.as_ref().and_then(|limits| describe_quotas(limits, "end user"));
    [describe_quotas(&policy.limits, "key"), user_quotas]
        .into_iter()
        .flatten()
        .reduce(|key_description, user_description| format!("{key_description}; {user_description}"))
}

fn audit_concurrency(policy: &Policy) -> Finding {
    match policy.limits.concurrency {
        Some(max_concurrency) => {
            Finding::enabled(format!("{max_concurrency} concurrent calls for each key, waiting up to {}", policy.wait))
        }
        None => Finding::disabled("no concurrency limit", "set `concurrency`"),
    }
}

fn audit_queue(upstream: &UpstreamSettings) -> Finding {
    Finding::enabled(format!("{} concurrent calls, and {} in the queue", upstream.concurrency, upstream.queue_capacity))
}

fn audit_timeout(policy: &Policy) -> Finding {
    Finding::enabled(format!("a call times out after {}", policy.timeout))
}

fn audit_breaker(upstream: &UpstreamSettings) -> Finding {
    match upstream.breaker {
        Some(_) => Finding::enabled("a breaker rejects calls while the upstream keeps failing"),
        None => {
            Finding::disabled("no breaker, and each lost call is charged its upper bound", "remove `breaker = false`")
        }
    }
}

fn audit_budget(settings: &Settings) -> Finding {
    let compute_ceiling = |window| ceilings::compute_deployment_ceiling(settings, window);
    let has_allowance = |policy: &Policy| policy.hosted_tools.values().any(|tool| tool.allowance.is_some());
    let finding = match compute_ceiling(Window::Day).zip(compute_ceiling(Window::Month)) {
        Some((daily_ceiling, monthly_ceiling)) => Finding::enabled(format!(
            "at most ${daily_ceiling} a day and ${monthly_ceiling} a month; provider billing caps are not visible to the gateway"
        )),
        None => Finding::disabled("no ceiling", "set `spend` in [limits], or on every upstream"),
    };
    let is_hard_ceiling = !settings.policies.values().any(|policy| has_allowance(policy));
    finding.with_requirement(is_hard_ceiling, "remove each `allowance` from `hosted_tools`").with_subject("all keys")
}

fn audit_authentication(settings: &Settings) -> [Finding; 2] {
    let audit_listener = |requirement: String, address: SocketAddr, has_tls: bool, setting| {
        Finding::enabled(format!("{requirement}, on {address}{}", if has_tls { " with TLS" } else { "" }))
            .with_requirement(
                has_tls || address.ip().is_loopback(),
                format!("set `{setting}`, unless a reverse proxy terminates TLS: secrets are sent unencrypted"),
            )
    };
    let issuers: String = settings.issuers.iter().map(|issuer| format!(" or a JWT of {}", issuer.name)).collect();
    let server = &settings.server;
    [
        audit_listener(format!("each call needs a key{issuers}"), server.listen, server.tls.is_some(), "tls")
            .with_subject("callers"),
        audit_listener("needs its token".into(), server.admin_listen, server.admin_tls.is_some(), "admin_tls")
            .with_subject("admin API"),
    ]
}

fn audit_metering(settings: &Settings) -> Finding {
    let retention_days = settings.retention.max_age.as_secs_f64() / 86_400.0;
    let max_calls = settings.retention.max_calls;
    Finding::enabled(format!("each call's tokens and cost, kept for {retention_days:.0} days or {max_calls} calls"))
        .with_subject("call log")
}

fn audit_alerts(Settings { alerts, .. }: &Settings) -> Finding {
    let thresholds = alerts
        .budget_thresholds
        .iter()
        .map(|threshold| format!("{:.0}%", threshold.0 * 100.0))
        .chain(["100%".to_owned()]);
    let thresholds = thresholds.collect::<Vec<_>>().join(", ");
    let webhooks = alerts.webhooks.iter().map(|webhook| &*webhook.name).collect::<Vec<_>>();
    let destinations = if webhooks.is_empty() { "the log and the dashboard".to_owned() } else { webhooks.join(", ") };
    Finding::enabled(format!("surges, sweeps, and {thresholds} of a budget; sent to {destinations}"))
        .with_requirement(!webhooks.is_empty(), "add a [webhooks.NAME] table, so that an operator is notified")
        .with_subject("alerts")
}

fn audit_metrics(_settings: &Settings) -> Finding {
    Finding::enabled("always on, for Prometheus").with_subject("metrics")
}

fn audit_traces(settings: &Settings) -> Finding {
    let host = settings.alerts.traces_url.as_ref().and_then(|url| url.host());
    Finding::enabled(host.map_or("optional, and not sent".to_owned(), |host| format!("sent to {host}")))
        .with_subject("traces")
}

fn audit_extraction_defenses(policy: &Policy) -> Finding {
    let logprobs = match policy.logprobs {
        Switch::Off => "no log-probabilities".to_owned(),
        Switch::On => "full log-probabilities".to_owned(),
        Switch::Configured(RoundedLogprobs { top, decimals }) => {
            format!("top {} log-probabilities to {} decimal places", top.0, decimals.0)
        }
    };
    let describe_feature =
        |is_enabled, feature_name| format!("{} {feature_name}", if is_enabled { "with" } else { "no" });
    let watermark = describe_feature(policy.watermark, "watermark");
    let fingerprints = describe_feature(policy.fingerprint, "fingerprints");
    Finding::enabled(format!("{logprobs}, {watermark}, {fingerprints} of responses"))
        .with_requirement(policy.logprobs != Switch::On, "set `logprobs = false`, or `{ top = 3, decimals = 1 }`")
        .with_requirement(policy.watermark || policy.fingerprint, "set `fingerprint = true` or `watermark = true`")
}

fn audit_degradation(policy: &Policy) -> Finding {
    let degrade = &policy.degrade;
    let budget_trigger =
        degrade.budget_threshold.map(|threshold| format!("past {:.0}% of a budget", threshold.0 * 100.0));
    let load_trigger = (degrade.under_load == Some(true)).then(|| "under load".to_owned());
    let output_limit = degrade.output_tokens.map(|max_tokens| format!("{} tokens", max_tokens.0));
    let join_with_and = |parts: [Option<String>; 2]| parts.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    let fallback = match degrade.has_trigger() {
        true => format!(
            "falls back to {} {}",
            join_with_and([degrade.model.clone(), output_limit]),
            join_with_and([budget_trigger, load_trigger])
        ),
        false => "no fallback".to_owned(),
    };
    Finding::enabled(format!("priority {}, {fallback}", policy.priority)).with_requirement(
        degrade.has_trigger(),
        "set `degrade = { under_load = true, output_tokens = 256 }`, or with a `model`",
    )
}

fn audit_load_shedding(_: &UpstreamSettings) -> Finding {
    Finding::enabled("a full queue sheds the calls of the key with the most queued calls")
}

fn audit_run_limits(policy: &Policy) -> Finding {
    let RunLimits { steps, spend, time, fanout, depth, repeats } = &policy.run;
    Finding::enabled(format!(
        "a run is limited to {steps} steps, ${spend}, {time}, {fanout} concurrent calls, depth {depth} and \
         {repeats} repeats; a response to {} tool calls",
        policy.tool_calls
    ))
}
