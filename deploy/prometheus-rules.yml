# Alert rules for spendstop. They expect its gateways to be scraped as the job "spendstop".
# Every gateway on a shared store reports the same budgets, alerts and freeze, so those rules take the maximum.
groups:
  - name: spendstop-money
    rules:
      - alert: SpendstopBudgetNearlySpent
        expr: max by (job, scope, name, window) (spendstop_budget_spent_dollars / spendstop_budget_limit_dollars) >= 0.8
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.window }} budget of {{ $labels.scope }}{{ with $labels.name }} {{ . }}{{ end }} is spent."
      # A budget rarely reaches 100%, because a call is refused once its worst-case cost exceeds the remainder.
      - alert: SpendstopSharedBudgetSpent
        expr: max by (job, scope, name, window) (spendstop_budget_spent_dollars{scope!="tenant"} / spendstop_budget_limit_dollars) >= 0.98
        labels: { severity: critical }
        annotations:
          summary: "The {{ $labels.window }} budget of {{ $labels.scope }}{{ with $labels.name }} {{ . }}{{ end }} is spent, for all keys."
      - alert: SpendstopBilledPastHold
        expr: max by (job) (spendstop_alerts_open{signal="breach"}) > 0
        labels: { severity: critical }
        annotations:
          summary: A provider billed a call more than was held for it. Run `spendstop alerts`.
      - alert: SpendstopUnusualUse
        expr: max by (job, signal) (spendstop_alerts_open{signal!~"budget|breach"}) > 0
        labels: { severity: warning }
        annotations:
          summary: A detector has an open alert on {{ $labels.signal }}. Run `spendstop alerts`.
      - alert: SpendstopManyBoundedCharges
        expr: |
          sum by (job, upstream) (rate(spendstop_spend_dollars_total{exact="false"}[1h]))
            / sum by (job, upstream) (rate(spendstop_spend_dollars_total[1h])) > 0.2
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Over a fifth of the spend on {{ $labels.upstream }} is upper bounds, so budgets end early.
      - alert: SpendstopWatchMode
        expr: max by (job, policy) (spendstop_watch_mode) == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: Policy {{ $labels.policy }} has enforced none of its limits for a day.

  - name: spendstop-service
    rules:
      - alert: SpendstopDown
        expr: up{job="spendstop"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: SpendstopStoreDown
        expr: spendstop_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store, and refuses every call."
      - alert: SpendstopFrozen
        expr: max by (job) (spendstop_frozen) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The whole deployment is frozen.
      - alert: SpendstopBreakerOpen
        expr: max by (job, upstream) (spendstop_upstream_breaker_open) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Calls to {{ $labels.upstream }} are paused, since it keeps failing.
      - alert: SpendstopUpstreamFailing
        expr: |
          sum by (job, upstream) (rate(spendstop_calls_total{outcome=~"provider_error|lost|timeout|not_sent"}[5m]))
            / sum by (job, upstream) (rate(spendstop_calls_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of the calls to {{ $labels.upstream }} fail.
      - alert: SpendstopShedding
        expr: sum by (job) (rate(spendstop_refusals_total{guard="queue"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Calls are being shed because an upstream is at capacity.
      - alert: SpendstopSettingsDiffer
        expr: max by (job) (spendstop_gateways_differing) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Gateways on one store have different settings, and each enforces its own.
