//! Membership of the gateways that share a store.

use serde::{Deserialize, Serialize};

use super::{StoreFuture, ready_future};

/// What a node publishes to its peers.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct NodeInfo {
    /// Empty for a CLI command that opens the store only briefly.
    pub name: String,
    #[serde(rename = "settings")]
    pub settings_digest: String,
}

/// Tracks the nodes that use the store. The default methods suit a backend that only one process can open.
pub trait ClusterBackend {
    /// Publishes this node as a gateway, which also makes it adopt the holds of dead peers.
    fn register_node(&self, _node: NodeInfo) {}

    /// Returns the nodes that have sent a heartbeat within the node timeout.
    fn list_nodes(&self) -> StoreFuture<Vec<NodeInfo>> {
        ready_future(Ok(Vec::new()))
    }
}
