groups:
  - name: mutoscope
    rules:
      # Each aggregator and each router reports the whole figure, so take the largest.
      - record: region_model:mutoscope_workers_wanted:max
        expr: max by (region, model) (mutoscope_workers_wanted)
      - record: region_model:mutoscope_workers:sum
        expr: sum by (region, model) (max by (region, model, state) (mutoscope_workers))

      - alert: TooFewWorkers
        expr: region_model:mutoscope_workers_wanted:max > region_model:mutoscope_workers:sum
        for: 10m
        annotations:
          summary: "{{ $labels.region }} wants more workers for {{ $labels.model }}."
      - alert: ModelStaysCold
        expr: >
          sum by (model) (region_model:mutoscope_workers_wanted:max) > 0
          unless sum by (model) (region_model:mutoscope_workers:sum) > 0
        for: 20m
        annotations:
          summary: "{{ $labels.model }} is wanted, and has no worker in any region."
      - alert: JobsRefused
        expr: >
          sum by (region) (rate(mutoscope_jobs_total{outcome="overloaded"}[5m]))
          / sum by (region) (rate(mutoscope_jobs_total{kind="interactive"}[5m])) > 0.02
        for: 5m
        annotations:
          summary: "{{ $labels.region }} refuses over 2% of its jobs."
      - alert: JobsFail
        expr: >
          sum by (region) (rate(mutoscope_jobs_total{outcome=~"failed|timeout"}[5m]))
          / sum by (region) (rate(mutoscope_jobs_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: "Over 1% of the jobs in {{ $labels.region }} fail."
      - alert: LedgerDown
        expr: min by (region) (mutoscope_ledger_up) == 0
        for: 1m
        annotations:
          summary: "A gateway in {{ $labels.region }} cannot reach PostgreSQL."
      - alert: StoreStuck
        expr: max by (shard) (mutoscope_store_stuck) > 0
        for: 2m
        annotations:
          summary: "A store of shard {{ $labels.shard }} is stuck. `mutoscope status` says why."
      - alert: ServiceGone
        expr: >
          max by (service, region) (max_over_time(mutoscope_ready[1h])) == 1
          unless max by (service, region) (mutoscope_ready) == 1
        for: 2m
        annotations:
          summary: "No {{ $labels.service }} is ready in {{ $labels.region }}."
