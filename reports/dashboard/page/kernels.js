// The matrix of kernels, by scheme and feature.

const FEATURES = {
  plain: "none of the others",
  router: "routing from logits or the router's weights",
  ep: "expert parallelism",
  tp: "tensor parallelism",
  bias: "expert biases",
  clamp: "a clamp",
  activation: "not plain SwiGLU",
  weighting: "the router weight elsewhere, a routed scale, or no final sum",
  shared: "a shared expert",
  latent: "latent experts",
  zero: "zero-computation experts",
  slots: "a slot without an expert, or an expert twice",
  empty: "no tokens",
  sent: "tokens quantized before the layer",
  grouped: "rows grouped by expert",
  copies: "redundant experts",
};

function tallyCell(row, tally) {
  if (!tally) return el("span.muted", { title: "No case was checked" }, "·");
  const { passed, failed } = tally;
  const isOwn = (result) => seriesOf(result) === seriesOf(row) && result.scheme === row.scheme;
  const section = () => (data.results.some((result) => result.failure && !isKnown(result) && isOwn(result)) ? "failures" : "known");
  const onclick = () => narrowTo({ device: row.device, backend: row.backend, scheme: row.scheme, words: row.subject }, failed ? section() : "results");
  const text = failed ? `✕ ${integers.format(failed)}/${integers.format(failed + passed)}` : `✓ ${integers.format(passed)}`;
  return el(`button.badge.${failed ? "bad" : "good"}`, { onclick }, text);
}

function kernelsCard([device, rows]) {
  const tallyOf = (row, name) => row.options.find((option) => option.name === name);
  const tried = data.options.filter((name) => rows.some((row) => tallyOf(row, name)));
  // Rising, it puts the most failures first.
  const rank = (tally) => tally && (-tally.failed || tally.passed);
  const columns = [
    ["Kernel", (row) => [row.subject, el("small", row.runs)], "kernel"],
    ["Scheme", (row) => row.scheme],
    ["All", (row) => tallyCell(row, row.all), "", (row) => rank(row.all)],
    ["Weakest verdict", (row) => row.weakest, "verdict"],
    rows.some((row) => row.share) && ["% of roofline", (row) => row.share && meter(row.share, subjectColour(row.subject)), "", (row) => row.share],
    ...tried.map((name) => [name, (row) => tallyCell(row, tallyOf(row, name)), "", (row) => rank(tallyOf(row, name))]),
  ];
  const legend = el("p.legend", tried.map((name) => el("span", el("b", name), ` ${FEATURES[name] ?? ""}`)));
  return el("div.card", el("h3", device), table("kernels", columns.filter(Boolean), sortedBy(rows, (row) => Math.sign(row.all.failed), -1)), legend);
}

function kernelsSection() {
  // With neither a feature nor a named implementation, a device's card would only repeat the conformance.
  const tellsMore = (row) => row.runs || row.options.some((option) => option.name !== "plain");
  const wanted = new Set(data.kernels.filter(tellsMore).map((row) => row.device));
  const rows = data.kernels.filter((row) => wanted.has(row.device) && matches({ ...row, case: row.runs }));
  if (!rows.length) return null;
  return ["Each row is what a tactic really ran. A case counts under every feature that it has, so one fault can mark several.", byDevice(rows).map(kernelsCard)];
}
