//! Restarts, crashes, outages and clock changes.

use jiff::tz::TimeZone;
use spendstop_core::money::Usd;
use spendstop_core::window::DAY_MS;
use spendstop_store::{StoreError, restore_backup};

use crate::calls::{default_client, dollars, get_spent_totals, read_outcomes};
use crate::fixture::{HOUR_MS, MINUTE_MS, StoreFixture, wait_for_recovery};

on_both_stores!(
    crash_charges_open_holds_exactly_once,
    shutdown_charges_in_flight_call_its_hold,
    windows_survive_restart_and_ledger_outlives_log,
    clock_regression_and_time_zone_change_do_not_reset_windows,
    clock_regression_does_not_reopen_previous_day,
    deferred_hold_survives_restarts_and_is_charged_once,
    outage_refuses_holds_and_preserves_charges,
);

async fn crash_charges_open_holds_exactly_once(mut fixture: StoreFixture) {
    default_client().spend(&fixture.open().await, 1).await;
    let store = fixture.open().await;
    default_client().spend(&store, 2).await;
    let _in_flight_reservation = default_client().hold(&store, 4).await;
    fixture.simulate_crash(store);
    for expected_recovered_costs in [vec![Usd::from_dollars(4)], vec![]] {
        let store = fixture.open().await;
        fixture.advance_past_node_timeout(&[&store]).await;
        assert_eq!(get_spent_totals(&store).await, [7, 7, 7, 7]);
        assert_eq!(read_outcomes(&store).await, ["ok", "ok", "gateway_died"]);
        let recovered_costs = store.take_recovered_calls().into_iter().map(|call| call.result.charge.cost);
        assert_eq!(Vec::from_iter(recovered_costs), expected_recovered_costs);
        assert!(store.take_recovered_calls().is_empty());
    }
}

async fn shutdown_charges_in_flight_call_its_hold(fixture: StoreFixture) {
    let store = fixture.open().await;
    let in_flight_reservation = default_client().hold(&store, 4).await;
    default_client().spend(&store, 1).await;
    drop((store, in_flight_reservation));
    assert_eq!(get_spent_totals(&fixture.open().await).await, [5, 5, 5, 5]);
}

async fn windows_survive_restart_and_ledger_outlives_log(fixture: StoreFixture) {
    default_client().spend(&fixture.open().await, 3).await;
    fixture.advance_clock(MINUTE_MS);
    assert_eq!(get_spent_totals(&fixture.open().await).await, [3, 3, 3, 3]);
    fixture.advance_clock(MINUTE_MS);
    assert_eq!(get_spent_totals(&fixture.open().await).await, [0, 3, 3, 3]);
    fixture.advance_clock(3 * DAY_MS);
    let store = fixture.open().await;
    assert_eq!(get_spent_totals(&store).await, [0, 0, 3, 3]);
    assert!(read_outcomes(&store).await.is_empty());
    default_client().spend(&store, 1).await;
    drop(store);
    assert_eq!(get_spent_totals(&fixture.open().await).await, [1, 1, 4, 4]);
}

async fn clock_regression_and_time_zone_change_do_not_reset_windows(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    default_client().spend(&store, 10).await;
    fixture.advance_clock(-2 * DAY_MS);
    assert_eq!(get_spent_totals(&store).await, [10, 10, 10, 10]);
    drop(store);
    assert_eq!(get_spent_totals(&fixture.open().await).await, [10, 10, 10, 10]);
    fixture.advance_clock(3 * MINUTE_MS);
    fixture.time_zone = TimeZone::get("Pacific/Kiritimati").unwrap();
    assert_eq!(get_spent_totals(&fixture.open().await).await[1..], [10, 10, 10]);
}

async fn clock_regression_does_not_reopen_previous_day(fixture: StoreFixture) {
    default_client().spend(&fixture.open().await, 3).await;
    fixture.advance_clock(13 * HOUR_MS);
    let next_day = fixture.open().await.today();
    fixture.advance_clock(-12 * HOUR_MS);
    assert_eq!(fixture.open().await.today(), next_day);
}

async fn deferred_hold_survives_restarts_and_is_charged_once(fixture: StoreFixture) {
    let store = fixture.open().await;
    default_client().hold(&store, 8).await.unwrap().defer("first".to_owned()).await;
    drop(store);
    let store = fixture.open().await;
    store.take_deferred()[0].0.defer("note".to_owned()).await;
    drop(store);
    drop(fixture.open().await);
    let store = fixture.open().await;
    assert!(default_client().hold(&store, 8).await.is_none());
    let (reservation, note) = store.take_deferred().pop().unwrap();
    assert_eq!((reservation.current_hold().0.cost, &*note), (Usd::from_dollars(8), "note"));
    reservation.settle(dollars(1), "ok").await;
    drop(store);
    let store = fixture.open().await;
    assert!(store.take_deferred().is_empty());
    assert_eq!(
        (get_spent_totals(&store).await, default_client().get_held_dollars(&store).await),
        (vec![1, 1, 1, 1], vec![0, 0, 0])
    );
}

async fn outage_refuses_holds_and_preserves_charges(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();
    fixture.start_outage();
    assert!(default_client().new_reservation(&store).hold(dollars(1), true).await.is_err());
    assert!(store.current_error().is_some());
    in_flight_reservation.settle(dollars(3), "ok").await;
    fixture.end_outage();
    wait_for_recovery(&store).await;
    assert!(store.current_error().is_none());
    fixture.simulate_crash(store);
    let store = fixture.open().await;
    assert_eq!(
        (get_spent_totals(&store).await, default_client().get_held_dollars(&store).await),
        (vec![3, 3, 3, 3], vec![0, 0, 0])
    );
    assert_eq!(read_outcomes(&store).await, ["ok"]);
}

#[tokio::test]
async fn rejects_locked_missing_corrupt_or_newer_database() {
    let fixture = StoreFixture::sqlite();
    let store = fixture.open().await;
    assert!(matches!(fixture.try_open().await, Err(StoreError::InUse(_))));
    drop(store);
    fixture.execute_sql("PRAGMA user_version = 99");
    assert!(matches!(fixture.try_open().await, Err(StoreError::TooNew { found_version: 99, .. })));
    std::fs::write(fixture.database_path(), "not a database, but long enough to have had a header".repeat(9)).unwrap();
    assert!(matches!(fixture.try_open().await, Err(StoreError::Failed(_))));
    std::fs::remove_file(fixture.database_path()).unwrap();
    assert!(matches!(fixture.try_open().await, Err(StoreError::DatabaseMissing(_))));
}

#[tokio::test]
async fn backup_is_a_snapshot_and_restore_retains_replaced_database() {
    let fixture = StoreFixture::sqlite();
    let now = jiff::Timestamp::UNIX_EPOCH;
    let store = fixture.open().await;
    let data_dir = fixture.data_dir.path();
    let backup_path = fixture.data_dir.path().join("backup");
    default_client().spend(&store, 1).await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();
    store.write_backup(backup_path.clone()).await.unwrap();
    assert!(store.write_backup(backup_path.clone()).await.is_err(), "a backup must not overwrite a file");
    in_flight_reservation.settle(dollars(2), "ok").await;
    assert!(matches!(restore_backup(data_dir, &backup_path, now), Err(StoreError::InUse(_))));
    drop(store);
    assert!(matches!(restore_backup(data_dir, &data_dir.join("lock"), now), Err(StoreError::Invalid(_))));
    let replaced_path = restore_backup(data_dir, &backup_path, now).unwrap().unwrap();
    assert_eq!(get_spent_totals(&fixture.open().await).await, [5, 5, 5, 5]);
    restore_backup(data_dir, &replaced_path, now + jiff::SignedDuration::from_secs(1)).unwrap();
    assert_eq!(get_spent_totals(&fixture.open().await).await, [3, 3, 3, 3]);
}
