// For each device, a grid of models by batch size.

const tint = (colour, strength) => `background: color-mix(in srgb, var(${colour}) ${(5 + 70 * Math.min(1, strength)).toFixed(0)}%, var(--card))`;

// What a cell can show: its value for a timed result and that point's trend, its text, and its colour.
// Of several kernels, it shows the one that ranks lowest.
const HEAT_MEASURES = {
  roofline: {
    title: "% of roofline",
    valueOf: (result) => shareOfRoofline(result.time),
    rank: (result) => result.time.us,
    pick: "The fastest kernel",
    text: percent,
    style: (share) => tint("--heat", share),
  },
  change: {
    title: "Change against the baseline",
    valueOf: (result, trend) => trend?.baseline?.ratio,
    rank: (result, trend) => -(trend?.baseline?.ratio ?? 0),
    pick: "The kernel that slowed most",
    text: change,
    // Only what the gate's test finds is coloured, and fully from a fifth.
    style: (ratio, { baseline }) => (baseline.slower || baseline.faster ? tint(baseline.slower ? "--heat-bad" : "--heat-good", 0.2 + 4 * Math.abs(Math.log(ratio))) : ""),
  },
};

// A failure is shown only if no kernel has a time.
function heatResult(results, measure, trends) {
  const [first] = sortedBy(results.filter((result) => result.time), (result) => measure.rank(result, trends.get(pointKey(result))), 1);
  return first ?? results[0];
}

function heatTable(results, measure, trends, namesKernel) {
  const valueOf = (result) => result?.time && measure.valueOf(result, trends.get(pointKey(result)));
  const cell = (result) => {
    if (!result) return el("span.cell", { title: "No result" }, "·");
    const kernel = namesKernel && el("small", result.subject);
    if (result.failure) {
      const onclick = () => narrowTo({ device: result.device, backend: result.backend, words: result.case }, isKnown(result) ? "known" : "failures");
      return el("button.cell.bad", { onclick }, el("b", `✕ ${result.status}`), kernel);
    }
    const value = valueOf(result);
    const style = value ? measure.style(value, trends.get(pointKey(result))) : "";
    const time = el("small", duration(result.time.us), result.time.throttled && ", throttled");
    return el("div.cell", { style, title: describeTime(result).join("\n") }, el("b", value ? measure.text(value) : "–"), time, kernel);
  };
  const rows = [...groupBy(results, (result) => result.place.layer)].map(([layer, own]) => ({ layer, cells: groupBy(own, (result) => result.place.tokens) }));
  const sizes = distinct(results.map((result) => result.place.tokens)).sort((a, b) => a - b);
  const columns = sizes.map((tokens) => {
    const resultIn = (row) => heatResult(row.cells.get(tokens) ?? [], measure, trends);
    return [[integers.format(tokens), el("small", tokens === 1 ? "token" : "tokens")], (row) => cell(resultIn(row)), "heat", (row) => valueOf(resultIn(row))];
  });
  // Layers that were timed at one batch size alone come last.
  const ordered = sortedBy(sortedBy(rows, (row) => row.layer, 1), (row) => Math.min(2, row.cells.size), -1);
  return table("heat", [["Model", (row) => caseText(row.layer), "model"], ...columns], ordered);
}

function heatCard(device, results, measure, trends) {
  const kernels = sortedNames(results.map((result) => result.subject));
  const holder = el("div");
  const show = (kernel) => {
    const own = results.filter((result) => !kernel || result.subject === kernel);
    holder.replaceChildren(...heatTable(own, measure, trends, !kernel && kernels.length > 1));
  };
  const options = [["", measure.pick], ...(kernels.length > 1 ? kernels : []).map((kernel) => [kernel, kernel])];
  const heading = el("h3", device, " ", kernels.length === 1 && el("span.muted", kernels[0]));
  return el("div.card", el("div.controls", heading, chooser(`heat.${device}`, "Kernel", options, show)), holder);
}

function heatSection({ results, timed, trends }) {
  const rowOf = (result) => JSON.stringify([result.place.layer, result.device]);
  const timedRows = new Set(timed.map(rowOf));
  const failed = results.filter((result) => result.failure && (data.runs[result.run].kind === "bench" || timedRows.has(rowOf(result))));
  const groups = byDevice([...timed, ...failed].filter((result) => result.place.tokens !== undefined)).filter(([, own]) => own.length > 1);
  if (!groups.length) return null;
  const byPoint = new Map(currentTrends(trends, timed).map((trend) => [pointKey(trend), trend]));
  const cards = el("div.stack");
  const show = (name) => cards.replaceChildren(...groups.map(([device, own]) => heatCard(device, own, HEAT_MEASURES[name], byPoint)));
  const names = [...byPoint.values()].some((trend) => trend.baseline) ? ["roofline", "change"] : ["roofline"];
  const list = chooser("measure", "Measure", names.map((name) => [name, HEAT_MEASURES[name].title]), show);
  return [["Each model by batch size: ", list.hidden && "% of roofline, and the median time.", list], cards];
}
