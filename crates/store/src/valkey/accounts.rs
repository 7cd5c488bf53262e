//! The part of a batch that changes accounts: concurrency permits, holds and charges.
//!
//! Per-call data is packed as bytes, because creating Lua tables would take most of the script's time.

use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use smallvec::SmallVec;
use spendstop_core::amounts::{Amounts, Resource};
use spendstop_core::limits::{Limits, Scope, ScopeId};
use spendstop_core::window::{Expiries, Millis, SLIDING_WINDOWS_MS, Window, WindowSet};

use super::format::{self, put_length_prefixed, put_numbers};
use super::stored_call::StoredCall;

/// An index into a Lua table, which starts at 1.
type LuaIndex = u32;

#[derive(Default)]
pub struct AccountBatch {
    /// The scope of each of `accounts`.
    pub scopes: Vec<ScopeId>,
    pub hold_request_count: usize,
    accounts: Vec<AccountChanges>,
    account_indexes: HashMap<ScopeId, LuaIndex>,
    rules: Vec<Rule>,
    /// Keyed by the address of the limits, and by the windows.
    rule_indexes: HashMap<(usize, WindowSet), LuaIndex>,
    /// Each view pairs an account with a rule.
    views: Vec<[LuaIndex; 2]>,
    view_indexes: HashMap<[LuaIndex; 2], LuaIndex>,
    hold_requests: Vec<u8>,
}

#[derive(Default)]
struct AccountChanges {
    released_permit_count: u64,
    is_balance_requested: bool,
    /// The amounts to add to each bucket: four spent quantities, and then four held ones.
    postings: SmallVec<(Bucket, [i64; 8]), 2>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bucket {
    Single(Window, Millis),
    /// The expiry of one bucket in each calendar window. Zero means none.
    Calendar([Millis; 4]),
}

/// The limits of a scope, as the script reads them. A limit of -1 means unlimited.
#[derive(Serialize)]
struct Rule {
    concurrency: i64,
    max_children: i64,
    windows: Vec<usize>,
    /// The window, the resource, and the limit as two numbers: dollars and nano-dollars, or a count and 0.
    quotas: Vec<[i64; 4]>,
    /// Keeps the limits allocated, so that their address in `rule_indexes` is not reused.
    #[serde(skip)]
    _limits: Arc<Limits>,
}

/// The script reads these fields by position.
#[derive(Serialize)]
pub struct AccountTables {
    keys: Vec<String>,
    released_permit_counts: Vec<u64>,
    rules: Vec<Rule>,
    views: Vec<LuaIndex>,
}

impl Bucket {
    /// Returns the buckets in which a call with `expiries` is counted.
    pub fn from_expiries(expiries: Expiries) -> impl Iterator<Item = Self> {
        let sliding_buckets = Window::ALL
            .into_iter()
            .zip(expiries)
            .take(SLIDING_WINDOWS_MS.len())
            .filter(|(_, expires_at_ms)| *expires_at_ms > 0);
        let calendar_bucket =
            Self::Calendar(std::array::from_fn(|window| expiries[SLIDING_WINDOWS_MS.len() + window].max(0)));
        sliding_buckets.map(|(window, expires_at_ms)| Self::Single(window, expires_at_ms)).chain([calendar_bucket])
    }
}

impl AccountBatch {
    fn intern_account(&mut self, scope: &ScopeId) -> (LuaIndex, &mut AccountChanges) {
        let index = self.account_indexes.get(scope).copied().unwrap_or_else(|| {
            self.accounts.push(AccountChanges::default());
            self.scopes.push(scope.clone());
            *self.account_indexes.entry(scope.clone()).or_insert(self.scopes.len() as LuaIndex)
        });
        (index, &mut self.accounts[index as usize - 1])
    }

    fn intern_view(&mut self, scope: &ScopeId, limits: &Arc<Limits>, windows: WindowSet) -> LuaIndex {
        let address = Arc::as_ptr(limits).addr();
        let rule_index = *self.rule_indexes.entry((address, windows)).or_insert_with(|| {
            self.rules.push(Rule::new(limits, windows));
            self.rules.len() as LuaIndex
        });
        let view = [self.intern_account(scope).0, rule_index];
        *self.view_indexes.entry(view).or_insert_with(|| {
            self.views.push(view);
            self.views.len() as LuaIndex
        })
    }

    /// Makes the script return the accounts from which the quota statuses of `scopes` are computed.
    pub fn request_balances(&mut self, scopes: &[Scope]) {
        let limited_scopes = scopes.iter().filter(|scope| !scope.limits.quotas.is_empty());
        limited_scopes.for_each(|scope| self.intern_account(&scope.id).1.is_balance_requested = true);
    }

    /// `call` is the record to store if the request succeeds. It must have been built from `scopes`.
    pub fn add_hold_request(&mut self, call: &StoredCall, scopes: &[Scope], needs_permit: bool, needs_hold: bool) {
        put_length_prefixed(&mut self.hold_requests, call.reservation_id.to_string().as_bytes());
        put_length_prefixed(&mut self.hold_requests, &call.encode_hold_payload());
        self.hold_requests.extend([needs_permit, needs_hold].map(u8::from));
        put_numbers(&mut self.hold_requests, &format::to_quantities(call.to_charge().to_amounts())[1..]);
        self.hold_requests.extend((scopes.len() as u32).to_le_bytes());
        for (scope, &windows) in scopes.iter().zip(&call.windows) {
            let view_index = self.intern_view(&scope.id, &scope.limits, windows);
            self.hold_requests.extend(view_index.to_le_bytes());
        }
        self.hold_request_count += 1;
    }

    pub fn release_permits(&mut self, call: &StoredCall) {
        if call.has_permit {
            call.scopes.iter_ids().for_each(|scope| self.intern_account(scope).1.released_permit_count += 1);
        }
    }

    /// Adds `amounts` to each of `buckets`: `factors[0]` times as spent, and `factors[1]` times as held.
    pub fn post_amounts(
        &mut self,
        scope: &ScopeId,
        buckets: impl Iterator<Item = Bucket>,
        amounts: Amounts,
        factors: [i64; 2],
    ) {
        let postings = &mut self.intern_account(scope).1.postings;
        let quantities = format::to_quantities(amounts);
        for bucket in buckets {
            let index = postings.iter().position(|(posted_bucket, _)| *posted_bucket == bucket).unwrap_or_else(|| {
                postings.push((bucket, [0; 8]));
                postings.len() - 1
            });
            let deltas = factors.iter().flat_map(|factor| quantities.map(|quantity| factor * quantity));
            postings[index].1.iter_mut().zip(deltas).for_each(|(total, delta)| *total += delta);
        }
    }

    /// Returns the tables, and three blobs: the accounts' properties, the postings and the hold requests.
    pub fn encode(&mut self) -> (AccountTables, [Vec<u8>; 3]) {
        let mut properties = Vec::new();
        let mut postings = Vec::new();
        for (index, (scope, account)) in (1 as LuaIndex..).zip(self.scopes.iter().zip(&self.accounts)) {
            put_numbers(&mut properties, &[scope.idle_ttl_ms().unwrap_or(0), account.is_balance_requested.into()]);
            put_length_prefixed(&mut properties, format::format_group_key(scope).unwrap_or_default().as_bytes());
            for (bucket, deltas) in &account.postings {
                let (window_index, expires_at_ms, calendar_expiries) = match *bucket {
                    Bucket::Single(window, expires_at_ms) => (window as u8 + 1, expires_at_ms, [0; 4]),
                    Bucket::Calendar(expiries) => (0, 0, expiries),
                };
                postings.extend(index.to_le_bytes().into_iter().chain([window_index]));
                [&[expires_at_ms][..], &calendar_expiries, deltas]
                    .into_iter()
                    .for_each(|numbers| put_numbers(&mut postings, numbers));
            }
        }
        let tables = AccountTables {
            keys: self.scopes.iter().map(format::format_account_key).collect(),
            released_permit_counts: self.accounts.iter().map(|account| account.released_permit_count).collect(),
            rules: std::mem::take(&mut self.rules),
            views: self.views.concat(),
        };
        (tables, [properties, postings, std::mem::take(&mut self.hold_requests)])
    }
}

impl Rule {
    fn new(limits: &Arc<Limits>, windows: WindowSet) -> Self {
        let quotas = limits.quotas.iter().map(|quota| {
            let [units, nanos] = match quota.resource {
                Resource::Spend => format::split_dollars_and_nanos(quota.limit),
                _ => [crate::rollups::to_i64_saturating(quota.limit), 0],
            };
            [quota.window as i64 + 1, quota.resource as i64 + 1, units, nanos]
        });
        let encode_limit = |limit: Option<u64>| limit.map_or(-1, |limit| limit as i64);
        Self {
            concurrency: encode_limit(limits.concurrency),
            max_children: encode_limit(limits.max_users),
            windows: (1..=Window::ALL.len()).filter(|window| windows.0 >> (window - 1) & 1 == 1).collect(),
            quotas: quotas.collect(),
            _limits: limits.clone(),
        }
    }
}
