//! Holds, windows and concurrency permits.

use jiff::tz::TimeZone;
use spendstop_core::amounts::Resource;
use spendstop_core::ledger::ConcurrencyLimitError;
use spendstop_core::limits::Limits;
use spendstop_core::money::Usd;
use spendstop_core::usage::Charge;
use spendstop_core::window::{DAY_MS, NEVER, Window};
use spendstop_store::{CallAttribution, ReserveResult, Store, UsageQuery};

use crate::calls::{
    Client, budget_limits, default_client, dollars, get_spent_totals, quota_limits, read_log, read_outcomes,
};
use crate::fixture::{HOUR_MS, MINUTE_MS, SECOND_MS, START_TIME, StoreFixture, parse_timestamp_ms};

on_both_stores!(
    settlement_releases_unused_hold_immediately,
    dropped_reservation_is_charged_only_if_sent,
    hold_is_atomic_across_scopes,
    concurrent_holds_do_not_exceed_budget,
    ineligible_call_takes_no_hold,
    enforces_request_and_token_quotas,
    each_window_resets_at_reported_time,
    insufficient_quota_reports_when_hold_will_fit,
    call_is_charged_to_admission_windows,
    permit_is_held_from_first_attempt_until_release,
    end_user_limit_admits_new_users_after_old_ones_expire,
    amounts_above_f64_precision_stay_exact,
);

async fn settlement_releases_unused_hold_immediately(fixture: StoreFixture) {
    let store = fixture.open().await;
    let first_reservation = default_client().hold(&store, 8).await.unwrap();
    assert!(default_client().hold(&store, 8).await.is_none());
    let statuses = first_reservation.settle(dollars(2), "ok").await;
    assert_eq!((statuses[0].spent, statuses[0].held), (Usd::from_dollars(2).0, 0));
    assert!(default_client().hold(&store, 8).await.is_some());
    assert_eq!(get_spent_totals(&store).await, [2, 2, 2, 2]);
}

async fn dropped_reservation_is_charged_only_if_sent(fixture: StoreFixture) {
    let store = fixture.open().await;
    drop(default_client().hold(&store, 5).await);
    default_client().hold(&store, 3).await.unwrap().mark_sent();
    assert_eq!(get_spent_totals(&store).await, [3, 3, 3, 3]);
    assert_eq!(read_outcomes(&store).await, ["cancelled"]);
}

async fn hold_is_atomic_across_scopes(fixture: StoreFixture) {
    let store = fixture.open().await;
    let build_tenant_client = |key: &str| {
        let client =
            Client::new(CallAttribution { key: key.into(), tenant: Some("t".into()), ..CallAttribution::default() });
        client
            .with_limits("key", budget_limits(&[Window::Day], 9))
            .with_limits("tenant", budget_limits(&[Window::Month], 5))
    };
    let _first_reservation = build_tenant_client("a").hold(&store, 3).await.unwrap();
    assert!(build_tenant_client("b").hold(&store, 3).await.is_none());
    assert_eq!(build_tenant_client("b").get_held_dollars(&store).await, [0, 3]);
    let _second_reservation = build_tenant_client("b").hold(&store, 2).await.unwrap();
    assert_eq!(build_tenant_client("b").get_held_dollars(&store).await, [2, 5]);
}

async fn concurrent_holds_do_not_exceed_budget(fixture: StoreFixture) {
    let store = fixture.open().await;
    let mut tasks = tokio::task::JoinSet::new();
    for mut reservation in (0..3_000).map(|_| default_client().new_reservation(&store)) {
        tasks.spawn(async move {
            (reservation.hold(Charge::from_upper_bound(Usd(7_000_000)), true).await.unwrap(), reservation)
        });
    }
    let results = tasks.join_all().await;
    assert_eq!(results.iter().filter(|(result, _)| matches!(result, ReserveResult::Held(..))).count(), 10_000 / 7);
    drop(results);
    assert_eq!(default_client().get_held_dollars(&store).await, [0, 0, 0]);
}

async fn ineligible_call_takes_no_hold(fixture: StoreFixture) {
    let store = fixture.open().await;
    let mut reservation = default_client().new_reservation(&store);
    assert!(
        matches!(reservation.hold(dollars(1), false).await, Ok(ReserveResult::InsufficientQuota(statuses)) if statuses[0].held == 0)
    );
    let Ok(ReserveResult::Held(statuses, admitted_at_ms)) = reservation.hold(dollars(1), true).await else { panic!() };
    assert_eq!((statuses[0].held, admitted_at_ms), (Usd::from_dollars(1).0, parse_timestamp_ms(START_TIME)));
    let usage = store.get_usage(&UsageQuery::default()).await.unwrap();
    assert_eq!((usage[0].1.held_usd, usage[0].1.requests), (Usd::from_dollars(1), 0));
}

async fn enforces_request_and_token_quotas(fixture: StoreFixture) {
    let store = fixture.open().await;
    let request_limited_client =
        Client::for_key("a").with_limits("key", quota_limits(Resource::Requests, Window::Second, 1));
    request_limited_client.hold(&store, 0).await.unwrap().void().await;
    request_limited_client.spend(&store, 0).await;
    assert!(request_limited_client.hold(&store, 0).await.is_none());

    let token_limited_client =
        Client::for_key("b").with_limits("key", quota_limits(Resource::Tokens, Window::Hour, 10));
    let token_charge = |input_tokens, output_tokens| Charge { input_tokens, output_tokens, ..Charge::ZERO };
    token_limited_client.charge(&store, token_charge(4, 3)).await;
    assert!(matches!(
        token_limited_client.try_hold(&store, token_charge(2, 2)).await.0,
        ReserveResult::InsufficientQuota(_)
    ));
    token_limited_client.try_hold(&store, token_charge(2, 1)).await.1.settle(token_charge(20, 0), "breach").await;
    assert_eq!(token_limited_client.get_statuses(&store).await[0].spent, 27);
    assert!(
        token_limited_client.hold(&store, 0).await.is_some(),
        "a call that needs no tokens fits a quota that is exceeded"
    );
}

async fn each_window_resets_at_reported_time(mut fixture: StoreFixture) {
    fixture.time_zone = TimeZone::get("Asia/Taipei").unwrap();
    let store = fixture.open().await;
    let client = Client::for_key("a").with_limits("key", budget_limits(&Window::ALL, 10));
    let ReserveResult::Held(statuses, now) = client.try_hold(&store, dollars(1)).await.0 else { panic!() };
    let sliding_reset_times =
        [SECOND_MS + 20, MINUTE_MS + SECOND_MS, HOUR_MS + MINUTE_MS].map(|length_ms| now + length_ms);
    let reset_times =
        [sliding_reset_times, ["15", "17", "31"].map(|day| parse_timestamp_ms(&format!("2027-01-{day}T16:00:00Z")))]
            .concat();
    assert_eq!(Vec::from_iter(statuses.iter().map(|status| status.resets_at)), [&reset_times[..], &[NEVER]].concat());
    client.spend(&store, 1).await;
    for (window_index, reset_time_ms) in reset_times.into_iter().enumerate() {
        fixture.advance_clock(reset_time_ms - 1 - store.now());
        assert_eq!(client.get_spent_dollars(&store).await.iter().sum::<u64>(), 7 - window_index as u64);
        fixture.advance_clock(1);
        assert_eq!(client.get_spent_dollars(&store).await[window_index], 0);
    }
}

async fn insufficient_quota_reports_when_hold_will_fit(fixture: StoreFixture) {
    let store = fixture.open().await;
    let client = Client::for_key("a").with_limits("key", budget_limits(&[Window::Minute], 3));
    for _call in 0..3 {
        client.spend(&store, 1).await;
        fixture.advance_clock(10 * SECOND_MS);
    }
    for (hold_dollars, seconds) in [(1, 61), (2, 71), (4, 81)] {
        let ReserveResult::InsufficientQuota(statuses) = client.try_hold(&store, dollars(hold_dollars)).await.0 else {
            panic!()
        };
        assert_eq!(statuses[0].resets_at, parse_timestamp_ms(START_TIME) + seconds * SECOND_MS);
    }
}

async fn call_is_charged_to_admission_windows(fixture: StoreFixture) {
    let store = fixture.open().await;
    let previous_day_reservation = default_client().hold(&store, 5).await.unwrap();
    fixture.advance_clock(DAY_MS);
    default_client().spend(&store, 1).await;
    previous_day_reservation.settle(dollars(4), "ok").await;
    assert_eq!(
        (get_spent_totals(&store).await, default_client().get_held_dollars(&store).await),
        (vec![1, 1, 5, 5], vec![0, 0, 0])
    );
    let late_call =
        read_log(&store).await.into_iter().find(|call| call.time_ms == parse_timestamp_ms(START_TIME)).unwrap();
    assert_eq!((late_call.held_cost, late_call.result.latency_ms), (Usd::from_dollars(5), Some(DAY_MS as u64)));
}

async fn get_concurrency_error(client: &Client, store: &Store) -> Option<ConcurrencyLimitError> {
    if let ReserveResult::ConcurrencyLimited(error) = client.try_hold(store, dollars(0)).await.0 {
        Some(error)
    } else {
        None
    }
}

async fn permit_is_held_from_first_attempt_until_release(fixture: StoreFixture) {
    let store = fixture.open().await;
    let concurrency_limits = |max_calls| Limits { concurrency: Some(max_calls), ..budget_limits(&[Window::Day], 1) };
    let [client_a, client_b, client_c] = ["a", "b", "c"].map(|key| {
        Client::for_key(key).with_limits("key", concurrency_limits(1)).with_limits("deployment", concurrency_limits(2))
    });
    let (result, mut waiting_reservation) = client_a.try_hold(&store, dollars(2)).await;
    assert!(matches!(result, ReserveResult::InsufficientQuota(_)));
    assert_eq!(get_concurrency_error(&client_a, &store).await, Some(ConcurrencyLimitError::Calls(0)));
    assert!(matches!(waiting_reservation.hold(dollars(1), true).await, Ok(ReserveResult::Held(..))));
    let second_reservation = client_b.hold(&store, 0).await.unwrap();
    assert_eq!(get_concurrency_error(&client_c, &store).await, Some(ConcurrencyLimitError::Calls(1)));
    drop(second_reservation);
    assert_eq!(get_concurrency_error(&client_c, &store).await, None);
    waiting_reservation.defer("note".into()).await;
    assert_eq!(
        (get_concurrency_error(&client_a, &store).await, client_a.get_held_dollars(&store).await),
        (None, vec![1, 1])
    );
}

async fn end_user_limit_admits_new_users_after_old_ones_expire(fixture: StoreFixture) {
    let store = fixture.open().await;
    let build_user_client = |key, name| {
        Client::for_key(key).for_user(name, Limits { max_users: Some(1), ..budget_limits(&[Window::Day], 5) })
    };
    for name in ["unsent 1", "unsent 2", "unsent 3"] {
        drop(build_user_client("a", name).hold(&store, 1).await.unwrap());
    }
    build_user_client("a", "first").spend(&store, 4).await;
    assert!(build_user_client("a", "first").hold(&store, 2).await.is_none());
    assert_eq!(
        get_concurrency_error(&build_user_client("a", "second"), &store).await,
        Some(ConcurrencyLimitError::Users(0))
    );
    assert_eq!(get_concurrency_error(&build_user_client("b", "second"), &store).await, None);
    drop(store);
    let store = fixture.open().await;
    assert_eq!(
        get_concurrency_error(&build_user_client("a", "second"), &store).await,
        Some(ConcurrencyLimitError::Users(0))
    );
    fixture.advance_clock(DAY_MS);
    build_user_client("a", "second").spend(&store, 5).await;
    assert_eq!(
        get_concurrency_error(&build_user_client("a", "first"), &store).await,
        Some(ConcurrencyLimitError::Users(0))
    );
}

async fn amounts_above_f64_precision_stay_exact(fixture: StoreFixture) {
    let store = fixture.open().await;
    let limit = 900_000_000_000_000_003;
    let client = Client::for_key("a").with_limits("key", quota_limits(Resource::Spend, Window::Total, limit));
    for nanos in [limit - 1_000_000_001, 999_999_999, 1] {
        client.charge(&store, Charge::from_upper_bound(Usd(nanos))).await;
    }
    drop(store);
    let store = fixture.open().await;
    assert!(matches!(
        client.try_hold(&store, Charge::from_upper_bound(Usd(2))).await.0,
        ReserveResult::InsufficientQuota(_)
    ));
    assert!(matches!(
        client.try_hold(&store, Charge::from_upper_bound(Usd(u64::MAX))).await.0,
        ReserveResult::InsufficientQuota(_)
    ));
    client.charge(&store, Charge::from_upper_bound(Usd(1))).await;
    let usage = store.get_usage(&UsageQuery::default()).await.unwrap().remove(0).1;
    assert_eq!([client.get_statuses(&store).await[0].spent, usage.spent_usd.0, usage.bounded_usd.0], [limit; 3]);
}
