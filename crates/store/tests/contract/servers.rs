//! A shared store that is unavailable, has lost data, or is not configured to be durable.

use std::collections::BTreeSet;

use spendstop_core::limits::Limits;
use spendstop_core::window::{DAY_MS, Window};
use spendstop_store::{Location, Options, Store, StoreError};

use crate::calls::{Client, budget_limits, default_client, dollars, get_spent_totals};
use crate::fixture::{StoreFixture, wait_for_recovery, wait_until};
use crate::records::build_provider_object;
use crate::reports::make_history;

fn wait_for_error(store: &Store, text: &str) {
    wait_until(|| store.current_error().is_some_and(|error| error.to_string().contains(text)));
}

async fn get_open_error(fixture: &StoreFixture) -> String {
    fixture.try_open().await.err().unwrap().to_string()
}

#[tokio::test]
async fn holds_survive_server_kill() {
    let fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();
    fixture.server().kill();
    assert!(matches!(
        default_client().new_reservation(&store).hold(dollars(1), true).await,
        Err(StoreError::Unreachable(_))
    ));
    assert!(in_flight_reservation.settle(dollars(3), "ok").await.is_empty());
    fixture.server().restart();
    wait_for_recovery(&store).await;
    fixture.server().run_command("SCRIPT FLUSH");
    assert_eq!(
        (get_spent_totals(&store).await, default_client().get_held_dollars(&store).await),
        (vec![3, 3, 3, 3], vec![0, 0, 0])
    );
}

#[tokio::test]
async fn rejects_flushed_or_replaced_store_until_restored() {
    let fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    default_client().spend(&store, 3).await;
    fixture.proxy().start_partition();
    // The server may still be processing a batch.
    fixture.server().restart();
    let snapshot = fixture.server().take_snapshot();
    fixture.server().run_command("FLUSHALL");
    fixture.proxy().end_partition();
    wait_for_error(&store, "is empty");
    assert!(get_open_error(&fixture).await.contains("is empty"));
    assert!(get_open_error(&fixture.new_peer()).await.contains("running gateways"));
    fixture.server().query::<u64>(&["HSET", "{spendstop}:meta", "id", "another", "format", "1"]);
    wait_for_error(&store, "has a different store ID");
    assert!(default_client().new_reservation(&store).hold(dollars(1), true).await.is_err());
    fixture.server().restart_from(&snapshot);
    wait_for_recovery(&store).await;
    assert_eq!(get_spent_totals(&store).await, [3, 3, 3, 3]);
}

#[tokio::test]
async fn all_nodes_reject_rolled_back_store_until_checkpoint_is_deleted() {
    let fixture = StoreFixture::valkey();
    let peer = fixture.new_peer();
    let store = fixture.open().await;
    let peer_store = peer.open().await;
    peer.proxy().start_partition();
    default_client().spend(&store, 1).await;
    let snapshot = fixture.server().take_snapshot();
    default_client().spend(&store, 3).await;
    fixture.server().restart_from(&snapshot);
    wait_for_error(&store, "has lost writes");
    peer.proxy().end_partition();
    wait_for_error(&peer_store, "has lost writes");
    drop((store, peer_store));
    assert!(get_open_error(&fixture).await.contains("has lost writes"));
    std::fs::remove_file(fixture.data_dir.path().join("store-seen")).unwrap();
    assert_eq!(get_spent_totals(&fixture.open().await).await, [1, 1, 1, 1]);
}

#[tokio::test]
async fn rejects_non_durable_or_newer_store() {
    let fixture = StoreFixture::valkey();
    for (setting, invalid_value, required_value) in [
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
    ] {
        fixture.server().run_command(&format!("CONFIG SET maxmemory 1gb {setting} {invalid_value}"));
        assert!(get_open_error(&fixture).await.ends_with(&format!("configure it with `{setting} {required_value}`")));
        fixture.server().run_command(&format!("CONFIG SET {setting} {required_value}"));
    }
    fixture.server().run_command("CONFIG SET appendonly no");
    assert!(get_open_error(&fixture).await.contains("`appendonly yes`"));
    fixture.server().run_command("ACL SETUSER default -config");
    assert!(get_open_error(&fixture).await.contains("?durable=trust"));
    let location: Location = format!("{}?durable=trust", fixture.options().location).parse().unwrap();
    let open_trusted =
        || Store::open(fixture.data_dir.path(), Options { location: location.clone(), ..fixture.options() });
    open_trusted().await.unwrap();
    fixture.server().run_command("HSET {spendstop}:meta format 99");
    assert!(matches!(open_trusted().await, Err(StoreError::TooNew { found_version: 99, .. })));
}

#[tokio::test]
async fn out_of_memory_store_applies_no_part_of_batch() {
    let fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();
    fixture.server().run_command("CONFIG SET maxmemory 1");
    in_flight_reservation.settle(dollars(3), "ok").await;
    assert!(store.current_error().is_some());
    fixture.server().run_command("CONFIG SET maxmemory 0");
    wait_for_recovery(&store).await;
    assert_eq!(get_spent_totals(&store).await, [3, 3, 3, 3]);
}

#[tokio::test]
async fn partly_applied_batch_is_not_reapplied() {
    let fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();
    fixture.server().run_command("ACL SETUSER default -xadd");
    in_flight_reservation.settle(dollars(3), "ok").await;
    wait_for_error(&store, "only part of a batch");
    fixture.server().run_command("ACL SETUSER default +xadd");
    drop(store);
    assert_eq!(get_spent_totals(&fixture.open().await).await, [3, 3, 3, 3]);
}

#[tokio::test]
async fn every_key_expires_or_is_bounded() {
    let mut fixture = StoreFixture::valkey();
    let store = fixture.open().await;
    make_history(&fixture, &store).await;
    let user_client =
        Client::for_key("a").for_user("ann", Limits { max_users: Some(9), ..budget_limits(&[Window::Day], 9) });
    user_client.spend(&store, 1).await;
    store.put_provider_object("id".into(), build_provider_object("a", 1, None), store.now() + DAY_MS);
    store.ban_field("a", "field");
    let _in_flight_reservation = user_client.hold(&store, 1).await;
    fixture.simulate_crash(store);
    let store = fixture.open().await;
    fixture.advance_past_node_timeout(&[&store]).await;
    store.correct_cost(1, dollars(0).cost).await.unwrap().unwrap();
    fixture.advance_clock(4 * DAY_MS);
    wait_for_recovery(&store).await;
    drop(store);

    let keys: BTreeSet<String> = fixture.server().query(&["KEYS", "*"]);
    let persistent_keys = keys.iter().filter(|name| fixture.server().query::<i64>(&["PTTL", name]) == -1);
    let persistent_keys = Vec::from_iter(persistent_keys.map(|name| name.strip_prefix("{spendstop}:").unwrap()));
    let configured_scopes = ["deployment/", "key/a", "key/a*", "tenant/t", "upstream/up"];
    let other_keys = [
        "changes",
        "ids:ban",
        "ids:time_zone",
        "log",
        "meta",
        "records:ban",
        "records:time_zone",
        "sheet:spend/all",
        "sheet:totals/all",
    ]
    .map(String::from);
    assert_eq!(persistent_keys, [&configured_scopes.map(|name| format!("account:{name}"))[..], &other_keys].concat());
    assert_eq!(fixture.server().query::<u64>(&["XLEN", "{spendstop}:log"]), 0);
}
