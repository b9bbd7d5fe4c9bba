# Copy this to .github/workflows/moecheck.yml in your kernel's repository, and set the two values under `env`.
# It needs moecheck on a self-hosted runner that has the GPUs, or that can submit to Slurm. docs/gate.md has the rest.
name: moecheck nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this night the baseline
        type: boolean
        default: false

permissions:
  contents: read

concurrency: moecheck-nightly

env:
  BACKEND: python:my_kernel.py:moe
  HISTORY: /srv/moecheck-history # outside the workspace, which the checkout cleans

jobs:
  nightly:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
      - name: Check, fuzz, time and gate
        id: night
        env:
          ACCEPT: ${{ inputs.accept }}
        # With exec, a cancelled job's signal reaches moecheck.
        run: |
          options=(--backend "$BACKEND" --label "$GITHUB_SHA")
          if [[ $ACCEPT == true ]]; then options+=(--accept); fi
          exec moecheck nightly "${options[@]}" "$HISTORY"
      - name: Show the summary
        if: always() && steps.night.outcome != 'skipped'
        run: cat "$HISTORY/latest/summary.md" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always() && steps.night.outcome != 'skipped'
        with:
          name: moecheck
          path: |
            ${{ env.HISTORY }}/latest/
            ${{ env.HISTORY }}/dashboard/report.html
