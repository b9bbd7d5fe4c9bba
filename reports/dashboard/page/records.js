// The runs, and every result, for looking things up.

function runState(run) {
  if (!run.complete) return ["warn", "incomplete"];
  if (run.failed) return ["bad", "failed"];
  if (run.unmet.length) return ["warn", "not met"];
  if (!run.passed) return ["warn", "nothing checked"];
  return run.shards > 1 ? ["warn", "one shard"] : ["good", "passed"];
}

function runStrip() {
  const shown = data.runs.slice(-Math.min(180, Math.floor(innerWidth / 6)));
  const tick = (run) => {
    const [mood, state] = runState(run);
    return el(`i.${mood}`, { title: `${runName(run)}\n${run.kind} ${run.suite}: ${state}` });
  };
  return [el("div.strip", shown.map(tick)), el("small", `The last ${counted(shown.length, "run")}, from ${day(shown[0])}`)];
}

function runsSection() {
  if (!data.runs.length) return null;
  const what = (run) => [run.kind, run.suite !== run.kind && run.suite, run.shards > 1 && `shard ${run.shard}/${run.shards}`];
  const backend = ({ name, version, device, driver, problem }) =>
    el("small", problem ? `${name} did not run: ${problem}` : `${name} ${version} on ${device}${driver ? `, ${driver}` : ""}`);
  const columns = [
    ["Started (UTC)", moment, "whole", (run) => run.started],
    data.runs.some((run) => run.label) && ["Commit", (run) => commitLink(run.label)],
    ["State", (run) => [badge(...runState(run)), run.accepted && el("small", "accepted as a baseline")]],
    ["Run", (run) => [el("span.whole", { title: run.command }, what(run).filter(Boolean).join(" ") || "run"), el("small", run.host)]],
    numberColumn("Passed", (run) => run.passed),
    ["Failed", (run) => el(run.failed ? "b.bad" : "span", integers.format(run.failed)), "number", (run) => run.failed],
    numberColumn("Not run", (run) => run.total - run.passed - run.failed),
    ["Backends", (run) => [run.backends.map(backend), run.unmet.map((text) => el("small.warn", text))], "wide"],
  ];
  const [only] = data.runs;
  const alone = data.runs.length === 1;
  return [
    alone ? `By moecheck ${only.version}.` : "The newest first.",
    el("div.card", !alone && runStrip(), table("runs", columns.filter(Boolean), [...data.runs].reverse(), 6), alone && only.command && commandBox(only.command)),
  ];
}

function uncheckedTable(results) {
  const reasonOf = (result) => (result.message ?? "").split("\n")[0];
  const groups = [...groupBy(results, (result) => JSON.stringify([result.backend, result.status, reasonOf(result)])).values()];
  const columns = [
    ["Backend", ([result]) => result.backend],
    ["Status", ([result]) => badge("muted", result.status)],
    numberColumn("Cases", (group) => group.length),
    ["Reason", ([result]) => reasonOf(result), "wide"],
  ];
  return table("unchecked", columns, groups.sort((a, b) => b.length - a.length), 6);
}

function resultsSection({ results }) {
  if (!results.length) return null;
  const unchecked = results.filter((result) => statusMood(result.status) === "muted");
  const columns = [
    ["Status", (result) => badge(statusMood(result.status), result.status)],
    ["Case", (result) => [caseText(result.case), result.message && el("small", result.message)]],
    ["Backend", (result) => [result.subject, el("small", result.device)]],
    ["Verdict", (result) => [result.verdict, result.bound > 0 && el("small", `within ${figure(100 * result.bound)}%`)], "whole"],
    ["Profile", (result) => result.profile],
    ["Rows compared", (result) => result.verdict && `${integers.format(result.compared)} of ${integers.format(result.rows)}`, "number", (result) => result.compared],
  ];
  return [
    "What is unsupported or skipped has not passed.",
    unchecked.length > 0 && folded("details.card", `${counted(unchecked.length, "case")} not run, by reason`, () => uncheckedTable(unchecked), true),
    folded("details.card", counted(results.length, "result"), () => table("results", columns, results, 25), isFiltered() || Boolean(chosen("sort.results"))),
  ];
}
