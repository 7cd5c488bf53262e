//! Changes of the time zone. The clock starts on Friday 15 January at 12:00 UTC.

use jiff::tz::TimeZone;
use spendstop_core::window::{DAY_MS, Window};
use spendstop_store::{Options, Store};

use crate::calls::{Client, budget_limits};
use crate::fixture::{HOUR_MS, StoreFixture};

on_both_stores!(
    westward_change_keeps_spend_until_period_ends_in_new_zone,
    westward_change_restores_period_that_ended_during_downtime,
    westward_change_restores_period_after_crash,
    westward_change_does_not_return_to_previous_day,
    eastward_change_keeps_spend_and_starts_next_period_empty,
    command_does_not_change_time_zone,
);

/// Eight hours behind UTC in January.
const WESTERN_ZONE: &str = "America/Los_Angeles";

fn build_client() -> Client {
    Client::for_key("a").with_limits("key", budget_limits(&[Window::Day, Window::Week, Window::Month], 10))
}

async fn open_in_zone(fixture: &mut StoreFixture, zone_name: &str) -> Store {
    fixture.time_zone = TimeZone::get(zone_name).unwrap();
    fixture.open().await
}

async fn westward_change_keeps_spend_until_period_ends_in_new_zone(mut fixture: StoreFixture) {
    build_client().spend(&fixture.open().await, 7).await;
    drop(open_in_zone(&mut fixture, WESTERN_ZONE).await);
    let store = fixture.open().await;
    // Each step ends at 07:00 or 09:00 UTC: on Saturday, on Monday, and on 1 February.
    let steps = [
        (0, [7, 7, 7]),
        (19 * HOUR_MS, [7, 7, 7]),
        (2 * HOUR_MS, [0, 7, 7]),
        (46 * HOUR_MS, [0, 7, 7]),
        (2 * HOUR_MS, [0, 0, 7]),
        (14 * DAY_MS - 2 * HOUR_MS, [0, 0, 7]),
        (2 * HOUR_MS, [0, 0, 0]),
    ];
    for (duration_ms, expected_dollars) in steps {
        fixture.advance_clock(duration_ms);
        assert_eq!(build_client().get_spent_dollars(&store).await, expected_dollars, "at {}", store.now());
    }
}

async fn westward_change_restores_period_that_ended_during_downtime(mut fixture: StoreFixture) {
    build_client().spend(&fixture.open().await, 7).await;
    fixture.advance_clock(16 * DAY_MS + 13 * HOUR_MS);
    let store = open_in_zone(&mut fixture, WESTERN_ZONE).await;
    assert_eq!(build_client().get_spent_dollars(&store).await, [0, 0, 7]);
}

async fn westward_change_restores_period_after_crash(mut fixture: StoreFixture) {
    let store = fixture.open().await;
    build_client().spend(&store, 7).await;
    store.flush().await.unwrap();
    fixture.simulate_crash(store);
    fixture.advance_clock(16 * DAY_MS + 13 * HOUR_MS);
    let store = open_in_zone(&mut fixture, WESTERN_ZONE).await;
    assert_eq!(build_client().get_spent_dollars(&store).await, [0, 0, 7]);
}

async fn westward_change_does_not_return_to_previous_day(mut fixture: StoreFixture) {
    build_client().spend(&fixture.open().await, 1).await;
    fixture.advance_clock(13 * HOUR_MS);
    build_client().spend(&fixture.open().await, 2).await;
    drop(open_in_zone(&mut fixture, WESTERN_ZONE).await);
    let store = fixture.open().await;
    build_client().spend(&store, 4).await;
    // It is now Saturday in both zones, and the calls of the last eight hours count against that day.
    fixture.advance_clock(8 * HOUR_MS);
    assert_eq!(store.today().to_string(), "2027-01-16");
    assert_eq!(build_client().get_spent_dollars(&store).await, [6, 7, 7]);
}

async fn eastward_change_keeps_spend_and_starts_next_period_empty(mut fixture: StoreFixture) {
    build_client().spend(&fixture.open().await, 7).await;
    let store = open_in_zone(&mut fixture, "Asia/Taipei").await;
    assert_eq!(build_client().get_spent_dollars(&store).await, [7, 7, 7]);
    fixture.advance_clock(12 * HOUR_MS);
    assert_eq!(build_client().get_spent_dollars(&store).await, [0, 7, 7]);
}

async fn command_does_not_change_time_zone(mut fixture: StoreFixture) {
    build_client().spend(&fixture.open().await, 7).await;
    fixture.time_zone = TimeZone::get(WESTERN_ZONE).unwrap();
    let options = Options { can_change_time_zone: false, ..fixture.options() };
    let store = Store::open(fixture.data_dir.path(), options).await.unwrap();
    fixture.advance_clock(13 * HOUR_MS);
    assert_eq!(build_client().get_spent_dollars(&store).await, [0, 7, 7]);
}
