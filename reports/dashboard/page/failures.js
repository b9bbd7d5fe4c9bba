// Each failure's diagnosis, error map and replay command.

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

function failureCard(result, note, earlier, open) {
  const { lines, map, stage } = result.failure;
  const summary = [
    badge(earlier ? "muted" : "bad", result.status + (stage ? ` in ${stage}` : "")),
    el("span", `${result.subject} on ${archOf(result)}`),
    caseText(result.case),
    note,
  ];
  const body = () => {
    const facts = [...lines.filter(([label]) => label !== "replay"), ["seen", `${result.device}, ${runName(data.runs[result.run])}`]];
    const replay = lines.find(([label]) => label === "replay");
    const list = el("dl", facts.map(([label, text]) => [el("dt", label), el("dd", text)]));
    return [el("div.split", list, map && errorMap(map)), replay && commandBox(replay[1])];
  };
  return folded(`details.card.failure.${earlier ? "earlier" : ""}`, summary, body, open);
}

function failureAge(result) {
  if (result.failure.since < result.run) return el("small", `since ${day(data.runs[result.failure.since])}`);
  const { kind, suite } = data.runs[result.run];
  const alike = (run) => run.kind === kind && run.suite === suite && run.backends.some(({ name }) => name === result.backend);
  return data.runs.slice(0, result.run).some(alike) && badge("warn", "new");
}

function earlierFailures(results) {
  const card = (result) => {
    const now = result.failure.now ? `now: ${result.failure.now}` : "not run since";
    return failureCard(result, el("small", `${day(data.runs[result.run])}; ${now}`), true, false);
  };
  const build = () => {
    const list = el("div");
    return [list, showInPages(list, results, card)];
  };
  const cut = data.earlierCount > data.earlier.length && el("small", `the newest of ${integers.format(data.earlierCount)}`);
  return folded("details.card.more", [el("span", counted(results.length, "earlier failure")), cut], build);
}

function failuresSection({ results }) {
  const OPEN_AT_FIRST = 3;
  const failures = results.filter((result) => result.failure).sort((a, b) => b.failure.since - a.failure.since);
  const earlier = data.earlier.filter((result) => matches(result));
  if (!failures.length && !earlier.length) return null;
  const list = el("div");
  const more = showInPages(list, failures, (result, i) => failureCard(result, failureAge(result), false, i < OPEN_AT_FIRST));
  return [
    failures.length ? "Each has the command that replays it." : "None stands now.",
    list,
    more,
    earlier.length > 0 && earlierFailures(earlier),
  ];
}
