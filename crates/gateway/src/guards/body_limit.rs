//! The limit on a request body's size.

use spendstop_core::policy::Policy;
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::setting::Size;

#[derive(Clone, Copy)]
pub struct BodyLimit<'a> {
    max_size: Size,
    policy: &'a Policy,
    /// What a fixed limit applies to, if that limit is lower than the policy's.
    fixed_limit_subject: Option<&'static str>,
}

impl<'a> BodyLimit<'a> {
    pub fn from_policy(policy: &'a Policy) -> Self {
        Self { max_size: policy.request_bytes, policy, fixed_limit_subject: None }
    }

    /// Lowers the limit to `max_bytes`. The refusal then names `subject` instead of the policy's setting.
    pub fn restrict_to(self, max_bytes: usize, subject: &'static str) -> Self {
        if self.max_bytes() <= max_bytes as u64 {
            return self;
        }
        Self { max_size: Size(max_bytes as u64), fixed_limit_subject: Some(subject), ..self }
    }

    pub fn max_bytes(self) -> u64 {
        self.max_size.0
    }

    pub fn check_size(self, body_bytes: u64) -> Result<(), Refusal> {
        if body_bytes > self.max_bytes() { Err(self.build_refusal()) } else { Ok(()) }
    }

    pub fn build_refusal(self) -> Refusal {
        let max_size = self.max_size;
        match self.fixed_limit_subject {
            Some(subject) => {
                Guard::RequestBytes.refuse(format!("The body is larger than {max_size}, the limit for {subject}."))
            }
            None => {
                let setting = self.policy.describe_setting("request_bytes");
                Guard::RequestBytes.refuse(format!("The body is larger than {max_size}. To allow more, set {setting}."))
            }
        }
    }
}
