//! Records, and the types that are stored as records: keys, controls, breaches and provider objects.

use serde::{Deserialize, Serialize};
use spendstop_core::amounts::Amounts;
use spendstop_core::control::Grant;
use spendstop_core::limits::ScopeId;
use spendstop_core::money::Usd;
use spendstop_core::overrun::OverrunCorrection;
use spendstop_core::window::{DAY_MS, NEVER};
use spendstop_store::{Document, Key, ProviderObjectRecord, ScanQuery, Store, StoreError};

use crate::calls::default_client;
use crate::fixture::{HOUR_MS, StoreFixture};

on_both_stores!(
    provider_object_keeps_first_owner_across_crash_until_expiry,
    owned_record_can_be_deleted,
    concurrent_updates_are_all_applied,
    update_retries_after_concurrent_put,
    scan_paginates_prefix_in_both_directions,
    update_sets_expiry_and_put_only_extends_it,
    key_rotation_invalidates_old_secret_immediately,
    freezes_and_grants_survive_restart,
    breaches_and_bans_persist_until_cleared,
);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Counter(pub u32);

impl Document for Counter {
    const KIND: &'static str = "counter";
}

pub fn build_key(name: &str, secret: u8) -> Key {
    let name = name.into();
    let hash = [secret; 32];
    let policy = "default".into();
    Key { name, hash, policy, tenant: None, created_at_ms: 0, expires_at_ms: None, revoked_at_ms: None }
}

pub fn build_provider_object(key: &str, tokens: u64, note: Option<&str>) -> ProviderObjectRecord {
    ProviderObjectRecord {
        key: key.into(),
        user: None,
        upstream: "u".into(),
        model: None,
        reasoning_context: None,
        tokens: Some(tokens),
        note: note.map(Into::into),
    }
}

pub async fn increment_counter(store: &Store, id: &str, expires_at_ms: i64) {
    let increment = |counter: &mut Option<Counter>| {
        counter.get_or_insert_default().0 += 1;
        Ok::<_, StoreError>(())
    };
    store.update_record(id, expires_at_ms, increment).await.unwrap();
}

async fn scan_ids(store: &Store, query: ScanQuery) -> Vec<String> {
    store.scan_records::<Counter>(query).await.unwrap().into_iter().map(|(id, _)| id).collect()
}

async fn provider_object_keeps_first_owner_across_crash_until_expiry(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    for object in [
        build_provider_object("a", 1, Some("note")),
        build_provider_object("ab", 2, None),
        build_provider_object("a", 3, None),
    ] {
        store.put_provider_object("r".into(), object, store.now() + DAY_MS);
    }
    assert_eq!(
        store.get_provider_objects("ab", vec!["r".into()]).await.unwrap(),
        [Some(build_provider_object("a", 3, None))]
    );
    fixture.simulate_crash(store);
    let objects = fixture.open().await.get_provider_objects("a", vec!["r".into(), "s".into()]).await.unwrap();
    assert_eq!(objects, [Some(build_provider_object("a", 3, Some("note"))), None]);
    fixture.advance_clock(DAY_MS);
    assert_eq!(fixture.open().await.get_provider_objects("a", vec!["r".into()]).await.unwrap(), [None]);
}

async fn owned_record_can_be_deleted(fixture: StoreFixture) {
    let store = fixture.open().await;
    let mut attempt_count = 0;
    store.put_provider_object("r".into(), build_provider_object("a", 1, None), NEVER);
    let delete = |record: &mut Option<ProviderObjectRecord>| {
        *record = None;
        attempt_count += 1;
        assert_eq!(attempt_count, 1);
        Ok::<_, StoreError>(())
    };
    store.update_record("r", NEVER, delete).await.unwrap();
    assert_eq!(store.get_record::<ProviderObjectRecord>("r").await.unwrap(), None);
}

async fn concurrent_updates_are_all_applied(fixture: StoreFixture) {
    let store = fixture.open().await;
    let increment_ten_times = async || {
        for _iteration in 0..10 {
            increment_counter(&store, "c", NEVER).await;
        }
    };
    tokio::join!(increment_ten_times(), increment_ten_times(), increment_ten_times());
    assert_eq!(store.get_record("c").await.unwrap(), Some(Counter(30)));
}

async fn update_retries_after_concurrent_put(fixture: StoreFixture) {
    let store = fixture.open().await;
    let increment = |counter: &mut Option<Counter>| {
        if counter.is_none() {
            store.put_record("c".into(), &Counter(10), NEVER);
        }
        counter.get_or_insert_default().0 += 1;
        Ok::<_, StoreError>(())
    };
    store.update_record("c", NEVER, increment).await.unwrap();
    assert_eq!(store.get_record("c").await.unwrap(), Some(Counter(11)));
}

async fn scan_paginates_prefix_in_both_directions(fixture: StoreFixture) {
    let store = fixture.open().await;
    ["a", "b/", "b/1", "b/1:1", "b/2", "b/é", "c"]
        .iter()
        .for_each(|&id| store.put_record(id.into(), &Counter(1), NEVER));
    store.delete_record::<Counter>("b/2").await.unwrap();
    let scan_page = |after: Option<&str>, is_descending| {
        scan_ids(&store, ScanQuery { prefix: "b/".into(), after: after.map(Into::into), is_descending, limit: 2 })
    };
    assert_eq!([scan_page(None, false).await, scan_page(Some("b/1"), false).await], [["b/", "b/1"], ["b/1:1", "b/é"]]);
    assert_eq!([scan_page(None, true).await, scan_page(Some("b/1:1"), true).await], [["b/é", "b/1:1"], ["b/1", "b/"]]);
    assert!(scan_page(Some("b/é"), false).await.is_empty() && scan_page(Some("a"), true).await.is_empty());
}

async fn update_sets_expiry_and_put_only_extends_it(fixture: StoreFixture) {
    let store = fixture.open().await;
    let early_expiry_ms = store.now() + HOUR_MS;
    let late_expiry_ms = store.now() + DAY_MS;
    for (id, expiries) in [
        ("a", [early_expiry_ms, NEVER]),
        ("b", [NEVER, early_expiry_ms]),
        ("c", [late_expiry_ms, early_expiry_ms]),
        ("d", [early_expiry_ms, early_expiry_ms]),
    ] {
        for expires_at_ms in expiries {
            store.put_record(format!("put {id}"), &Counter(0), expires_at_ms);
            increment_counter(&store, &format!("update {id}"), expires_at_ms).await;
        }
    }
    drop(store);
    fixture.advance_clock(HOUR_MS);
    let remaining_ids = scan_ids(&fixture.open().await, ScanQuery { limit: usize::MAX, ..ScanQuery::default() }).await;
    assert_eq!(remaining_ids, ["put a", "put b", "put c", "update a"]);
}

async fn key_rotation_invalidates_old_secret_immediately(fixture: StoreFixture) {
    let store = fixture.open().await;
    for (name, secret) in [("b", 1), ("a", 2), ("b", 3)] {
        store.put_record(name.into(), &build_key(name, secret), NEVER);
    }
    store.flush().await.unwrap();
    let assert_keys = |store: Store| {
        assert_eq!([1, 3].map(|secret| store.get_key_by_hash(&[secret; 32])), [None, Some(build_key("b", 3).into())]);
        assert_eq!(
            [store.list_keys(None, 1), store.list_keys(Some("a"), 9)],
            [[build_key("a", 2).into()], [build_key("b", 3).into()]]
        );
    };
    assert_keys(store);
    assert_keys(fixture.open().await);
}

async fn freezes_and_grants_survive_restart(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    let key_scope = ScopeId::Key("a".into());
    let grant = Grant { amount: Usd::from_dollars(5), expires_at: store.now() + HOUR_MS };
    store.update_control(&key_scope, |control| control.grants.push(grant)).await.unwrap();
    store.update_control(&ScopeId::Deployment, |control| control.frozen_at = Some(1)).await.unwrap();
    fixture.simulate_crash(store);
    let store = fixture.open().await;
    let is_frozen = || store.refuse_if_frozen(default_client().attribution.non_run_scope_ids()).is_err();
    assert!(is_frozen());
    store.update_control(&ScopeId::Deployment, |control| control.frozen_at = None).await.unwrap();
    assert!(!is_frozen());
    for is_hold_expected in [true, false] {
        let mut client = default_client();
        store.apply_controls(&mut client.scopes);
        assert_eq!(client.hold(&store, 15).await.is_some(), is_hold_expected);
        fixture.advance_clock(HOUR_MS);
    }
}

async fn breaches_and_bans_persist_until_cleared(fixture: StoreFixture) {
    let build_correction = |charged_nanos| OverrunCorrection {
        bound: Amounts::for_one_call(1, Usd(1)),
        charged: Amounts::for_one_call(2, Usd(charged_nanos)),
    };
    let store = fixture.open().await;
    [5, 2]
        .into_iter()
        .for_each(|charged_nanos| store.record_breach("a", "maker/model", build_correction(charged_nanos)));
    store.ban_field("a", "field");
    let get_breach_state =
        |store: &Store| (store.get_overrun_correction("a", "maker/model"), store.get_banned_fields("a").len());
    assert_eq!(get_breach_state(&store), (Some(build_correction(5)), 1));
    drop(store);
    let store = fixture.open().await;
    assert_eq!(get_breach_state(&store), (Some(build_correction(5)), 1));
    store.clear_breaches("a").await.unwrap();
    assert_eq!(get_breach_state(&store), (None, 0));
    drop(store);
    assert_eq!(get_breach_state(&fixture.open().await), (None, 0));
}
