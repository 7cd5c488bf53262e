//! The audit result of one control, and how its findings are combined.

use serde::Serialize;

/// How completely the settings implement a control.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ControlState {
    On,
    Partly,
    Off,
}

/// One item of the checklist.
#[derive(Serialize)]
pub struct Control {
    pub id: &'static str,
    pub title: &'static str,
    pub state: ControlState,
    pub findings: Vec<Finding>,
}

/// One observation about the settings that is relevant to a control.
#[derive(Serialize)]
pub struct Finding {
    /// The policies, upstreams or gateway components that the finding applies to.
    #[serde(rename = "of")]
    pub subjects: Vec<String>,
    pub state: ControlState,
    #[serde(rename = "figures")]
    pub description: String,
    /// The setting changes that would fully enable the control.
    #[serde(rename = "improve")]
    pub recommendations: Vec<String>,
}

impl ControlState {
    pub fn as_label(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Partly => "PARTLY",
            Self::Off => "OFF",
        }
    }
}

impl Control {
    /// Findings with the same description and recommendations are merged.
    pub fn new(id: &'static str, title: &'static str, all_findings: impl IntoIterator<Item = Finding>) -> Self {
        let mut findings: Vec<Finding> = Vec::new();
        for new_finding in all_findings {
            match findings.iter_mut().find(|finding| {
                finding.description == new_finding.description && finding.recommendations == new_finding.recommendations
            }) {
                Some(duplicate) => duplicate.subjects.extend(new_finding.subjects),
                None => findings.push(new_finding),
            }
        }
        let is_state_of_all = |state: &ControlState| findings.iter().all(|finding| finding.state == *state);
        let state =
            [ControlState::On, ControlState::Off].into_iter().find(is_state_of_all).unwrap_or(ControlState::Partly);
        Self { id, title, state, findings }
    }
}

impl Finding {
    pub fn enabled(description: impl Into<String>) -> Self {
        Self {
            subjects: Vec::new(),
            state: ControlState::On,
            description: description.into(),
            recommendations: Vec::new(),
        }
    }

    pub fn disabled(description: impl Into<String>, recommendation: impl Into<String>) -> Self {
        Self { state: ControlState::Off, recommendations: vec![recommendation.into()], ..Self::enabled(description) }
    }

    /// If `is_met` is false, adds `recommendation` and lowers the state from `On` to `Partly`.
    pub fn with_requirement(mut self, is_met: bool, recommendation: impl Into<String>) -> Self {
        if !is_met {
            self.recommendations.push(recommendation.into());
            self.state = if self.state == ControlState::Off { ControlState::Off } else { ControlState::Partly };
        }
        self
    }

    pub fn with_subject(self, subject: impl Into<String>) -> Self {
        Self { subjects: vec![subject.into()], ..self }
    }
}
