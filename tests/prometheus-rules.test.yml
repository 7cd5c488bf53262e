# For `promtool test rules`. A case with no `exp_alerts` expects no alert.
rule_files: [../deploy/prometheus-rules.yml]
tests:
  - name: a budget that two gateways report is used up
    interval: 1m
    input_series:
      - series: spendstop_budget_limit_dollars{job="spendstop", instance="a", scope="deployment", window="day"}
        values: 100x3
      - series: spendstop_budget_spent_dollars{job="spendstop", instance="a", scope="deployment", window="day"}
        values: 0 79 85 99
      - series: spendstop_budget_limit_dollars{job="spendstop", instance="b", scope="deployment", window="day"}
        values: 100x3
      - series: spendstop_budget_spent_dollars{job="spendstop", instance="b", scope="deployment", window="day"}
        values: 0 79 85 99
    alert_rule_test:
      - { alertname: SpendstopBudgetNearlySpent, eval_time: 1m }
      - alertname: SpendstopBudgetNearlySpent
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, scope: deployment, window: day }
            exp_annotations: { summary: "85% of the day budget of deployment is spent." }
      - { alertname: SpendstopSharedBudgetSpent, eval_time: 2m }
      - alertname: SpendstopSharedBudgetSpent
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: critical, scope: deployment, window: day }
            exp_annotations: { summary: "The day budget of deployment is spent, for all keys." }

  - name: a tenant's spent budget is only a warning
    interval: 1m
    input_series:
      - series: spendstop_budget_limit_dollars{job="spendstop", scope="tenant", name="acme", window="month"}
        values: 5x1
      - series: spendstop_budget_spent_dollars{job="spendstop", scope="tenant", name="acme", window="month"}
        values: 5x1
    alert_rule_test:
      - alertname: SpendstopBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, scope: tenant, name: acme, window: month }
            exp_annotations: { summary: "100% of the month budget of tenant acme is spent." }
      - { alertname: SpendstopSharedBudgetSpent, eval_time: 1m }

  - name: the gateway opens alerts
    interval: 1m
    input_series:
      - series: spendstop_alerts_open{job="spendstop", signal="budget"}
        values: 3x2
      - series: spendstop_alerts_open{job="spendstop", signal="sweep"}
        values: 0 0 1
      - series: spendstop_alerts_open{job="spendstop", signal="breach"}
        values: 0 0 1
    alert_rule_test:
      - { alertname: SpendstopBilledPastHold, eval_time: 1m }
      - alertname: SpendstopBilledPastHold
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: critical }
            exp_annotations: { summary: "A provider billed a call more than was held for it. Run `spendstop alerts`." }
      - { alertname: SpendstopUnusualUse, eval_time: 1m }
      - alertname: SpendstopUnusualUse
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, signal: sweep }
            exp_annotations: { summary: "A detector has an open alert on sweep. Run `spendstop alerts`." }

  - name: one of two upstreams fails
    interval: 1m
    input_series:
      - series: spendstop_calls_total{job="spendstop", upstream="good", outcome="ok"}
        values: 0+95x60
      - series: spendstop_calls_total{job="spendstop", upstream="good", outcome="lost"}
        values: 0+5x60
      - series: spendstop_calls_total{job="spendstop", upstream="bad", outcome="ok"}
        values: 0+70x60
      - series: spendstop_calls_total{job="spendstop", upstream="bad", outcome="lost"}
        values: 0+30x60
      - series: spendstop_spend_dollars_total{job="spendstop", upstream="good", exact="true"}
        values: 0+95x60
      - series: spendstop_spend_dollars_total{job="spendstop", upstream="good", exact="false"}
        values: 0+5x60
      - series: spendstop_spend_dollars_total{job="spendstop", upstream="bad", exact="true"}
        values: 0+70x60
      - series: spendstop_spend_dollars_total{job="spendstop", upstream="bad", exact="false"}
        values: 0+30x60
      - series: spendstop_upstream_breaker_open{job="spendstop", upstream="bad"}
        values: 0 1 0 1x5
    alert_rule_test:
      - { alertname: SpendstopUpstreamFailing, eval_time: 5m }
      - alertname: SpendstopUpstreamFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, upstream: bad }
            exp_annotations: { summary: "Over a tenth of the calls to bad fail." }
      - { alertname: SpendstopManyBoundedCharges, eval_time: 20m }
      - alertname: SpendstopManyBoundedCharges
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, upstream: bad }
            exp_annotations: { summary: "Over a fifth of the spend on bad is upper bounds, so budgets end early." }
      - { alertname: SpendstopBreakerOpen, eval_time: 4m }
      - alertname: SpendstopBreakerOpen
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: critical, upstream: bad }
            exp_annotations: { summary: "Calls to bad are paused, since it keeps failing." }

  - name: one gateway cannot reach its store, and another is down
    interval: 1m
    input_series:
      - series: spendstop_store_up{job="spendstop", instance="a"}
        values: 1 0x5
      - series: up{job="spendstop", instance="a"}
        values: 1x6
      - series: up{job="spendstop", instance="b"}
        values: 1 0x5
    alert_rule_test:
      - { alertname: SpendstopStoreDown, eval_time: 1m }
      - alertname: SpendstopStoreDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: critical, instance: a }
            exp_annotations: { summary: "a cannot write to its store, and refuses every call." }
      - { alertname: SpendstopDown, eval_time: 2m }
      - alertname: SpendstopDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: critical, instance: b }
            exp_annotations: { summary: "b cannot be scraped." }

  - name: requests are shed after a period of rate limiting only
    interval: 1m
    input_series:
      - series: spendstop_refusals_total{job="spendstop", guard="requests"}
        values: 0+9x40
      - series: spendstop_refusals_total{job="spendstop", guard="queue"}
        values: 0x20 0+5x20
    alert_rule_test:
      - { alertname: SpendstopShedding, eval_time: 20m }
      - alertname: SpendstopShedding
        eval_time: 35m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning }
            exp_annotations: { summary: "Calls are being shed because an upstream is at capacity." }

  - name: temporary states persist
    interval: 1m
    input_series:
      - series: spendstop_frozen{job="spendstop"}
        values: 1x20
      - series: spendstop_gateways_differing{job="spendstop"}
        values: 1x20
      - series: spendstop_watch_mode{job="spendstop", policy="trial"}
        values: 1x1500
      - series: spendstop_watch_mode{job="spendstop", policy="chat"}
        values: 0x1500
    alert_rule_test:
      - { alertname: SpendstopFrozen, eval_time: 4m }
      - alertname: SpendstopFrozen
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning }
            exp_annotations: { summary: "The whole deployment is frozen." }
      - { alertname: SpendstopSettingsDiffer, eval_time: 14m }
      - alertname: SpendstopSettingsDiffer
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning }
            exp_annotations: { summary: "Gateways on one store have different settings, and each enforces its own." }
      - { alertname: SpendstopWatchMode, eval_time: 23h }
      - alertname: SpendstopWatchMode
        eval_time: 24h5m
        exp_alerts:
          - exp_labels: { job: spendstop, severity: warning, policy: trial }
            exp_annotations: { summary: "Policy trial has enforced none of its limits for a day." }
