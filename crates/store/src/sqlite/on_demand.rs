//! Tracks which on-demand scopes are in the in-memory ledger, so that their spend can be read without its mutex.
//!
//! A load has three steps: `touch` returns a `LoadRequest` under the mutex, `LoadRequest::read` queries the database
//! without it, and `insert` applies the result under the mutex again.
//!
//! A scope's spend changes only while the scope is loaded. The result of a read is therefore stale only if another task
//! loaded the scope in the meantime. Then either the scope is still loaded, or `eviction_count` has changed, and
//! `insert` discards the result in both cases.

use foldhash::HashMap;
use rusqlite::Connection;
use spendstop_core::amounts::Amounts;
use spendstop_core::ledger::{Balance, Ledger};
use spendstop_core::limits::ScopeId;
use spendstop_core::window::{NEVER, Window};

use super::aggregates;
use crate::{Result, rollups};

#[derive(Default)]
pub struct OnDemandScopes {
    /// Each loaded scope, with the writer round in which it was last used.
    last_used_rounds: HashMap<ScopeId, u64>,
    eviction_count: u64,
}

/// Scopes whose spend must be read from the database.
pub struct LoadRequest {
    scopes: Vec<ScopeId>,
    eviction_count: u64,
}

/// The result of a `LoadRequest`.
pub struct LoadedSpend {
    spend_by_scope: Vec<(ScopeId, Amounts)>,
    eviction_count: u64,
}

impl OnDemandScopes {
    /// Marks the loaded ones of `scopes` as used in `round`, and returns a request for any that must be loaded first.
    pub fn touch<'a>(&mut self, scopes: impl Iterator<Item = &'a ScopeId>, round: u64) -> Option<LoadRequest> {
        let mut missing_scopes = Vec::new();
        for scope in scopes.filter(|scope| rollups::is_loaded_on_demand(scope)) {
            match self.last_used_rounds.get_mut(scope) {
                Some(last_used_round) => *last_used_round = round,
                None => missing_scopes.push(scope.clone()),
            }
        }
        (!missing_scopes.is_empty())
            .then_some(LoadRequest { scopes: missing_scopes, eviction_count: self.eviction_count })
    }

    /// Adds `loaded_spend` to `ledger`, except where it may be stale. Call `touch` afterwards to find what is missing.
    pub fn insert(&mut self, loaded_spend: LoadedSpend, ledger: &mut Ledger, round: u64) {
        if loaded_spend.eviction_count != self.eviction_count {
            return;
        }
        for (scope, spent) in loaded_spend.spend_by_scope {
            self.last_used_rounds.entry(scope).or_insert_with_key(|scope| {
                ledger.restore_bucket(scope, Window::Total, NEVER, Balance { spent, ..Balance::default() });
                round
            });
        }
    }

    /// Removes the scopes that have no permit and no hold, and were not used in `round`. The stored rollups must
    /// include every call that finished before that round.
    pub fn evict_idle(&mut self, ledger: &mut Ledger, round: u64) {
        let previous_count = self.last_used_rounds.len();
        self.last_used_rounds
            .retain(|scope, last_used_round| *last_used_round == round || !ledger.remove_if_idle(scope));
        self.eviction_count += (previous_count - self.last_used_rounds.len()) as u64;
    }
}

impl LoadRequest {
    pub fn read(self, database: &Connection) -> Result<LoadedSpend> {
        let read_scope = |scope| Ok(aggregates::read_on_demand_spend(database, &scope).map(|spent| (scope, spent))?);
        let spend_by_scope = self.scopes.into_iter().map(read_scope).collect::<Result<_>>()?;
        Ok(LoadedSpend { spend_by_scope, eviction_count: self.eviction_count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a load of one run in `round`, and completes its read as if `request_count` requests were stored.
    fn read_run(scopes: &mut OnDemandScopes, round: u64, request_count: u64) -> LoadedSpend {
        let run_scope = ScopeId::Run("run".into());
        let request = scopes.touch([&run_scope].into_iter(), round).expect("the run is not loaded");
        let spent = Amounts { requests: request_count, ..Amounts::default() };
        LoadedSpend { spend_by_scope: vec![(run_scope, spent)], eviction_count: request.eviction_count }
    }

    fn count_requests(ledger: &Ledger) -> u64 {
        ledger.iter_buckets().map(|(.., spent)| spent.requests).sum()
    }

    #[test]
    fn concurrent_loads_of_a_scope_count_its_spend_once() {
        let mut scopes = OnDemandScopes::default();
        let mut ledger = Ledger::default();
        for loaded_spend in [read_run(&mut scopes, 0, 3), read_run(&mut scopes, 0, 3)] {
            scopes.insert(loaded_spend, &mut ledger, 0);
        }
        assert_eq!(count_requests(&ledger), 3);
    }

    #[test]
    fn discards_a_read_that_overlaps_a_load_and_an_eviction() {
        let mut scopes = OnDemandScopes::default();
        let mut ledger = Ledger::default();
        let stale_spend = read_run(&mut scopes, 0, 3);
        let concurrent_spend = read_run(&mut scopes, 0, 3);
        scopes.insert(concurrent_spend, &mut ledger, 0);
        scopes.evict_idle(&mut ledger, 1);

        scopes.insert(stale_spend, &mut ledger, 1);
        let current_spend = read_run(&mut scopes, 1, 4);
        scopes.insert(current_spend, &mut ledger, 1);
        assert_eq!(count_requests(&ledger), 4);
    }
}
