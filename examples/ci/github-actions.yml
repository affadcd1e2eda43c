# Copy to .github/workflows/cgcheck.yml. The runner needs an NVIDIA GPU, nvcc and Python 3.11+.
name: cgcheck

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: cgcheck-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    # A self-hosted runner should not run code from forks.
    if: github.event_name == 'push' || !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 45
    env:
      CGCHECK_CACHE: ~/.cache/cgcheck-ci
    steps:
      - uses: actions/checkout@v5

      - name: Install
        env:
          # A path or git URL of cgcheck. The default suits cgcheck's own repository.
          CGCHECK_SOURCE: ${{ vars.CGCHECK_SOURCE || '.' }}
        run: |
          python3 -m venv "$RUNNER_TEMP/cgcheck"
          # Install the vLLM and the plugins under test here, ahead of cgcheck.
          "$RUNNER_TEMP/cgcheck/bin/pip" install "$CGCHECK_SOURCE"
          echo "$RUNNER_TEMP/cgcheck/bin" >> "$GITHUB_PATH"

      # A runner that keeps its disk between jobs does not need this step.
      - uses: actions/cache@v5
        with:
          path: ${{ env.CGCHECK_CACHE }}
          key: cgcheck-${{ github.run_id }}
          restore-keys: cgcheck-

      - name: Check the machine
        run: cgcheck doctor

      - name: Run the matrix
        run: cgcheck run --require-gpu --junitxml=results/latest/junit.xml

      - name: Compare with the baseline
        if: ${{ !cancelled() }}
        run: cgcheck report --markdown "$GITHUB_STEP_SUMMARY" --html results/latest/report.html

      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: cgcheck
          path: results/latest
