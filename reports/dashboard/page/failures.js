// Failures by group, and known ones by reason, each with its diagnosis, error map and replay command.

function errorMap(map) {
  const width = map.cells[0]?.length ?? 0;
  if (!width) return null;
  const canvas = el("canvas.error-map", { width, height: map.cells.length, role: "img", ariaLabel: "Error map" });
  const context = canvas.getContext("2d");
  context.fillStyle = cssColour("--bad");
  map.cells.forEach((row, y) => {
    [...row].forEach((level, x) => {
      context.globalAlpha = level > 0 ? 0.37 + 0.07 * level : 0;
      context.fillRect(x, y, 1, 1);
    });
  });
  return el("figure", canvas, el("small", `Wrong elements: ${counted(map.rows, "row")} down, ${counted(map.cols, "column")} across`));
}

function commandBox(command) {
  const code = el("code", command);
  const button = el("button", { onclick: copy }, "Copy");
  async function copy() {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // a page served over plain HTTP has no clipboard
    }
  }
  return el("div.command", code, button);
}

function diagnosisOf(result) {
  const { lines, map } = result.failure;
  const run = data.runs[result.run];
  const facts = [...lines.filter(([label]) => label !== "replay"), ["seen", [`${result.device}, ${moment(run)}`, run.label && [" · ", commitLink(run.label)]]]];
  const replay = lines.find(([label]) => label === "replay");
  return [el("div.split", factList(facts), map && errorMap(map)), replay && commandBox(replay[1])];
}

function failureSummary(result, mood) {
  const { stage } = result.failure;
  return [badge(mood, result.status + (stage ? ` in ${stage}` : "")), el("span", `${result.subject} on ${archOf(result)}`), caseText(result.case)];
}

function failureList(results, mood, noteOf, first = 5) {
  const list = el("div");
  const item = (result) => folded("details.part.member", [failureSummary(result, mood), noteOf(result)], () => diagnosisOf(result));
  return [list, showInPages(list, results, item, first)];
}

function failureAge(result) {
  if (result.failure.since < result.run) return el("small", "since ", commitOf(data.runs[result.failure.since]));
  const { kind, suite } = data.runs[result.run];
  const alike = (run) => run.kind === kind && run.suite === suite && run.backends.some(({ name }) => name === result.backend);
  return data.runs.slice(0, result.run).some(alike) && badge("warn", "new");
}

function earlierFailures(results) {
  const note = (result) => el("small", `${day(data.runs[result.run])}; ${result.failure.now ? `now: ${result.failure.now}` : "not run since"}`);
  const cut = data.earlierCount > data.earlier.length && el("small", `the newest of ${integers.format(data.earlierCount)}`);
  return folded("details.card.more", [el("span", counted(results.length, "earlier failure")), cut], () => failureList(results, "muted", note, PAGE_ROWS));
}

// A run puts failures with one cause in a group. A failure that it has not grouped stands alone.
function groupCard(members, open) {
  const example = members.find((result) => result.failure.example) ?? members[0];
  const group = data.runs[example.run].groups?.[example.failure.group - 1];
  if (!group) return folded("details.card.failure", [failureSummary(example, "bad"), failureAge(example)], () => diagnosisOf(example), open);
  const others = members.filter((result) => result !== example);
  const cause = [group.cause && `Cause: ${group.cause}`, group.conditions, group.rate].filter(Boolean).join("; ");
  const oldest = members.reduce((a, b) => (b.failure.since < a.failure.since ? b : a));
  const summary = [
    badge("bad", counted(members.length, "failure") + (members.length < group.failures ? ` of ${integers.format(group.failures)}` : "")),
    el("span", `${sortedNames(members.map((result) => result.subject)).join(", ")} on ${sortedNames(members.map(archOf)).join(", ")}`),
    cause ? el("span.cause", cause) : el("span.while-folded", caseText(example.case)),
    failureAge(oldest),
  ];
  const body = () => [
    el("p.example", failureSummary(example, "bad")),
    diagnosisOf(example),
    others.length > 0 && folded("details.part", counted(others.length, "other case"), () => failureList(others, "bad", failureAge)),
  ];
  return folded("details.card.failure", summary, body, open);
}

function failuresSection({ results }) {
  const OPEN_AT_FIRST = 2;
  const failures = results.filter((result) => result.failure && !isKnown(result));
  const earlier = data.earlier.filter((result) => matches(result));
  if (!failures.length && !earlier.length) return null;
  const groups = [...groupBy(failures, (result) => (result.failure.group ? `${result.run} ${result.failure.group}` : result)).values()];
  const since = (members) => least(members.map((result) => result.failure.since));
  groups.sort((a, b) => since(b) - since(a) || b.length - a.length);
  const list = el("div");
  const more = showInPages(list, groups, (members, i) => groupCard(members, i < OPEN_AT_FIRST));
  return [
    failures.length ? `${counted(failures.length, "failure")} in ${counted(groups.length, "group")}, the newest first. Each has the command that replays it.` : "No new one stands now.",
    list,
    more,
    earlier.length > 0 && earlierFailures(earlier),
  ];
}

function knownSection({ results }) {
  const byReason = [...groupBy(results.filter(isKnown), (result) => result.failure.known)];
  if (!byReason.length) return null;
  const card = ([reason, members]) => {
    const summary = [
      badge("warn", counted(members.length, "failure")),
      el("span", sortedNames(members.map((result) => result.subject)).join(", ")),
      el("span.cause", reason || "The baseline fails in the same way."),
    ];
    return folded("details.card.failure.known", summary, () => failureList(members, "warn", (result) => result.failure.since < result.run && failureAge(result)));
  };
  const list = el("div");
  return ["They still fail, and the gate lets them through for these reasons.", list, showInPages(list, byReason, card)];
}
