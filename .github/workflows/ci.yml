# moecheck's own tests. For a nightly check of your kernel, copy ci/recipes/github-actions.yml instead.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The steps of .ci/run that need neither nvcc nor namespaces, which a job's container does not allow.
  tests:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - name: Install what the scripts take for granted
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends bzip2 ca-certificates git procps python3-venv
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ci/test --tests-regex .
      - run: ci/check build/first-run
      - run: ci/lint-scripts
      - run: ci/python-tests
      - run: ci/pins
      - run: ci/exports
      - run: ci/nightly-test

  wheel:
    # Later releases of Ubuntu refuse bubblewrap its user namespace.
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ci/wheel --test
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: build/wheelhouse/*.whl
          if-no-files-found: error

  from-git:
    runs-on: ubuntu-24.04
    container: debian:13
    timeout-minutes: 60
    steps:
      - name: Install only a compiler, git and pip
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates g++ git python3-venv
          git config --global --add safe.directory '*'
      - uses: actions/checkout@v5
      - run: python3 -m venv /tmp/venv && /tmp/venv/bin/pip install "git+file://$GITHUB_WORKSPACE"
      - run: /tmp/venv/bin/moecheck check --backend cpu --suite smoke --scheme bf16 --out /tmp/run
