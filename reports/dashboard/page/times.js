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

function seriesHeading({ colour, subject, device }) {
  return [el("span.whole", swatch(colour), subject), el("small", device)];
}

function timeText(result) {
  return el("span", { title: describeTime(result).slice(1).join("\n") }, duration(result.time.us), result.time.throttled && [" ", badge("warn", "throttled")]);
}

function batchChart(layer, results, series) {
  const tokensOf = (result) => Number(/\btokens=(\d+)/.exec(result.case)[1]);
  const curve = (members, point) => members.map((result) => ({ x: tokensOf(result), ...point(result) })).sort((a, b) => a.x - b.x);
  const bySeries = groupBy(results, seriesOf);
  const present = series.filter((one) => bySeries.has(one.key));
  const sets = present.map((one) => {
    const points = curve(bySeries.get(one.key), (result) => ({ y: result.time.us, describe: () => describeTime(result) }));
    return dataset(one.name, points, one.colour, { showLine: true, borderDash: one.dash, pointStyle: one.shape, pointRadius: 3.5 });
  });
  if (distinct(present.map((one) => one.device)).length === 1) {
    const floors = curve(bySeries.get(present[0].key).filter((result) => result.time.floor > 0), (result) => ({ y: result.time.floor }));
    if (floors.length) sets.push(guide(floors, { label: "floor", borderDash: [4, 4], pointStyle: "line" }));
  }
  const [xs, ys] = ["x", "y"].map((name) => sets.flatMap((set) => set.data.map((point) => point[name])));
  const scales = { x: logAxis("tokens", least(xs) / 1.2, most(xs) * 1.2), y: logAxis("", least(ys) / 1.3, most(ys) * 1.3, duration) };
  return chart(`Time by batch size of ${layer}`, sets, scales, { low: true });
}

// For the layers that were timed at several batch sizes.
function batchCard(timed, series) {
  const batched = timed.filter((result) => /\btokens=[1-9]/.test(result.case));
  const byLayer = groupBy(batched, (result) => shortCase(result.case).replace(/ ?\b(tokens|sample)=\d+/g, ""));
  const layers = [...byLayer].filter(([, results]) => distinct(results.map((result) => result.case)).length > 1);
  if (!layers.length) return null;
  const holder = el("div");
  const show = (index) => holder.replaceChildren(batchChart(...layers[index], series));
  show(0);
  const choice = chooser("Layer", layers.map(([layer], index) => [index, layer]), show);
  return el("div.card", el("div.controls", el("b", "Time by batch size"), choice), holder);
}

function singleTable({ members, colour }) {
  const columns = [
    ["Case", (result) => caseText(result.case)],
    ["Median", timeText, "number"],
    ["Floor", ({ time }) => (time.floor > 0 ? duration(time.floor) : "–"), "number"],
    ["Share of the floor", ({ time }) => meter(shareOfFloor(time), colour)],
    ["Limit", ({ time }) => time.limit],
    ["TFLOP/s", ({ time }) => figure(time.flops / time.us / 1e6), "number"],
    ["GB/s", ({ time }) => figure(time.bytes / time.us / 1e3), "number"],
  ];
  return table(columns, members, 30);
}

function sideBySideTable(timed, series) {
  const rows = [...groupBy(timed, (result) => result.case)].map(([line, results]) => ({
    line,
    best: least(results.map((result) => result.time.us)),
    cells: new Map(results.map((result) => [seriesOf(result), result])),
  }));
  const heading = (one) => {
    const shares = one.members.map((result) => shareOfFloor(result.time)).filter(Boolean);
    const mean = shares.length > 0 && `${percent(geometricMean(shares))} of the floor, over ${counted(shares.length, "point")}`;
    return [...seriesHeading(one), el("small", mean)];
  };
  const cell = (one) => ({ best, cells }) => {
    const result = cells.get(one.key);
    if (!result) return el("span.muted", "–");
    const ratio = result.time.us / best;
    const time = ratio === 1 && cells.size > 1 ? el("b", timeText(result)) : [timeText(result), " ", ratio > 1 && el("small", `${figure(ratio)}×`)];
    return [el("div.whole", time), meter(shareOfFloor(result.time), one.colour)];
  };
  // A narrow screen shows only the first columns, so the fullest come first.
  const fullest = [...series].sort((a, b) => b.members.length - a.members.length);
  return table([["Case", (row) => caseText(row.line)], ...fullest.map((one) => [heading(one), cell(one)])], rows, 10);
}

function timesSection({ timed }) {
  if (!timed.length) return null;
  const series = seriesAmong(timed);
  const alone = series.length === 1;
  const lead = alone
    ? `Median times of ${series[0].subject} on ${series[0].device}.`
    : "Median times, with the fastest in bold. A bar is the share of its own device's floor.";
  return [lead, batchCard(timed, series), el("div.card", alone ? singleTable(series[0]) : sideBySideTable(timed, series))];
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
    ["Stages", bar],
    ["Their sum", (result) => duration(totalOf(result)), "number"],
    ["Whole call", timeText, "number"],
  ];
  const legend = el("div.controls", { style: "gap: 0.2rem 1rem" }, names.map((name) => el("span", swatch(colourOf(name)), name)));
  return [
    "Stages are timed in calls of their own. The marks between them take time, so they can add up to more than the call.",
    el("div.card", legend, table(columns, staged, 10)),
  ];
}
