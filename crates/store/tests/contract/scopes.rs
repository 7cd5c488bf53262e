//! Scopes that do not follow from a call's attribution, and the stored formats that carry them.

use spendstop_core::ledger::ConcurrencyLimitError;
use spendstop_core::limits::{Limits, Scope, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::window::Window;
use spendstop_store::{Location, Options, ReserveResult, Store, migrate};

use crate::calls::{Client, budget_limits, dollars, read_log};
use crate::fixture::{START_TIME, StoreFixture, parse_timestamp_ms};

on_both_stores!(
    extra_scope_limits_calls_of_all_keys,
    extra_scope_survives_crash_and_correction,
    reservation_can_have_hundreds_of_scopes,
);

/// Returns a client of `key` whose only limits are on a tag: $10 a day, $10 in total, and three concurrent calls.
fn tagged_client(key: &str) -> Client {
    let limits = Limits { concurrency: Some(3), ..budget_limits(&[Window::Day, Window::Total], 10) };
    let mut client = Client::for_key(key);
    client.scopes.insert(1, Scope { id: ScopeId::Tag("project=search".into()), limits: limits.into() });
    client
}

/// Returns the dollars that are spent and held in the tag's two quotas.
async fn get_tag_balance(store: &Store) -> [Vec<u64>; 2] {
    [tagged_client("a").get_spent_dollars(store).await, tagged_client("a").get_held_dollars(store).await]
}

async fn extra_scope_limits_calls_of_all_keys(fixture: StoreFixture) {
    let store = fixture.open().await;
    tagged_client("a").spend(&store, 6).await;
    Client::for_key("a").spend(&store, 50).await;
    assert!(tagged_client("b").hold(&store, 5).await.is_none());
    let mut reservations = Vec::new();
    for key in ["a", "b", "c"] {
        reservations.push(tagged_client(key).hold(&store, 1).await.unwrap());
    }
    assert_eq!(get_tag_balance(&store).await, [[6, 6], [3, 3]]);
    let (result, _) = tagged_client("d").try_hold(&store, dollars(1)).await;
    assert!(matches!(result, ReserveResult::ConcurrencyLimited(ConcurrencyLimitError::Calls(1))), "{result:?}");
    drop(reservations);
    assert!(tagged_client("d").hold(&store, 4).await.is_some());
}

async fn extra_scope_survives_crash_and_correction(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    tagged_client("a").spend(&store, 1).await;
    tagged_client("a").hold(&store, 2).await.unwrap().defer("job".into()).await;
    let _in_flight_reservation = tagged_client("b").hold(&store, 4).await.unwrap();
    fixture.simulate_crash(store);

    let store = fixture.open().await;
    fixture.advance_past_node_timeout(&[&store]).await;
    assert_eq!(get_tag_balance(&store).await, [[5, 5], [2, 2]]);
    let orphaned_call = read_log(&store).await.into_iter().find(|call| call.result.outcome == "gateway_died").unwrap();
    store.correct_cost(orphaned_call.id, Usd::from_dollars(2)).await.unwrap().unwrap();
    assert_eq!(get_tag_balance(&store).await, [[3, 3], [2, 2]]);
    store.take_deferred().remove(0).0.settle(dollars(1), "ok").await;
    store.flush().await.unwrap();
    fixture.simulate_crash(store);

    let store = fixture.open().await;
    assert_eq!(get_tag_balance(&store).await, [[4, 4], [0, 0]]);
    let mut reservations = Vec::new();
    for _permit in 0..3 {
        reservations.push(tagged_client("c").hold(&store, 2).await.expect("the crash leaked no permit and no hold"));
    }
}

async fn reservation_can_have_hundreds_of_scopes(fixture: StoreFixture) {
    let store = fixture.open().await;
    let mut client = tagged_client("a");
    let build_scope = |index| Scope { id: ScopeId::Tag(format!("index={index}").into()), limits: Default::default() };
    client.scopes.splice(..0, (0..300).map(build_scope));
    client.spend(&store, 6).await;
    assert!(client.hold(&store, 5).await.is_none());
}

#[tokio::test]
async fn extra_scope_survives_migration_in_both_directions() {
    let fixture = StoreFixture::valkey();
    let data_dir = fixture.data_dir.path();
    let sqlite_options = Options { location: Location::Sqlite, ..fixture.options() };
    let store = fixture.open().await;
    tagged_client("a").spend(&store, 4).await;
    tagged_client("a").hold(&store, 3).await.unwrap().defer("job".into()).await;
    drop(store);
    migrate(data_dir, fixture.options(), sqlite_options.clone()).await.unwrap();
    assert_eq!(get_tag_balance(&Store::open(data_dir, sqlite_options.clone()).await.unwrap()).await, [[4, 4], [3, 3]]);
    migrate(data_dir, sqlite_options, fixture.options()).await.unwrap();

    let store = fixture.open().await;
    store.correct_cost(read_log(&store).await[0].id, Usd::from_dollars(1)).await.unwrap().unwrap();
    store.take_deferred().remove(0).0.settle(dollars(2), "ok").await;
    assert_eq!(get_tag_balance(&store).await, [[3, 3], [0, 0]]);
}

#[tokio::test]
async fn shared_store_stays_at_format_version_1_until_a_call_has_an_extra_scope() {
    let fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    let get_format_version = || fixture.server().query::<u32>(&["HGET", "{spendstop}:meta", "format"]);
    let limits = budget_limits(&[Window::Day], 9);
    let client = Client::for_key("a").for_user("ann", limits).in_run("r.a", Limits::default());
    client.spend(&store, 1).await;
    assert_eq!(get_format_version(), 1);
    tagged_client("a").spend(&store, 1).await;
    client.spend(&store, 1).await;
    assert_eq!(get_format_version(), 2);
}

#[tokio::test]
async fn sqlite_format_version_1_calls_keep_their_default_scopes() {
    let fixture = StoreFixture::sqlite();
    let time_ms = parse_timestamp_ms(START_TIME);
    let limits = budget_limits(&[Window::Total], 10);
    let user_windows = limits.limited_windows().0;
    let connection = fixture.execute_sql(include_str!("../../migrations/1.sql"));
    for (id, cost_dollars, outcome) in [(1, 1, "ok"), (2, 2, "in_flight"), (3, 4, "in_flight")] {
        let cost = Usd::from_dollars(cost_dollars).0;
        let sql = format!(
            "INSERT INTO calls VALUES ({id}, {time_ms}, 'a', NULL, 'ann', 'r', 'r', NULL, NULL, {user_windows}, NULL, 1, \
             {cost}, 0, 0, {cost}, 0, NULL, '{outcome}')"
        );
        connection.execute_batch(&sql).unwrap();
    }
    connection.execute_batch("INSERT INTO jobs VALUES (3, 'job'); PRAGMA user_version = 1;").unwrap();
    drop(connection);

    let store = fixture.open().await;
    let client =
        Client::for_key("a").with_limits("key", limits.clone()).for_user("ann", limits.clone()).in_run("r", limits);
    assert_eq!([client.get_spent_dollars(&store).await, client.get_held_dollars(&store).await], [[3; 3], [4; 3]]);
    store.correct_cost(2, Usd::ZERO).await.unwrap().unwrap();
    store.take_deferred().remove(0).0.settle(dollars(1), "ok").await;
    assert_eq!([client.get_spent_dollars(&store).await, client.get_held_dollars(&store).await], [[2; 3], [0; 3]]);
    tagged_client("a").spend(&store, 1).await;
}
