//! The authenticated caller of a request.

use std::sync::Arc;

use http::HeaderMap;
use spendstop_core::limits::Scope;
use spendstop_core::policy::Policy;
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::run::RunChain;
use spendstop_protocol::{ApiFamily, ClientKind};
use spendstop_store::CallAttribution;

use crate::auth::Identity;
use crate::blocking::BlockingQueue;
use crate::request_body::parse_label;
use crate::state::Gateway;
use crate::state::pending_bodies::PendingBodyPermit;

/// Who is calling, for which end user and in which run. The handler builds it, and the stages only read it.
pub struct Caller<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub identity: Identity,
    pub headers: &'a HeaderMap,
    pub client: ClientKind,
    /// The API family that the client speaks. Errors and rate-limit headers use it, whichever API the upstream has.
    pub api_family: ApiFamily,
    /// Has no upstream or model, because those belong to an attempt.
    pub attribution: CallAttribution,
    pub run_chain: Option<RunChain>,
}

impl<'a> Caller<'a> {
    pub fn new(gateway: &'a Arc<Gateway>, identity: Identity, headers: &'a HeaderMap, api_family: ApiFamily) -> Self {
        let attribution = identity.to_attribution();
        Self {
            gateway,
            identity,
            headers,
            client: ClientKind::from_headers(headers),
            api_family,
            attribution,
            run_chain: None,
        }
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.identity.policy
    }

    pub fn blocking_queue(&self) -> BlockingQueue<'_> {
        let limiter = &self.gateway.shared.blocking_limiter;
        BlockingQueue { limiter, key: &self.identity.key, root_run_id: self.identity.root_run_id() }
    }

    /// Returns the same caller and run under another policy.
    pub fn with_policy(&self, policy: Arc<Policy>) -> Self {
        Self {
            run_chain: self.run_chain.clone().map(|chain| RunChain { policy_limits: policy.run, ..chain }),
            identity: Identity { policy, ..self.identity.clone() },
            attribution: self.attribution.clone(),
            ..*self
        }
    }

    /// Sets the end user from the first of these that names one: the credential, the policy's `user_header`,
    /// `x-spendstop-user` and the body.
    pub fn identify_user(&mut self, user_in_body: Option<String>) -> Result<(), Refusal> {
        if self.identity.user.is_some() {
            return Ok(());
        }
        let read_header = |name: &str| parse_label(name, self.headers.get(name));
        self.attribution.user = match self.policy().user_header.as_deref().map(read_header).transpose()?.flatten() {
            Some(user) => Some(user),
            None => read_header("x-spendstop-user")?.or(user_in_body),
        };
        Ok(())
    }

    /// Records that `guard` nearly refused the call, or would have outside watch mode. The first warning is kept.
    pub fn add_warning(&mut self, guard: Guard) {
        self.attribution.warning.get_or_insert(guard.name().into());
    }

    /// The checks that run before the request's body is read.
    pub fn admit_body(&self) -> Result<PendingBodyPermit, Refusal> {
        self.gateway.store.refuse_if_frozen(self.attribution.non_run_scope_ids())?;
        self.gateway.shared.pending_bodies.acquire_permit(self.identity.rate_limit_key(), self.policy())
    }

    /// Refuses if the caller's run, or an ancestor of it, has been stopped or has expired.
    pub fn check_run_active(&self) -> Result<(), Refusal> {
        self.run_chain.as_ref().map_or(Ok(()), |chain| chain.check_active(self.gateway.store.now()))
    }

    /// Returns every scope that a call with `attribution` counts against, with the current limits.
    pub fn resolve_scopes(&self, attribution: &CallAttribution) -> Arc<[Scope]> {
        let run_chain = self.run_chain.as_ref().filter(|_| attribution.run_id.is_some());
        self.gateway.resolve_scopes(attribution.non_run_scope_ids(), self.policy(), run_chain)
    }
}
