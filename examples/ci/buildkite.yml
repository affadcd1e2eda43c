# Two GPU jobs run a shard each, and a third joins them and gates. All need cgcheck installed.
steps:
  - label: "cgcheck shard %n"
    key: cgcheck-shards
    agents:
      queue: gpu
    parallelism: 2
    timeout_in_minutes: 45
    command: >-
      cgcheck run --require-gpu
      --shard-id "$$BUILDKITE_PARALLEL_JOB" --num-shards "$$BUILDKITE_PARALLEL_JOB_COUNT"
      --results "results/shard-$$BUILDKITE_PARALLEL_JOB"
    artifact_paths: "results/shard-*/**/*"

  - label: "cgcheck report"
    depends_on: cgcheck-shards
    allow_dependency_failure: true
    command: |
      buildkite-agent artifact download "results/shard-*" .
      cgcheck merge -o results/latest results/shard-* || test "$$?" = 3
      status=0 style=success
      cgcheck report --markdown results/latest/report.md --html results/latest/report.html || status=$$?
      test "$$status" = 0 || style=error
      buildkite-agent annotate --context cgcheck --style "$$style" < results/latest/report.md
      exit "$$status"
    artifact_paths: "results/latest/report.html;results/latest/results.json"
