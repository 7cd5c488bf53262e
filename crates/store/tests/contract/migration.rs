//! Migration between SQLite and a shared store.

use spendstop_core::limits::{Limits, ScopeId};
use spendstop_core::window::{DAY_MS, NEVER, Window};
use spendstop_store::{Group, Location, MigrationSummary, Options, Result, Store, StoreError, UsageQuery, migrate};

use crate::calls::{Client, budget_limits, default_client, dollars, get_spent_totals, read_log};
use crate::fixture::{StoreFixture, wait_for_recovery};
use crate::records::{build_key, build_provider_object};
use crate::reports::make_history;
use crate::runs::{build_run, run_client, touch_session};

#[derive(Clone, Copy)]
enum StoreKind {
    Sqlite,
    Valkey,
}

fn build_options(fixture: &StoreFixture, kind: StoreKind) -> Options {
    match kind {
        StoreKind::Sqlite => Options { location: Location::Sqlite, ..fixture.options() },
        StoreKind::Valkey => fixture.options(),
    }
}

async fn open_store(fixture: &StoreFixture, kind: StoreKind) -> Result<Store> {
    match kind {
        StoreKind::Sqlite => Store::open(fixture.data_dir.path(), build_options(fixture, kind)).await,
        StoreKind::Valkey => fixture.try_open().await,
    }
}

async fn run_migration(fixture: &StoreFixture, source: StoreKind, target: StoreKind) -> Result<MigrationSummary> {
    migrate(fixture.data_dir.path(), build_options(fixture, source), build_options(fixture, target)).await
}

fn user_client() -> Client {
    Client::for_key("b").for_user("ann", Limits { max_users: Some(1), ..budget_limits(&[Window::Hour], 9) })
}

async fn populate_store(fixture: &StoreFixture, store: &Store) {
    make_history(fixture, store).await;
    store.put_record("a".into(), &build_key("a", 1), NEVER);
    store.put_provider_object("id".into(), build_provider_object("a", 1, Some("note")), store.now() + DAY_MS);
    store.update_control(&ScopeId::Deployment, |control| control.throttle = Some(5)).await.unwrap();
    store.open_run(build_run("r", store.now())).await.unwrap();
    touch_session(store, "r").await;
    user_client().spend(store, 1).await;
    store.correct_cost(read_log(store).await[0].id, dollars(2).cost).await.unwrap();
    user_client().hold(store, 3).await.unwrap().defer("job".into()).await;
}

/// Returns the result of every kind of query, except for details in which backends may differ.
async fn dump_store(store: &Store) -> Vec<String> {
    let get_usage_by = async |group| store.get_usage(&UsageQuery { by: Some(group), ..UsageQuery::default() }).await;
    let finished_calls =
        Vec::from_iter(read_log(store).await.into_iter().filter(|call| call.result.outcome != "in_flight"));
    let statuses = [user_client().get_statuses(store).await, run_client("r.a").get_statuses(store).await];
    let query_results: [&dyn std::fmt::Debug; _] = [
        &(
            store.list_keys(None, 9),
            store.list_controls(),
            store.get_run("r").await,
            touch_session(store, "other").await,
        ),
        &store.get_provider_objects("a", vec!["id".into()]).await,
        &(
            get_usage_by(Group::Key).await,
            get_usage_by(Group::User).await,
            store.get_guard_counts(&UsageQuery::default()).await,
        ),
        &(
            store.get_daily_usage(store.today().first_of_month(), None).await,
            store.get_run_reports(&["r".into()]).await,
        ),
        &(statuses, &default_client().get_statuses(store).await[1..]),
        &finished_calls,
        &Vec::from_iter(
            store.take_deferred().iter().map(|(reservation, note)| (reservation.current_hold(), note.clone())),
        ),
    ];
    query_results.map(|query_result| format!("{query_result:?}")).into()
}

#[tokio::test]
async fn round_trip_preserves_data_and_disables_source() {
    let fixture = StoreFixture::valkey();
    populate_store(&fixture, &open_store(&fixture, StoreKind::Sqlite).await.unwrap()).await;
    let expected_contents = dump_store(&open_store(&fixture, StoreKind::Sqlite).await.unwrap()).await;
    assert!(open_store(&fixture, StoreKind::Valkey).await.is_err());
    for (source, target) in [
        (StoreKind::Sqlite, StoreKind::Valkey),
        (StoreKind::Valkey, StoreKind::Sqlite),
        (StoreKind::Sqlite, StoreKind::Valkey),
    ] {
        let summary = run_migration(&fixture, source, target).await.unwrap();
        assert_eq!((summary.key_count, summary.call_count), (1, 6));
        assert!(open_store(&fixture, source).await.is_err() && run_migration(&fixture, source, target).await.is_err());
        assert_eq!(dump_store(&open_store(&fixture, target).await.unwrap()).await, expected_contents);
    }
    let store = fixture.open().await;
    store.take_deferred().remove(0).0.settle(dollars(2), "ok").await;
    assert_eq!(
        (user_client().get_spent_dollars(&store).await, user_client().get_held_dollars(&store).await),
        (vec![3], vec![0])
    );
    store.put_provider_object("id".into(), build_provider_object("b", 2, None), NEVER);
    assert_eq!(
        store.get_provider_objects("b", vec!["id".into()]).await.unwrap(),
        [Some(build_provider_object("a", 1, None))]
    );
    fixture.advance_clock(DAY_MS);
    wait_for_recovery(&store).await;
    assert_eq!(store.get_provider_objects("a", vec!["id".into()]).await.unwrap(), [None]);
}

#[tokio::test]
async fn interrupted_migration_disables_both_stores_until_rerun() {
    let fixture = StoreFixture::valkey();
    populate_store(&fixture, &open_store(&fixture, StoreKind::Sqlite).await.unwrap()).await;
    let expected_contents = dump_store(&open_store(&fixture, StoreKind::Sqlite).await.unwrap()).await;
    let complete_migration = async |source, target| {
        assert!(open_store(&fixture, source).await.is_err() && open_store(&fixture, target).await.is_err());
        assert!(run_migration(&fixture, target, source).await.is_err());
        run_migration(&fixture, source, target).await.unwrap();
        assert_eq!(dump_store(&open_store(&fixture, target).await.unwrap()).await, expected_contents);
    };
    fixture.proxy().drop_response_to("tree/r2", true);
    assert!(run_migration(&fixture, StoreKind::Sqlite, StoreKind::Valkey).await.is_err());
    fixture.proxy().end_partition();
    complete_migration(StoreKind::Sqlite, StoreKind::Valkey).await;

    fixture.execute_sql("CREATE TRIGGER full BEFORE INSERT ON calls BEGIN SELECT raise(FAIL, 'full'); END");
    assert!(run_migration(&fixture, StoreKind::Valkey, StoreKind::Sqlite).await.is_err());
    fixture.execute_sql("DROP TRIGGER full");
    complete_migration(StoreKind::Valkey, StoreKind::Sqlite).await;
}

#[tokio::test]
async fn rejected_migration_leaves_target_unusable() {
    let fixture = StoreFixture::valkey();
    let peer = fixture.new_peer();
    let running_store = peer.open().await;
    default_client().spend(&running_store, 1).await;
    assert!(matches!(run_migration(&peer, StoreKind::Valkey, StoreKind::Sqlite).await, Err(StoreError::Invalid(_))));
    assert!(open_store(&peer, StoreKind::Sqlite).await.is_err());
    drop(running_store);

    default_client().spend(&open_store(&fixture, StoreKind::Sqlite).await.unwrap(), 2).await;
    assert!(matches!(run_migration(&fixture, StoreKind::Sqlite, StoreKind::Valkey).await, Err(StoreError::Invalid(_))));
    assert!(open_store(&fixture, StoreKind::Valkey).await.is_err());
}

#[tokio::test]
async fn migration_from_empty_directory_erases_nothing() {
    let fixture = StoreFixture::valkey();
    default_client().spend(&fixture.open().await, 1).await;
    run_migration(&fixture, StoreKind::Valkey, StoreKind::Sqlite).await.unwrap();
    assert!(matches!(
        run_migration(&fixture.new_peer(), StoreKind::Sqlite, StoreKind::Valkey).await,
        Err(StoreError::Invalid(_))
    ));
    assert!(fixture.try_open().await.is_err());
}

#[tokio::test]
async fn gateway_partitioned_during_migration_is_charged_and_refuses_holds() {
    let partitioned_fixture = StoreFixture::valkey();
    let fixture = partitioned_fixture.new_peer();
    let partitioned_store = partitioned_fixture.open().await;
    let _in_flight_reservation = default_client().hold(&partitioned_store, 4).await;
    partitioned_fixture.proxy().start_partition();
    fixture.advance_clock(11_000);
    run_migration(&fixture, StoreKind::Valkey, StoreKind::Sqlite).await.unwrap();
    assert_eq!(get_spent_totals(&open_store(&fixture, StoreKind::Sqlite).await.unwrap()).await, [4, 4, 4, 4]);
    partitioned_fixture.proxy().end_partition();
    wait_for_recovery(&partitioned_store).await;
    assert!(default_client().new_reservation(&partitioned_store).hold(dollars(1), true).await.is_err());
}
