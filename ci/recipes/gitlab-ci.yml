# Add this to .gitlab-ci.yml in your kernel's repository, set the tag and the first two variables, and add a schedule.
# It needs moecheck on a runner with the shell executor that has the GPUs, or that can submit to Slurm. docs/gate.md has the rest.
moecheck-nightly:
  tags: [gpu]
  variables:
    BACKEND: python:my_kernel.py:moe
    HISTORY: /srv/moecheck-history # outside the project's folder, which the runner cleans
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
    - if: $CI_PIPELINE_SOURCE == "web" # with ACCEPT=true, it makes the night the baseline
  resource_group: moecheck-nightly
  timeout: 6h
  script:
    - |
      options=(--backend "$BACKEND" --label "$CI_COMMIT_SHA")
      if [[ ${ACCEPT:-} == true ]]; then options+=(--accept); fi
      moecheck nightly "${options[@]}" "$HISTORY"
  # Artifacts must be inside the project's folder.
  after_script:
    - cp -rL "$HISTORY/latest" moecheck-night
    - cp "$HISTORY/dashboard/report.html" moecheck-night/dashboard.html
  artifacts:
    when: always
    paths: [moecheck-night]
    reports:
      junit: moecheck-night/*/junit.xml
