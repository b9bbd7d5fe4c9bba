// Backends side by side, and where each call's time goes.

// A backend on a device. The dash tells apart one backend's devices, which share its colour.
function seriesAmong(items) {
  const DASHES = [[], [6, 3], [2, 3], [9, 3, 2, 3]];
  const places = sortedNames(items.map((item) => item.device));
  const series = [...groupBy(items, seriesOf)].map(([key, members]) => {
    const { subject, device } = members[0];
    const name = places.length > 1 ? `${subject} on ${device}` : subject;
    return { key, name, subject, device, members, colour: subjectColour(subject) };
  });
  series.sort((a, b) => collator.compare(a.device, b.device) || collator.compare(a.subject, b.subject));
  for (const group of groupBy(series, (one) => one.subject).values()) {
    group.forEach((one, i) => Object.assign(one, { dash: DASHES[i % DASHES.length], shape: ["circle", "rectRot", "triangle", "rect"][i % 4] }));
  }
  return series;
}

function timeText(result) {
  return el("span", { title: describeTime(result).slice(1).join("\n") }, duration(result.time.us), result.time.throttled && [" ", badge("warn", "throttled")]);
}

function batchChart(layer, results, series) {
  const curve = (members, point) => members.map((result) => ({ x: result.place.tokens, ...point(result) })).sort((a, b) => a.x - b.x);
  const bySeries = groupBy(results, seriesOf);
  const present = series.filter((one) => bySeries.has(one.key));
  const sets = present.map((one) => {
    const points = curve(bySeries.get(one.key), (result) => ({ y: result.time.us, describe: () => describeTime(result) }));
    return dataset(one.name, points, one.colour, { showLine: true, borderDash: one.dash, pointStyle: one.shape, pointRadius: 3.5 });
  });
  const floored = [...groupBy(results.filter((result) => result.time.floor > 0), (result) => result.place.tokens).values()];
  const floors = curve(floored.map(fastestOf), (result) => ({ y: result.time.floor }));
  if (floors.length) sets.push(guide(floors, { label: "roofline", borderDash: [4, 4], pointStyle: "line" }));
  const [xs, ys] = ["x", "y"].map((name) => sets.flatMap((set) => set.data.map((point) => point[name])));
  const scales = { x: logAxis("tokens", least(xs) / 1.2, most(xs) * 1.2), y: logAxis("", least(ys) / 1.3, most(ys) * 1.3, duration) };
  return chart(`Time by batch size of ${layer}`, sets, scales, { low: true });
}

// For the layers that were timed at several batch sizes.
function batchPart(device, timed, series) {
  const byLayer = groupBy(timed.filter((result) => result.place.tokens > 0), (result) => result.place.layer);
  const layers = [...byLayer.keys()].filter((layer) => distinct(byLayer.get(layer).map((result) => result.place.tokens)).length > 1);
  if (!layers.length) return null;
  const holder = el("div");
  const show = (layer) => holder.replaceChildren(batchChart(layer, byLayer.get(layer), series));
  const list = chooser(`layer.${device}`, "Layer", layers.map((layer) => [layer, layer]), show);
  return [el("div.controls", el("span", "Time by batch size"), list.hidden ? caseText(layers[0]) : list), holder];
}

function singleTable({ members, colour }) {
  const columns = [
    ["Case", (result) => caseText(result.case)],
    ["Median", timeText, "number", ({ time }) => time.us],
    ["% of roofline", ({ time }) => meter(shareOfRoofline(time), colour), "", ({ time }) => shareOfRoofline(time)],
    numberColumn("Floor", ({ time }) => time.floor || undefined, duration),
    ["Limit", ({ time }) => time.limit],
    numberColumn("TFLOP/s", ({ time }) => time.flops / time.us / 1e6, figure),
    numberColumn("GB/s", ({ time }) => time.bytes / time.us / 1e3, figure),
  ];
  return table("times", columns, members, 10);
}

function sideBySideTable(timed, series) {
  const rows = [...groupBy(timed, (result) => result.case)].map(([line, results]) => ({
    line,
    best: fastestOf(results).time.us,
    cells: new Map(results.map((result) => [seriesOf(result), result])),
  }));
  const heading = (one) => {
    const shares = one.members.map((result) => shareOfRoofline(result.time)).filter(Boolean);
    const mean = shares.length > 0 && `${percent(geometricMean(shares))} of roofline, over ${counted(shares.length, "point")}`;
    return [el("span.whole", swatch(one.colour), one.subject), el("small", mean)];
  };
  const cell = (one) => ({ best, cells }) => {
    const result = cells.get(one.key);
    if (!result) return el("span.muted", "–");
    const ratio = result.time.us / best;
    const time = ratio === 1 && cells.size > 1 ? el("b", timeText(result)) : [timeText(result), " ", ratio > 1 && el("small", `${figure(ratio)}×`)];
    return [el("div.whole", time), meter(shareOfRoofline(result.time), one.colour)];
  };
  // A narrow screen shows only the first columns, so the fullest come first. So do rows that compare something.
  const fullest = [...series].sort((a, b) => b.members.length - a.members.length);
  const columns = fullest.map((one) => [heading(one), cell(one), "", ({ cells }) => cells.get(one.key)?.time.us]);
  return table("times", [["Case", (row) => caseText(row.line)], ...columns], sortedBy(rows, (row) => Math.min(2, row.cells.size), -1), 10);
}

function timesCard([device, timed]) {
  const series = seriesAmong(timed);
  const alone = series.length === 1;
  const heading = el("h3", device, " ", alone && el("span.muted", series[0].subject));
  return el("div.card", heading, batchPart(device, timed, series), alone ? singleTable(series[0]) : sideBySideTable(timed, series));
}

function timesSection({ timed }) {
  if (!timed.length) return null;
  return ["Median times, with the fastest on each device in bold. A bar is the % of roofline: the floor, which is the least time that the device allows, over the time.", byDevice(timed).map(timesCard)];
}

function stagesSection({ timed }) {
  const staged = timed.filter((result) => result.time.stages.length);
  if (!staged.length) return null;
  const names = distinct(staged.flatMap((result) => result.time.stages.map((stage) => stage.name)));
  const colourOf = (name) => palette(names.indexOf(name));
  const totalOf = ({ time }) => sum(time.stages.map((stage) => stage.us));
  const bar = (result) => {
    const part = ({ name, us }) => {
      const share = us / totalOf(result) || 0;
      const style = `flex-grow: ${100 * share}; background: var(${colourOf(name)})`;
      return el("span", { style, title: `${name}: ${duration(us)}, ${percent(share)}` }, share > 0.17 && duration(us));
    };
    return el("div.stages", result.time.stages.map(part));
  };
  const columns = [
    ["Case", (result) => [caseText(result.case), el("small", `${result.subject} on ${result.device}`)]],
    ["Stages", bar, "", null],
    numberColumn("Their sum", totalOf, duration),
    ["Whole call", timeText, "number", ({ time }) => time.us],
  ];
  const legend = el("div.controls", { style: "gap: 0.2rem 1rem" }, names.map((name) => el("span", swatch(colourOf(name)), name)));
  return [
    "Stages are timed in calls of their own. The marks between them take time, so they can add up to more than the call.",
    el("div.card", legend, table("stages", columns, staged, 10)),
  ];
}
