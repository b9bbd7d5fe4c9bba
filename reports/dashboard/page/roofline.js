// A roofline for each device, its ceilings with their sources, and floors that were only calculated.

function ceilingNamed(ceilings, name) {
  return ceilings.find((ceiling) => ceiling.name === name);
}

// One roof for each distinct peak among `types`, in TFLOP/s. A lower bound is no roof.
function roofsOf(ceilings, types) {
  const real = ceilings.filter((ceiling) => !ceiling.lowerBound && ceiling.value > 0);
  const memory = ceilingNamed(real, "memory");
  const byValue = groupBy(real.filter((ceiling) => types.includes(ceiling.name)), (ceiling) => ceiling.value);
  return [...(memory ? byValue : [])].map(([value, peaks]) => ({
    peak: value / 1e12,
    bandwidth: memory.value / 1e12,
    name: peaks.map((peak) => peak.name).join(", "),
  }));
}

function labelRoofs({ ctx, scales: { x, y }, chartArea }, roofs) {
  if (!roofs.length) return;
  ctx.save();
  ctx.font = `12px ${Chart.defaults.font.family}`;
  ctx.textAlign = "right";
  let lastTop = Infinity;
  for (const roof of [...roofs].sort((a, b) => a.peak - b.peak)) {
    lastTop = Math.min(y.getPixelForValue(roof.peak) + 4, lastTop - 13);
    const text = `${roof.name} ${figure(roof.peak)}`;
    const width = ctx.measureText(text).width + 5;
    ctx.fillStyle = cssColour("--card");
    ctx.fillRect(chartArea.right - width, lastTop - 10, width + 2, 13);
    ctx.fillStyle = cssColour("--text");
    ctx.fillText(text, chartArea.right, lastTop);
  }
  const { bandwidth } = roofs[0];
  const pixels = (intensity) => [x.getPixelForValue(intensity), y.getPixelForValue(intensity * bandwidth)];
  const [left, bottom] = pixels(Math.max(x.min, y.min / bandwidth));
  const [right, top] = pixels(least(roofs.map((roof) => roof.peak)) / bandwidth);
  ctx.translate((left + right) / 2, (bottom + top) / 2);
  ctx.rotate(Math.atan2(top - bottom, right - left));
  ctx.textAlign = "center";
  ctx.fillText(`${figure(1000 * bandwidth)} GB/s`, 0, -10);
  ctx.restore();
}

// `series` are datasets in FLOP per byte and TFLOP/s.
function rooflineChart(device, types, series, legend = true) {
  const roofs = roofsOf(device.ceilings, types);
  const rated = roofsOf(device.sheet.length ? device.sheet : device.given, types);
  const ridges = [...roofs, ...rated].map((roof) => ({ x: roof.peak / roof.bandwidth, y: roof.peak }));
  const points = [...series.flatMap((set) => set.data), ...ridges];
  const [xs, ys] = [points.map((point) => point.x), points.map((point) => point.y)];
  // The right margin holds the roofs' names.
  const [left, right] = [least(xs) / 1.6, most(xs) * (most(xs) / least(xs)) ** (innerWidth < 600 ? 0.3 : 0.1) * 2];
  const line = ({ peak, bandwidth }) => [
    { x: left, y: left * bandwidth },
    { x: peak / bandwidth, y: peak },
    { x: right, y: peak },
  ];
  const lines = [
    ...roofs.map((roof) => guide(line(roof), { borderColor: cssColour("--text"), order: 8 })),
    ...rated.map((roof) => guide(line(roof), { borderDash: [4, 4], borderWidth: 1 })),
  ];
  const scales = { x: logAxis("FLOP per byte", left, right), y: logAxis("TFLOP/s", least(ys) / 1.6, most(ys) * 1.6) };
  return chart(`Roofline of ${device.name}`, [...series, ...lines], scales, { legend, draw: (drawn) => labelRoofs(drawn, roofs) });
}

function ceilingsTable(device, heading, types) {
  const sets = [[heading, device.ceilings], ["Given", device.given], ["Data sheet", device.sheet]].filter(([, set]) => set.length);
  const all = sets.flatMap(([, set]) => set);
  const wanted = ["memory", ...types, ...(device.ceilings.length ? ["bf16", "fp8", "int8", "fp4"] : []), "link"];
  const names = distinct(wanted).filter((name) => ceilingNamed(all, name));
  const sources = distinct(sets.flatMap(([, set]) => names.flatMap((name) => ceilingNamed(set, name)?.source ?? [])));
  const isRate = (name) => name === "memory" || name === "link";
  const cell = (ceiling) => {
    if (!ceiling) return el("span.muted", "–");
    const text = `${ceiling.lowerBound ? "≥ " : ""}${figure(ceiling.value / (isRate(ceiling.name) ? 1e9 : 1e12))}`;
    return [el("span", { title: ceiling.source }, text), el("sup", sources.indexOf(ceiling.source) + 1)];
  };
  const columns = [
    ["Ceiling", (name) => [name, " ", el("span.muted", isRate(name) ? "GB/s" : "TFLOP/s")], "whole", null],
    ...sets.map(([title, set]) => [title, (name) => cell(ceilingNamed(set, name)), "number", null]),
  ];
  const notes = [...device.notes];
  if (all.some((ceiling) => ceiling.lowerBound)) notes.push("≥ marks a lower bound, which is no peak and gives no floor.");
  if (!all.length) notes.push("No ceilings are known for this device. --hardware FILE can give them.");
  return el(
    "div.ceilings",
    names.length > 0 && table("ceilings", columns, names),
    el("ol.notes", sources.map((source) => el("li", source))),
    notes.filter(Boolean).map((note) => el("p.muted", el("small", note))),
  );
}

function deviceHeading(device, note) {
  return el("h3", device.arch && `${device.arch} · `, device.name, " ", el("span.muted", note));
}

// Chart.js's names for markers, with the characters that stand for them in a legend.
const MARKERS = [["circle", "●"], ["triangle", "▲"], ["rect", "■"], ["rectRot", "◆"], ["crossRot", "✕"], ["cross", "+"], ["star", "✳"]];

function markerSet(label, points, colour, marker, options = {}) {
  const style = { pointStyle: MARKERS[marker % MARKERS.length][0], pointRadius: 4.5, pointBorderWidth: 1.5, backgroundColor: `${cssColour(colour)}99` };
  return dataset(label, points, colour, { ...style, ...options });
}

// Colour tells the models apart, or the kernels if there is one model. Markers tell as much of the rest as they can.
function pointStyles(results) {
  const namesBy = (nameOf) => ({ nameOf, names: sortedNames(results.map(nameOf)) });
  const [models, kernels, schemes] = [(result) => result.place.model, (result) => result.subject, (result) => result.scheme].map(namesBy);
  const rest = [(result) => `${result.subject} ${result.scheme}`, (result) => `${result.backend} ${result.scheme}`, (result) => result.backend].map(namesBy);
  if (models.names.length === 1 && kernels.names.length > 1) return { colours: { ...kernels, of: subjectColour }, markers: schemes };
  const colours = { ...models, of: (name) => palette(models.names.indexOf(name)) };
  return { colours, markers: rest.find(({ names }) => names.length <= MARKERS.length) ?? rest.at(-1) };
}

function rooflineCard(device, results) {
  const types = distinct(results.map((result) => result.time.type));
  const { colours, markers } = pointStyles(results);
  const pointOf = (result) => ({ x: result.time.flops / result.time.bytes, y: result.time.flops / result.time.us / 1e6, describe: () => describeTime(result) });
  const series = [...groupBy(results, (result) => `${result.subject} ${result.place.layer}`)].map(([label, own]) => {
    const colour = colours.of(colours.nameOf(own[0]));
    const line = { showLine: true, borderWidth: 1, borderColor: `${cssColour(colour)}77`, pointBorderColor: cssColour(colour) };
    return markerSet(label, own.map(pointOf).sort((a, b) => a.x - b.x), colour, markers.names.indexOf(markers.nameOf(own[0])), line);
  });
  const legend = [
    el("p.legend.colours", colours.names.map((name) => el("span", swatch(colours.of(name)), name))),
    el("p.legend", markers.names.map((name, i) => el("span", el("b", MARKERS[i % MARKERS.length][1]), ` ${name}`))),
  ];
  const plot = el("div", rooflineChart(device, types, series, false), legend);
  const facts = [device.units > 0 && counted(device.units, "compute unit"), device.driver].filter(Boolean).join(", ");
  return el("div.card", deviceHeading(device, facts), el("div.split", plot, ceilingsTable(device, "In use", types)));
}

function rooflineSection({ timed }) {
  const plottable = timed.filter(({ time, device }) => time.flops > 0 && time.bytes > 0 && devices.has(device));
  if (!plottable.length) return null;
  return [
    "Solid roofs are the ceilings in use, and dashed ones the data sheet's. A line joins one kernel's batch sizes on one layer. Hover over a point for its details.",
    byDevice(plottable).map(([name, own]) => rooflineCard(devices.get(name), own)),
  ];
}

function calculatedCard({ device, points }) {
  const shown = points.filter((point) => matches({ ...point, device: device.name, arch: device.arch || device.name }, "backend"));
  if (!shown.length) return null;
  const floored = shown.filter((point) => point.time.floor > 0 && point.time.flops > 0);
  const types = distinct(floored.map((point) => point.time.type));
  const pointOf = ({ time, case: line }) => ({
    x: time.flops / time.bytes,
    y: time.flops / time.floor / 1e6,
    describe: () => [shortCase(line), `Calculated floor: ${duration(time.floor)}`, `Limit: ${time.limit}`],
  });
  const series = [...groupBy(floored, (point) => point.scheme)].map(([scheme, own], i) => markerSet(scheme, own.map(pointOf), palette(i), i));
  const columns = [
    ["Case", (point) => caseText(point.case)],
    numberColumn("Calculated floor", ({ time }) => time.floor, duration),
    ["Limit", ({ time }) => time.limit || `no ${time.type} peak`],
    numberColumn("GFLOP", ({ time }) => time.flops / 1e9, figure),
    numberColumn("MB", ({ time }) => time.bytes / 1e6, figure),
  ];
  const plot = floored.length > 0 && rooflineChart(device, types, series);
  return el("div.card", deviceHeading(device, badge("warn", "calculated")), el("div.split", plot, ceilingsTable(device, "Figure", types)), table("calculated", columns, shown));
}

function calculatedSection() {
  const cards = data.calculated.map(calculatedCard).filter(Boolean);
  return cards.length ? ["The least time that the device's stated ceilings allow. Nothing ran on it.", cards] : null;
}
