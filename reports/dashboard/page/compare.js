// Two commits, backends or tactics, point by point. The program has done the statistics.

const ratioText = (ratio) => (ratio < 0.1 ? ratio.toPrecision(3) : ratio.toFixed(ratio < 2 ? 3 : ratio < 10 ? 2 : 1));
const fasterSide = (ratio) => (ratio.noise ? "" : ratio.value > 1 ? "A" : "B");
const exactPercent = (share) => `${(100 * share).toFixed(1)}%`;

// The interval as a bar, on a logarithmic axis that runs from 1 / `reach` to `reach`.
function intervalBar(ratio, reach) {
  const place = (value) => Math.min(100, Math.max(0, 50 + (50 * Math.log(value)) / Math.log(reach)));
  const range = el("i", { style: `left: ${place(ratio.low)}%; right: ${100 - place(ratio.high)}%` });
  return el(`div.interval.side-${fasterSide(ratio) || "none"}`, range, el("b", { style: `left: ${place(ratio.value)}%` }));
}

// How far the bars' axis must reach. A very wide interval is cut off, so that it does not squeeze the others.
function reachOf(rows) {
  return 1.02 * most(rows.map(({ ratio }) => Math.max(1.05, Math.min(ratio.high, 2 * ratio.value), 1 / Math.max(ratio.low, ratio.value / 2))));
}

function ratioColumns(reach) {
  const ratioCell = ({ ratio }) => [el("b", ratioText(ratio.value)), el("small", `${ratioText(ratio.low)} to ${ratioText(ratio.high)}`)];
  const verdict = ({ ratio }) => (ratio.noise ? el("span.muted", "within noise") : el(`b.side-${fasterSide(ratio)}`, `${fasterSide(ratio)} faster`));
  return [
    ["B/A", ratioCell, "number", ({ ratio }) => ratio.value],
    ["Verdict", verdict, "whole"],
    ["← B faster · A faster →", ({ ratio }) => intervalBar(ratio, reach), "plot", null],
  ];
}

const hasOneKernel = ({ a, b }) => a?.subject === b?.subject;

function sideColumn(letter, comparison) {
  const key = letter.toLowerCase();
  const cell = (point, result = point[key]) => [
    result.us ? duration(result.us) : badge(statusMood(result.status), result.status),
    result.share && el("small", `${exactPercent(result.share)} of roofline`),
    !hasOneKernel(point) && result.subject !== comparison[key].name && el("small", result.subject),
  ];
  return [letter, cell, "number", (point) => point[key].us];
}

function comparedDevice(comparison, compared) {
  const { device } = compared;
  const isShown = (point) => [point.a, point.b].some((side) => side && matches({ ...point, ...side, device }));
  const [timed, a, b] = [compared.timed.filter(isShown), sideColumn("A", comparison), sideColumn("B", comparison)];
  const caseColumn = ["Case", (point) => [caseText(point.case), hasOneKernel(point) && el("small", point.a.subject)]];
  const ratios = ratioColumns(reachOf([...compared.means, ...timed]));
  const lists = [
    ["Status differs, or both fail", compared.otherStatus, [a, b], true],
    ["Times that cannot be compared", compared.refused, [a, b, ["Why", (point) => point.refusal]], !timed.length],
    ["Only in A", compared.onlyA, [a], false],
    ["Only in B", compared.onlyB, [b], false],
  ].map(([title, list, columns, open], index) => {
    const points = list.items.filter(isShown);
    const build = () => [table(`unpaired${index}`, [caseColumn, ...columns], points, 6), leftOut(list, "compare")];
    return points.length > 0 && folded("details.part", `${title} (${integers.format(isFiltered() ? points.length : list.count)})`, build, open);
  });
  if (!timed.length && !lists.some(Boolean) && isFiltered()) return null;
  const meanColumns = [
    ["Geometric mean", (mean) => [mean.part || el("b", "all"), el("small", counted(mean.points, "point"))]],
    ...ratios,
    numberColumn(["A", el("small", "% of roofline")], (mean) => mean.aShare, exactPercent),
    numberColumn(["B", el("small", "% of roofline")], (mean) => mean.bShare, exactPercent),
  ];
  return el(
    "div.card.compared",
    el("h3", device),
    el("p.conclusion", compared.conclusion, isFiltered() && " These figures and the means ignore the filters."),
    compared.means.length > 0 && el("div.means", table("means", meanColumns, compared.means, 6)),
    timed.length > 0 && el("div.points", table("compare", [caseColumn, ...ratios, a, b], timed, 10)),
    lists,
  );
}

function compareSection() {
  if (!data.comparisons.length) return null;
  const [sides, cards] = [el("div"), el("div.stack")];
  const byName = groupBy(data.comparisons, ({ a, b }) => `${a.name} against ${b.name}`);
  const named = new Map([...byName].flatMap(([name, group]) => group.map((comparison, i) => [i ? `${name} (${i + 1})` : name, comparison])));
  const about = (letter, { name, labels, sources }) => {
    const links = labels.slice(0, 5).map(commitLink).filter((link) => link.href);
    return [el(`b.side-${letter}`, letter), [el("b", name), el("small", sources.join(" · ")), links.length > 0 && el("small", "Commit:", links.flatMap((link) => [" ", link]))]];
  };
  const show = (name) => {
    const comparison = named.get(name);
    sides.replaceChildren(factList([about("A", comparison.a), about("B", comparison.b)]), el("ul.notes", comparison.notes.map((note) => el("li", note))));
    cards.replaceChildren(...comparison.devices.map((device) => comparedDevice(comparison, device)).filter(Boolean));
  };
  const list = chooser("compare", "Comparison", [...named.keys()].map((name) => [name, name]), show);
  return [
    "B/A is B's time over A's, with its 95% interval. A ratio whose interval holds 1 is within noise. The command moecheck compare makes any other pair.",
    el("div.card.sides", !list.hidden && el("div.controls", list), sides),
    cards,
  ];
}
