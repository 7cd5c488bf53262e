// Alert labels and severity, and the list of open alerts.

import { getJson } from "../lib/api.js";

const SIGNAL_LABELS = new Map(
  Object.entries({
    requests: "Surge in requests",
    input_tokens: "Surge in input tokens",
    output_tokens: "Surge in output tokens",
    concurrency: "Surge in concurrency",
    spend: "Surge in spend",
    errors: "Many errors",
    sweep: "Possible model extraction",
    budget: "Budget",
    breach: "Billed more than its hold",
    upper_bounds: "Failed calls were charged",
  }),
);

export const getSignalLabel = ({ signal }) => SIGNAL_LABELS.get(signal) ?? signal;

/** A budget below 90% of its limit is only a warning, because crossing a threshold is normal operation. */
export const getAlertTone = ({ signal, seen: observed, usual: baseline }) =>
  signal === "budget" && observed < 0.9 * baseline ? "warning" : "error";

const MAX_OPEN_ALERTS = 100;
export const fetchOpenAlerts = async () => (await getJson("alerts", { open: true, limit: MAX_OPEN_ALERTS })).alerts;
export const formatAlertCount = (alerts) => `${alerts.length}${alerts.length === MAX_OPEN_ALERTS ? "+" : ""}`;
