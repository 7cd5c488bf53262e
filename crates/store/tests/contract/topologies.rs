//! Passwords, replicas, sentinels and clusters.

use spendstop_store::{Options, Result, Store};

use crate::calls::{default_client, dollars, get_spent_totals};
use crate::fixture::{Server, StoreFixture, wait_for_recovery, wait_until};

async fn open_store(fixture: &StoreFixture, url: String) -> Result<Store> {
    Store::open(fixture.data_dir.path(), Options { location: url.parse().unwrap(), ..fixture.options() }).await
}

#[tokio::test]
async fn acl_user_needs_password_and_only_prefixed_keys() {
    let fixture = StoreFixture::sqlite();
    let server = Server::start();
    server.run_command("ACL SETUSER gateway on >p@ss ~{spendstop}:* +@all");
    let format_url = |password| format!("redis://gateway:{password}@127.0.0.1:{}/3", server.port());
    let error = open_store(&fixture, format_url("wrong")).await.err().unwrap();
    assert_eq!(error.to_string(), "the store refused the password");
    let store = open_store(&fixture, format_url("p%40ss")).await.unwrap();
    default_client().spend(&store, 1).await;
    assert_eq!((get_spent_totals(&store).await, server.query::<u64>(&["DBSIZE"])), (vec![1, 1, 1, 1], 0));
}

#[tokio::test]
async fn failover_preserves_holds_and_old_primary_admits_none() {
    let fixture = StoreFixture::sqlite();
    let old_primary = Server::start();
    let new_primary = Server::start();
    let sentinel = Server::start_sentinel();
    let monitor_primary =
        |server: &Server| sentinel.run_command(&format!("SENTINEL MONITOR primary 127.0.0.1 {} 1", server.port()));
    new_primary.replicate_from(&old_primary);
    monitor_primary(&old_primary);
    let store = open_store(&fixture, format!("redis+sentinel://127.0.0.1:{}/primary", sentinel.port())).await.unwrap();
    default_client().spend(&store, 1).await;
    let in_flight_reservation = default_client().hold(&store, 4).await.unwrap();

    new_primary.run_command("REPLICAOF NO ONE");
    let hold_result = default_client().new_reservation(&store).hold(dollars(1), true).await;
    assert!(hold_result.unwrap_err().to_string().contains("no replica"));
    in_flight_reservation.settle(dollars(2), "ok").await;
    sentinel.run_command("SENTINEL REMOVE primary");
    monitor_primary(&new_primary);
    old_primary.replicate_from(&new_primary);
    wait_for_recovery(&store).await;
    assert_eq!(
        (get_spent_totals(&store).await, default_client().get_held_dollars(&store).await),
        (vec![3, 3, 3, 3], vec![0, 0, 0])
    );
}

#[tokio::test]
async fn follows_cluster_redirect_to_slot_owner() {
    let fixture = StoreFixture::sqlite();
    let slot_owner = Server::start_in_cluster();
    let seed_node = Server::start_in_cluster();
    slot_owner.run_command("CLUSTER ADDSLOTSRANGE 0 16383");
    let bus_port = slot_owner.query::<Vec<String>>(&["CONFIG", "GET", "cluster-port"]).remove(1);
    seed_node.run_command(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", slot_owner.port()));
    wait_until(|| {
        [&slot_owner, &seed_node].iter().all(|node| node.query::<String>(&["CLUSTER", "INFO"]).contains("state:ok"))
    });
    let store = open_store(&fixture, format!("redis://127.0.0.1:{}", seed_node.port())).await.unwrap();
    default_client().spend(&store, 1).await;
    assert_eq!(get_spent_totals(&store).await, [1, 1, 1, 1]);
}
