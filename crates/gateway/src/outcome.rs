//! The ways in which a call can end.

use spendstop_core::refusal::Guard;
use spendstop_detect::watch::CallStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    /// The client disconnected during a stream. The stream was read to its end or aborted, by `on_disconnect`.
    ClientDisconnected,
    /// The call's future was dropped after the request was sent and before a response was relayed.
    Cancelled,
    /// The request provably did not reach the provider.
    NotSent,
    /// The provider returned an error status, or an equivalent error in place of any output.
    ProviderError {
        is_server_error: bool,
    },
    /// The provider may have done the work, but its response did not arrive complete.
    Lost,
    /// A response with a success status contained an error after some output, which the client's request may have caused.
    ErrorInResponse,
    Timeout,
    /// The provider ignored the output limit, and the gateway ended the stream.
    OutputLimitExceeded,
    TooManyToolCalls,
    /// The gateway ended a stream that only repeated itself.
    RepeatedOutput,
    /// The gateway that held the call crashed.
    GatewayCrashed,
    Refused(Guard),
}

impl Outcome {
    /// The name in the call log, metrics and traces.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientDisconnected => "caller_left",
            Self::Cancelled => "cancelled",
            Self::NotSent => "not_sent",
            Self::ProviderError { .. } => "provider_error",
            Self::Lost | Self::ErrorInResponse => "lost",
            Self::Timeout => "timeout",
            Self::OutputLimitExceeded => "past_cap",
            Self::TooManyToolCalls => "withheld",
            Self::RepeatedOutput => "repetition",
            Self::GatewayCrashed => "gateway_died",
            Self::Refused(guard) => guard.name(),
        }
    }

    /// The coarser classification that the anomaly detectors use.
    pub fn to_call_status(self) -> CallStatus {
        match self {
            Self::Ok
            | Self::ClientDisconnected
            | Self::Cancelled
            | Self::OutputLimitExceeded
            | Self::RepeatedOutput
            | Self::TooManyToolCalls => CallStatus::Ok,
            Self::NotSent | Self::ProviderError { .. } | Self::Lost | Self::ErrorInResponse | Self::GatewayCrashed => {
                CallStatus::Error
            }
            Self::Timeout => CallStatus::Timeout,
            Self::Refused(_) => CallStatus::Refused,
        }
    }
}
