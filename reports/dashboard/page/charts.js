// The one place that calls Chart.js.

function cssColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}

function dropUnusedCharts() {
  for (const chart of Object.values(Chart.instances)) if (!chart.canvas.isConnected) chart.destroy();
}

// A canvas does not wrap text, and cuts off what is too wide.
function wrapped(lines, width) {
  const room = Math.max(20, Math.floor(width / 7.6));
  return lines.filter(Boolean).flatMap((line) => line.match(new RegExp(`\\S.{0,${room}}(?=\\s|$)|\\S{1,${room}}`, "gu")) ?? []);
}

function axis(title, options = {}) {
  return {
    type: "linear",
    ...options,
    title: { display: Boolean(title), text: title },
    grid: { color: cssColour("--line"), drawBorder: false },
    ticks: { maxRotation: 0, includeBounds: false, ...options.ticks },
  };
}

// It has a line at each power of ten, and at 2 and 5 times that on a short axis.
function logAxis(title, min, max, format = figure) {
  const values = [];
  for (let power = Math.floor(Math.log10(min)); 10 ** power <= max && values.length < 1000; power++) {
    for (const step of max / min > 300 ? [1] : [1, 2, 5]) values.push(step * 10 ** power);
  }
  const afterBuildTicks = (scale) => {
    scale.ticks = values.filter((value) => value >= min && value <= max).map((value) => ({ value }));
  };
  return axis(title, { type: "logarithmic", min, max, afterBuildTicks, ticks: { callback: (value) => format(value) } });
}

// `points` have x, y and describe(), which gives the lines to show on hover. `colour` names a CSS variable.
function dataset(label, points, colour, options = {}) {
  const value = cssColour(colour);
  const style = { borderColor: value, backgroundColor: value, borderWidth: 1.75, pointHoverRadius: 7, pointHitRadius: 8 };
  return { label, data: points, ...style, ...options };
}

// A line to read others against: it has no legend entry, and nothing on hover.
function guide(points, options = {}) {
  const style = { showLine: true, pointRadius: 0, pointHitRadius: 0, pointHoverRadius: 0, borderWidth: 1.25, order: 9 };
  return dataset("", points, "--muted", { ...style, ...options });
}

// Two datasets that shade the space between each point's `low` and `high`.
function band(points, colour) {
  const edge = (name, options) => guide(points.map((point) => ({ x: point.x, y: point[name] })), { borderWidth: 0, ...options });
  return [edge("low"), edge("high", { fill: "-1", backgroundColor: `${cssColour(colour)}2b` })];
}

function chart(description, datasets, scales, { low = false, legend = true, draw, onPick } = {}) {
  const canvas = el("canvas", { role: "img", ariaLabel: description });
  const linesOf = (items, part) => (items.length ? wrapped(part(items[0].raw.describe()), items[0].chart.width - 30) : []);
  const tooltip = {
    filter: (item) => item.raw.describe,
    displayColors: false,
    backgroundColor: "#15181cf2",
    borderColor: cssColour("--muted"),
    borderWidth: 1,
    padding: 10,
    callbacks: {
      title: (items) => linesOf(items, (lines) => lines.slice(0, 1)),
      beforeBody: (items) => linesOf(items, (lines) => lines.slice(1)),
      label: () => [],
    },
  };
  const labels = { usePointStyle: true, boxWidth: 7, boxHeight: 7, filter: (item) => item.text };
  const options = {
    animation: false,
    maintainAspectRatio: false,
    parsing: false,
    interaction: { mode: "nearest", intersect: true },
    onClick: (event, [hit]) => hit && onPick?.(datasets[hit.datasetIndex].data[hit.index]),
    scales,
    plugins: { tooltip, legend: { display: legend, position: "bottom", labels } },
  };
  // Chart.js sizes a canvas by its parent, so it starts once the caller has put both in the page.
  queueMicrotask(() => {
    if (!canvas.isConnected) return;
    Chart.defaults.color = cssColour("--muted");
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    new Chart(canvas, { type: "scatter", data: { datasets }, options, plugins: [{ afterDatasetsDraw: draw }] });
    dropUnusedCharts();
  });
  return el(low ? "div.chart.low" : "div.chart", canvas);
}

function describeTime(result) {
  const time = result.time;
  const share = shareOfRoofline(time);
  const method = [time.timer, time.cold ? "cold cache" : "warm cache", time.graph && "graph", time.mhz > 0 && `${figure(time.mhz)} MHz`];
  return [
    shortCase(result.case),
    `${result.subject} on ${result.device}`,
    duration(time.us) + (share === null ? "" : `, ${percent(share)} of roofline`),
    time.limit && `The floor of ${duration(time.floor)} is set by ${time.limit === time.type ? `the ${time.type} peak` : `the ${time.limit}`}`,
    `${figure(time.flops / time.us / 1e6)} TFLOP/s, ${figure(time.bytes / time.us / 1e3)} GB/s`,
    time.linkBytes > 0 && `${figure(time.linkBytes / 1e6)} MB over the link`,
    time.samples > 0 && `${counted(time.samples, "sample")}, 80% of them in ${duration(time.low)} to ${duration(time.high)}`,
    method.filter(Boolean).join(", "),
    time.throttled && "THROTTLED",
  ].filter(Boolean);
}
