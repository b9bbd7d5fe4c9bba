// The matrix of a framework's kernels, by scheme and feature.

function tallyCell(row, tally) {
  if (!tally) return el("span.muted", { title: "No case was checked" }, "·");
  const { passed, failed } = tally;
  const onclick = () => narrowTo({ backend: row.backend, scheme: row.scheme, words: row.subject }, failed ? "failures" : "results");
  const text = failed ? `✕ ${integers.format(failed)}/${integers.format(failed + passed)}` : `✓ ${integers.format(passed)}`;
  return el(`button.badge.${failed ? "bad" : "good"}`, { onclick }, text);
}

function kernelsSection() {
  const rows = data.kernels.filter((row) => matches({ ...row, case: row.runs }));
  if (!rows.some((row) => row.runs)) return null;
  const tallyOf = (row, name) => row.options.find((option) => option.name === name);
  const tried = data.options.filter((name) => rows.some((row) => tallyOf(row, name)));
  const columns = [
    ["Scheme", (row) => row.scheme],
    ["Kernel", (row) => [row.subject, el("small", row.runs)], "kernel"],
    ["All", (row) => tallyCell(row, row.all)],
    ["Weakest verdict", (row) => row.weakest],
    ["% of roofline", (row) => row.share && meter(row.share, subjectColour(row.subject))],
    ...tried.map((name) => [name, (row) => tallyCell(row, tallyOf(row, name))]),
  ];
  const cards = [...groupBy(rows, (row) => row.device)].map(([device, own]) => el("div.card", el("h3", device), table(columns, own, 60)));
  return ["Each row is what a tactic really ran. A case counts under every feature that it has, so one fault can mark several.", ...cards];
}
