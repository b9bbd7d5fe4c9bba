# shellcheck shell=bash
# What ci/nightly-test and ci/slurm-test share. Source it after common.sh: it moves to a temporary folder.

root=$PWD
export MOECHECK=${MOECHECK:-$root/build/moecheck} OMP_WAIT_POLICY=passive
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || exit
history=$work/history

fail() {
  tail -n 15 night.log "$history"/latest/logs/* >&2 || true
  echo "ci/${0##*/} FAILED: $*" >&2
  exit 1
}

# In the background, as $night_process. What it prints goes to night.log.
start_night() {
  timeout --foreground --kill-after 10 300 "$root/ci/nightly" "$@" "$history" >night.log 2>&1 &
  night_process=$!
}

expect_exit() {
  local status=0
  wait "$night_process" || status=$?
  ((status == $1)) || fail "line ${BASH_LINENO[-2]}: the night ended with $status, not $1"
}

# night STATUS [OPTION...]
night() {
  start_night "${@:2}"
  expect_exit "$1"
}

expect_text() { grep -qF -- "$2" "$1" || fail "$1 does not say: $2"; }
expect_summary() { expect_text "$history/latest/summary.md" "$1"; }

# expect_results RUN FILTER JSON
expect_results() {
  local found
  found=$(jq -c "$2" "$history/$1/results.json")
  [[ $found == "$3" ]] || fail "$2 of $1 is $found, not $3"
}

await() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || fail "this never came true: $*"
    sleep 0.1
  done
}

# journals_hold COUNT: whether the night's check has so many results, with their closing empty lines.
journals_hold() {
  [[ $(cat "$history"/latest/shards/check-*/results.journal 2>/dev/null | grep -A 1 '"pass"' | grep -c '^$') == "$1" ]]
}

without_times() {
  jq 'del(.run | .started, .host, .command, .request) | del(.run.devices[] | .bandwidth, .peaks) |
      del(.results[] | .median_us, .floor_us, .samples_us, .stages, .clock_mhz)' "$1/results.json"
}

# expect_as_one_process KIND 'ARGS' ARGUMENT...: the latest night's run, against an unsharded one.
expect_as_one_process() {
  xargs timeout 300 "$MOECHECK" "$1" "${@:3}" --out "whole-$1" <<<"$2" >/dev/null || fail "$1 failed in one process"
  diff <(without_times "whole-$1") <(without_times "$history/latest/$1") || fail "$1 differs from one process"
  expect_results "latest/$1" 'any(.results[]; .status == "pass")' true
  echo "$1: the same $(jq '.results | length' "whole-$1/results.json") results"
}
