//! The call log, corrections and reports.

use jiff::civil::date;
use spendstop_core::money::{NANOS_PER_DOLLAR, Usd};
use spendstop_core::usage::Charge;
use spendstop_core::window::DAY_MS;
use spendstop_store::{CallAttribution, CallQuery, Group, Store, StoreError, UsageQuery};

use crate::calls::{Client, default_client, dollars, get_spent_totals, log_refusal, read_log};
use crate::fixture::{HOUR_MS, StoreFixture, wait_for_recovery};

on_both_stores!(
    log_paginates_in_both_directions_without_gaps,
    log_filters_by_each_field,
    log_is_pruned_to_max_calls,
    usage_is_grouped_and_filtered,
    aggregates_daily_usage_and_guard_counts,
    correction_updates_log_ledger_and_rollups,
    upper_bound_can_be_corrected_to_lower_bound,
    concurrent_corrections_keep_ledger_consistent,
    correction_is_retained_while_call_is_in_log,
);

/// Makes calls of $1 on 15 January and of $2 and $4 on 16 January, and logs one refusal.
pub async fn make_history(fixture: &StoreFixture, store: &Store) {
    let build_attribution = |key: &str, model: &str| CallAttribution {
        key: key.into(),
        model: Some(model.into()),
        ..CallAttribution::default()
    };
    let first_attribution =
        CallAttribution { tenant: Some("t".into()), user: Some("ann".into()), ..build_attribution("a", "small") };
    Client::new(first_attribution).in_run("r.a", Default::default()).spend(store, 1).await;
    fixture.advance_clock(DAY_MS);
    let second_attribution =
        CallAttribution { upstream: Some("up".into()), warning: Some("loop".into()), ..build_attribution("a", "big") };
    Client::new(second_attribution).in_run("r2", Default::default()).spend(store, 2).await;
    let third_charge = Charge { input_tokens: 7, output_tokens: 9, is_exact: false, ..dollars(4) };
    Client::new(build_attribution("a*", "big")).charge(store, third_charge).await;
    log_refusal(store, &Client::for_key("a*"), "spend");
}

/// Returns the cost of each call in dollars, over all pages.
async fn list_costs(store: &Store, mut query: CallQuery) -> Vec<u64> {
    let mut costs = Vec::new();
    loop {
        let page = store.list_calls(query.clone()).await.unwrap();
        assert!(page.calls.len() <= query.limit.unwrap_or(1_000) as usize);
        costs.extend(page.calls.iter().map(|call| call.result.charge.cost.0 / NANOS_PER_DOLLAR));
        query.after = page.next;
        if query.after.is_none() {
            return costs;
        }
    }
}

async fn log_paginates_in_both_directions_without_gaps(fixture: StoreFixture) {
    let store = fixture.open().await;
    let mut reservations = Vec::new();
    for _call in 0..150 {
        reservations.push(Client::for_key("a").hold(&store, 150).await.unwrap());
    }
    // Calls that finish in one batch share an entry of a shared store's log.
    for (cost, reservation) in (0..).zip(reservations) {
        let settlement = reservation.settle(dollars(cost), "ok");
        if cost >= 30 {
            settlement.await;
        }
    }
    for limit in [7, 150, 1_000].map(Some) {
        assert_eq!(list_costs(&store, CallQuery { limit, ..CallQuery::default() }).await, Vec::from_iter(0..150));
        let descending_query = CallQuery { limit, newest_first: true, ..CallQuery::default() };
        assert_eq!(list_costs(&store, descending_query).await, Vec::from_iter((0..150).rev()));
    }
    for (after, newest_first, expected_count) in
        [(i64::MAX, false, 0), (i64::MAX, true, 150), (-1, false, 150), (-1, true, 0)]
    {
        let query = CallQuery { after: Some(after), newest_first, ..CallQuery::default() };
        assert_eq!(list_costs(&store, query).await.len(), expected_count);
    }
}

async fn log_filters_by_each_field(fixture: StoreFixture) {
    let store = fixture.open().await;
    make_history(&fixture, &store).await;
    for (filter, expected) in [
        (r#"{"key": "a"}"#, vec![1, 2]),
        (r#"{"tenant": "t"}"#, vec![1]),
        (r#"{"user": "ann"}"#, vec![1]),
        (r#"{"run": "r"}"#, vec![1]),
        (r#"{"model": "big"}"#, vec![2, 4]),
        (r#"{"outcome": "spend"}"#, vec![0]),
        (r#"{"since": "2027-01-16", "outcome": "ok"}"#, vec![2, 4]),
        (r#"{"key": "a*", "model": "small"}"#, vec![]),
    ] {
        let query = CallQuery { limit: Some(1), ..serde_json::from_str(filter).unwrap() };
        assert_eq!(list_costs(&store, query.clone()).await, expected, "{filter}");
        assert!(
            list_costs(&store, CallQuery { newest_first: true, ..query }).await.iter().rev().eq(&expected),
            "{filter}"
        );
    }
}

async fn log_is_pruned_to_max_calls(mut fixture: StoreFixture) {
    fixture.retention.max_calls = 100;
    let store = fixture.open().await;
    for _round in 0..20 {
        (0..50).for_each(|_| log_refusal(&store, &default_client(), "spend"));
        wait_for_recovery(&store).await;
    }
    let retained_count = read_log(&store).await.len();
    assert!((100..=300).contains(&retained_count), "{retained_count}");
    assert_eq!(store.get_guard_counts(&UsageQuery::default()).await.unwrap()[0].refusals, 1_000);
}

async fn usage_is_grouped_and_filtered(fixture: StoreFixture) {
    let store = fixture.open().await;
    make_history(&fixture, &store).await;
    for (query, expected) in [
        (r#"{}"#, "=7"),
        (r#"{"by": "key"}"#, "a*=4 a=3"),
        (r#"{"by": "tenant"}"#, "=6 t=1"),
        (r#"{"by": "upstream"}"#, "=5 up=2"),
        (r#"{"by": "model", "key": "a"}"#, "big=2 small=1"),
        (r#"{"by": "model", "key": "a*"}"#, "big=4"),
        (r#"{"by": "user"}"#, "=6 ann=1"),
        (r#"{"by": "run", "since": "2027-01-16"}"#, "=4 r2=2"),
        (r#"{"by": "run", "tenant": "t", "since": "2020-01-01"}"#, "r.a=1"),
        (r#"{"since": "2027-02-01"}"#, ""),
    ] {
        let rows = store.get_usage(&serde_json::from_str(query).unwrap()).await.unwrap();
        let formatted_rows = rows.iter().map(|(name, row)| format!("{name}={}", row.spent_usd.0 / NANOS_PER_DOLLAR));
        assert_eq!(Vec::from_iter(formatted_rows).join(" "), expected, "{query}");
    }
    let row =
        store.get_usage(&UsageQuery { by: Some(Group::Model), ..UsageQuery::default() }).await.unwrap().remove(0).1;
    assert_eq!((row.requests, row.input_tokens, row.output_tokens, row.bounded_usd), (2, 7, 9, Usd::from_dollars(4)));
    let expired_query = UsageQuery { since: Some(date(2020, 1, 2)), ..UsageQuery::default() };
    assert!(matches!(store.get_usage(&expired_query).await, Err(StoreError::Invalid(_))));
}

async fn aggregates_daily_usage_and_guard_counts(fixture: StoreFixture) {
    let store = fixture.open().await;
    make_history(&fixture, &store).await;
    let format_daily_usage = async |day, key: Option<&str>| {
        let scope = key.map(|key| spendstop_core::limits::ScopeId::Key(key.into()));
        let rows = store.get_daily_usage(date(2027, 1, day), scope.as_ref()).await.unwrap();
        Vec::from_iter(rows.iter().map(|row| format!("{} {} {}", row.date, row.model, row.usage.spent_usd)))
    };
    assert_eq!(format_daily_usage(1, None).await, ["2027-01-15 small 1.00", "2027-01-16 big 6.00"]);
    assert_eq!(
        [format_daily_usage(16, None).await, format_daily_usage(16, Some("a")).await],
        [["2027-01-16 big 6.00"], ["2027-01-16 big 2.00"]]
    );
    let rows = store.get_guard_counts(&UsageQuery::default()).await.unwrap();
    let rows = Vec::from_iter(rows.iter().map(|row| (&*row.guard, &*row.key, row.refusals, row.warnings)));
    assert_eq!(rows, [("spend", "a*", 1, 0), ("loop", "a", 0, 1)]);
}

async fn correction_updates_log_ledger_and_rollups(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    default_client().charge(&store, Charge::from_upper_bound(Usd::from_dollars(8))).await;
    log_refusal(&store, &default_client(), "spend");
    let ids = Vec::from_iter(read_log(&store).await.iter().map(|call| call.id));
    for (old_dollars, new_dollars) in [(8, 1), (1, 3)] {
        let previous_call = store.correct_cost(ids[0], Usd::from_dollars(new_dollars)).await.unwrap().unwrap();
        assert_eq!(
            (previous_call.result.charge.cost, get_spent_totals(&store).await),
            (Usd::from_dollars(old_dollars), vec![new_dollars; 4])
        );
    }
    for invalid_id in [ids[1], 99, 0] {
        assert_eq!(store.correct_cost(invalid_id, Usd::ZERO).await.unwrap(), None);
    }
    fixture.simulate_crash(store);
    let store = fixture.open().await;
    assert_eq!((read_log(&store).await[0].result.charge, get_spent_totals(&store).await), (dollars(3), vec![3; 4]));
    assert_eq!(store.get_usage(&UsageQuery::default()).await.unwrap()[0].1.bounded_usd, Usd::ZERO);
}

async fn upper_bound_can_be_corrected_to_lower_bound(fixture: StoreFixture) {
    let store = fixture.open().await;
    let lower_bound = Charge::from_upper_bound(Usd::from_dollars(2));
    default_client().charge(&store, Charge::from_upper_bound(Usd::from_dollars(8))).await;
    store.correct_cost_to_bound(read_log(&store).await[0].id, lower_bound.cost).await.unwrap();
    assert_eq!((read_log(&store).await[0].result.charge, get_spent_totals(&store).await), (lower_bound, vec![2; 4]));
    assert_eq!(store.get_usage(&UsageQuery::default()).await.unwrap()[0].1.bounded_usd, lower_bound.cost);
}

async fn concurrent_corrections_keep_ledger_consistent(fixture: StoreFixture) {
    let store = fixture.open().await;
    default_client().spend(&store, 1).await;
    let id = read_log(&store).await[0].id;
    let correct_to = async |cost| store.correct_cost(id, Usd::from_dollars(cost)).await.unwrap();
    tokio::join!(correct_to(2), correct_to(3), correct_to(4), correct_to(5), correct_to(6));
    assert_eq!(get_spent_totals(&store).await, [read_log(&store).await[0].result.charge.cost.0 / NANOS_PER_DOLLAR; 4]);
}

async fn correction_is_retained_while_call_is_in_log(fixture: StoreFixture) {
    let store = fixture.open().await;
    let reservation = default_client().hold(&store, 8).await.unwrap();
    fixture.advance_clock(DAY_MS);
    reservation.settle(dollars(8), "ok").await;
    let id = read_log(&store).await[0].id;
    store.correct_cost(id, Usd::from_dollars(5)).await.unwrap();
    fixture.advance_clock(DAY_MS + HOUR_MS);
    wait_for_recovery(&store).await;
    store.correct_cost(id, Usd::from_dollars(5)).await.unwrap();
    assert_eq!(get_spent_totals(&store).await, [0, 0, 5, 5]);
}
