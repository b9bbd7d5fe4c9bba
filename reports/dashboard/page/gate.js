// Each baseline, and what the gate says of the newest run that answers to it.

function factList(facts) {
  return el("dl", facts.map(([label, text]) => [el("dt", label), el("dd", text)]));
}

function leftOut({ count, items }, command) {
  return count > items.length && el("p.muted", `and ${integers.format(count - items.length)} more, which moecheck ${command} --verbose prints`);
}

function findingItem({ subject, what, quotes }) {
  const line = [subject && caseText(subject), subject && what && ": ", what];
  const facts = quotes.filter(([, text]) => text);
  if (facts.length <= 2) return el("li", line, facts.map(([label, text]) => el("small", label && `${label}: `, text)));
  return el("li.folds", folded("details", el("span", line), () => factList(facts)));
}

function findingsOf({ title, blocks, findings }) {
  const build = () => {
    const list = el("ul.findings");
    return [list, showInPages(list, findings.items, findingItem, 3), leftOut(findings, "gate")];
  };
  return folded("details.part", el(blocks ? "span.bad" : "span", `${title} (${integers.format(findings.count)})`), build, blocks);
}

function gateCard(gate) {
  const [baseline, run] = [data.runs[gate.baseline], data.runs[gate.run]];
  const about = (one) => [one.label && [commitLink(one.label), " · "], `${moment(one)} UTC on ${one.host}`];
  const subjects = distinct(run.backends.map(({ name, device }) => (device ? `${name} on ${device}` : name)));
  const heading = [badge(gate.passed ? "good" : "bad", gate.outcome), " ", distinct([run.kind, run.suite]).join(" "), " ", el("span.muted", subjects.join(", "))];
  const facts = [
    ["Baseline", about(baseline)],
    ["Run", run === baseline ? "The baseline itself: no later run repeats it." : about(run)],
    ["Scope", gate.scope.join(" ")],
  ];
  return el("div.card", el("h3", heading), factList(facts), gate.sections.map(findingsOf));
}

function ungatedRuns() {
  return data.runs.filter((run, index) => run.current && !data.gates.some((gate) => gate.run === index || gate.baseline === index));
}

function gateSection() {
  if (!data.gates.length) return null;
  const gates = [...data.gates].sort((a, b) => a.passed - b.passed);
  const ungated = ungatedRuns();
  const list = () => el("ul.findings", ungated.map((run) => el("li", `${runName(run)}: ${run.kind} ${run.suite} of ${run.backends.map(({ name }) => name).join(", ")}`)));
  return [
    "Each baseline against the newest run that answers to it, as moecheck gate judges them. The filters do not apply here.",
    gates.map(gateCard),
    ungated.length > 0 && folded("details.card.ungated", `${counted(ungated.length, "run")} with current results that no gate judged`, list),
  ];
}
