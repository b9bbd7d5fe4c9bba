// Times over commits, with the slowdowns that the gate's test finds.

function slowdownsOf(trend) {
  return trend.marks.filter((mark) => mark.slower);
}

// Whether the point's last time is still over the threshold, against the time before that slowdown.
function persists(trend, mark) {
  return mark.step === trend.us.length - 1 || trend.us.at(-1) > trend.us[mark.from] * (1 + data.threshold);
}

// Those of the points that are still being timed.
function currentTrends(trends, timed) {
  const newest = new Map(timed.map((result) => [pointKey(result), result.run]));
  return trends.filter((trend) => newest.get(pointKey(trend)) === trend.runs.at(-1));
}

// The steps of the x axis, each named by its first run, and the step of each run from `first` on. Runs of one commit
// share a step, unless they time one point twice.
function timelineOf(trends, first) {
  const byRun = new Map();
  for (const trend of trends) {
    for (const run of trend.runs) if (run >= first) (byRun.get(run) ?? byRun.set(run, []).get(run)).push(trend);
  }
  const [stops, places] = [[], new Map()];
  let seen = new Set();
  for (const [index, own] of [...byRun].sort(([a], [b]) => a - b)) {
    const run = data.runs[index];
    if (!run.label || run.label !== stops.at(-1)?.label || own.some((trend) => seen.has(trend))) {
      stops.push(run);
      seen = new Set();
    }
    for (const trend of own) seen.add(trend);
    places.set(index, stops.length - 1);
  }
  return { stops, places };
}

function commitAxis({ stops }) {
  const when = day(stops[0]) === day(stops.at(-1)) ? (run) => moment(run).slice(11) : day;
  const callback = (index) => (stops[index] ? [shortLabel(stops[index].label).slice(-18), when(stops[index])].filter(Boolean) : "");
  const margin = Math.max(1, stops.length - 1) / 60;
  const ticks = { callback, precision: 0, maxTicksLimit: innerWidth < 600 ? 4 : 10, autoSkipPadding: 24 };
  return axis("", { min: -margin, max: stops.length - 1 + margin, ticks });
}

// The times that 80% of a step's samples lie between.
function spreadAt(trend, step) {
  return { low: trend.us[step] * (1 - trend.below[step] / 1000), high: trend.us[step] * (1 + trend.above[step] / 1000) };
}

const spreadText = ({ us, low, high }) => `${change(low / us)} to ${change(high / us)}`;

function markSet(label, points, slower = true) {
  const style = { pointStyle: "triangle", rotation: slower ? 0 : 180, pointRadius: 7, pointHoverRadius: 9, order: -1, clip: false };
  return dataset(points.length ? label : "", points, slower ? "--bad" : "--good", style);
}

function lineStyle(points) {
  return { showLine: true, pointRadius: points.length > 40 ? 0 : 2.5, pointHitRadius: 5 };
}

// What differs between two runs of one backend on one device.
function differences(before, after, { backend, device }) {
  const facts = (run) => {
    const record = run.backends.find((each) => each.name === backend && each.device === device) ?? {};
    return { [backend]: record.version, "library file": record.file?.slice(0, 8), driver: record.driver, host: run.host };
  };
  const [old, now] = [facts(before), facts(after)];
  return Object.keys(now).filter((name) => old[name] !== now[name]).map((name) => `${name} ${old[name] || "?"} → ${now[name] || "?"}`);
}

// The slowdowns of one backend and device in one run, the worst point first; and the newest such event first.
function slowdownEvents(trends) {
  const all = trends.flatMap((trend) => slowdownsOf(trend).map((mark) => ({ trend, mark, run: trend.runs[mark.step] })));
  const events = [...groupBy(all, ({ trend, run }) => seriesOf(trend) + run).values()];
  for (const event of events) event.sort((a, b) => b.mark.ratio - a.mark.ratio);
  return events.sort((a, b) => b[0].run - a[0].run);
}

// A line is one kernel on one device, so no mean mixes devices.
function overviewChart(trends, events, timeline, onPick) {
  const MOST_BANDS = 4;
  const slowdowns = [];
  const series = seriesAmong(trends);
  const sets = series.flatMap((one) => {
    const byStop = new Map();
    for (const trend of one.members) {
      const start = trend.runs.findIndex((run) => timeline.places.has(run));
      for (let i = start; i >= 0 && i < trend.runs.length; i++) {
        const x = timeline.places.get(trend.runs[i]);
        (byStop.get(x) ?? byStop.set(x, []).get(x)).push(trend.us[i] / trend.us[start]);
      }
    }
    const own = new Map(events.filter(([{ trend }]) => seriesOf(trend) === one.key).map((event) => [timeline.places.get(event[0].run), event]));
    const points = [...byStop].sort(([a], [b]) => a - b).map(([x, ratios]) => {
      const [ratio, low, high, event] = [geometricMean(ratios), least(ratios), most(ratios), own.get(x)];
      const describe = () => [
        runName(timeline.stops[x]),
        one.name,
        `${change(ratio)} over ${counted(ratios.length, "point")}, from ${change(low)} to ${change(high)}`,
        event && `${counted(event.length, "slowdown")}, up to ${change(event[0].mark.ratio)}`,
      ];
      const point = { x, y: 100 * (ratio - 1), low: 100 * (low - 1), high: 100 * (high - 1), describe, trend: event?.[0].trend };
      if (event) slowdowns.push(point);
      return point;
    });
    const line = dataset(one.name, points, one.colour, { ...lineStyle(points), borderDash: one.dash, pointStyle: one.shape });
    return [line, ...(series.length <= MOST_BANDS ? band(points, one.colour) : [])];
  });
  const y = axis("time", { suggestedMin: -3, suggestedMax: 3, ticks: { callback: (value) => `${value > 0 ? "+" : ""}${figure(value)}%` } });
  const pick = (point) => point.trend && onPick(point.trend);
  return chart("Mean time over commits", [...sets, markSet("slowdown", slowdowns)], { x: commitAxis(timeline), y }, { low: true, onPick: pick });
}

// Each of a point's times, with its run and what the gate's test made of it.
function stepsOf(trend) {
  const marks = new Map(trend.marks.map((mark) => [mark.step, mark]));
  return trend.runs.map((index, step) => {
    const [run, mark] = [data.runs[index], marks.get(step)];
    const changes = () => (step > 0 ? differences(data.runs[trend.runs[mark?.from ?? step - 1]], run, trend) : []);
    const verdict = mark && (mark.refusal ? `Not compared: ${mark.refusal}` : `${mark.slower ? "Slower" : "Faster"}: ${change(mark.ratio)}`);
    return { index, run, mark, verdict, changes, us: trend.us[step], ...spreadAt(trend, step) };
  });
}

function pointChart(trend, timeline) {
  const points = stepsOf(trend).filter((step) => timeline.places.has(step.index)).map((step) => {
    const describe = () => [runName(step.run), duration(step.us), `80% of the samples: ${spreadText(step)}`, step.verdict, ...step.changes()];
    return { ...step, x: timeline.places.get(step.index), y: step.us, describe };
  });
  const refused = points.filter((point) => point.mark?.refusal);
  const level = trend.baseline && [-1, timeline.stops.length].map((x) => ({ x, y: trend.us[trend.baseline.step] }));
  const sets = [
    dataset("median", points, subjectColour(trend.subject), lineStyle(points)),
    ...band(points, subjectColour(trend.subject)),
    guide(level ?? [], { label: level ? "baseline" : "", borderDash: [4, 4], pointStyle: "line" }),
    markSet("slower", points.filter((point) => point.mark?.slower)),
    markSet("faster", points.filter((point) => point.mark?.slower === false), false),
    dataset(refused.length ? "not compared" : "", refused, "--warn", { pointStyle: "crossRot", pointRadius: 5, order: -1 }),
  ];
  const middle = trend.us.at(-1);
  const y = axis("", { suggestedMin: middle * 0.95, suggestedMax: middle * 1.05, ticks: { callback: duration, maxTicksLimit: 7 } });
  return chart(`Time of ${trend.case} over commits`, sets, { x: commitAxis(timeline), y }, { low: true });
}

function commitTable(trend) {
  const steps = stepsOf(trend).reverse();
  const mood = ({ mark }) => (mark?.refusal ? "warn" : mark?.slower ? "bad" : "good");
  const columns = [
    ["Commit", ({ run }) => [commitOf(run), run.label && el("small", moment(run))], "whole", (step) => step.index],
    numberColumn("Median", (step) => step.us, duration),
    ["80% of the samples", spreadText, "number", (step) => step.high / step.low],
    ["The gate's test", (step) => el(`span.${mood(step)}`, step.verdict), "", (step) => step.mark?.ratio],
    steps.some((step) => step.changes().length) && ["What else changed", (step) => step.changes().map((text) => el("small", text))],
  ];
  return table("commits", columns.filter(Boolean), steps, 4);
}

function sparkline(trend) {
  const [width, height, margin] = [288, 48, 5];
  const canvas = el("canvas.spark", { width, height });
  const context = canvas.getContext("2d");
  const [low, high] = [least(trend.us) * 0.98, most(trend.us) * 1.02];
  const place = (step) => [
    margin + ((width - 2 * margin) * step) / Math.max(1, trend.us.length - 1),
    height - margin - ((height - 2 * margin) * (trend.us[step] - low)) / (high - low),
  ];
  Object.assign(context, { strokeStyle: cssColour(subjectColour(trend.subject)), fillStyle: cssColour("--bad"), lineWidth: 2 });
  trend.us.forEach((us, step) => context.lineTo(...place(step)));
  context.stroke();
  for (const mark of slowdownsOf(trend)) {
    context.beginPath();
    context.arc(...place(mark.step), margin, 0, 2 * Math.PI);
    context.fill();
  }
  return canvas;
}

function slowdownTable(events, link) {
  const state = (event) => {
    const left = event.filter(({ trend, mark }) => persists(trend, mark)).length;
    if (event.some(({ trend, mark }) => mark.step === trend.us.length - 1)) return badge("bad", "new");
    return left ? badge("warn", `${integers.format(left)} still slower`) : badge("good", "recovered");
  };
  const changed = ([{ trend, mark, run }]) => differences(data.runs[trend.runs[mark.from]], data.runs[run], trend);
  const columns = [
    ["Commit", ([{ trend, mark, run }]) => [commitOf(data.runs[run]), el("small", "after ", commitOf(data.runs[trend.runs[mark.from]]))], "whole", ([{ run }]) => run],
    ["State", state],
    numberColumn("Points", (event) => event.length),
    ["Worst", ([{ mark }]) => el("b.bad", change(mark.ratio)), "number", ([{ mark }]) => mark.ratio],
    ["At", ([{ trend }]) => link(trend)],
    events.some((event) => changed(event).length) && ["What else changed", (event) => changed(event).map((text) => el("small", text))],
  ];
  return el("div.card.slowdowns", el("h3", "Slowdowns"), table("slowdowns", columns.filter(Boolean), events, 6));
}

function pointTable(trends, link) {
  const drift = (trend) => trend.baseline?.ratio;
  const mood = ({ baseline }) => (baseline?.slower ? "bad" : baseline?.faster ? "good" : "");
  const columns = [
    ["Point", link],
    ["All runs", sparkline, "", null],
    numberColumn("Last", (trend) => trend.us.at(-1), duration),
    ["Against the baseline", (trend) => el(`span.${mood(trend)}`, drift(trend) ? change(drift(trend)) : "–"), "number", drift],
  ];
  return table("points", columns, sortedBy(trends, drift, -1), 6);
}

function trendsSection({ trends }) {
  const repeated = trends.filter((trend) => trend.us.length > 1);
  if (!repeated.length) return null;
  const events = slowdownEvents(repeated);
  const [overview, detail] = [el("div"), el("div")];
  const nameOf = (trend) => `${trend.subject} on ${trend.device}: ${shortCase(trend.case)}`;
  let timeline;
  const showPoint = () => {
    const trend = repeated.find((each) => nameOf(each) === chosen("point")) ?? events[0]?.[0].trend ?? repeated[0];
    const heading = el("h3", caseText(trend.case), " ", el("span.muted", `${trend.subject} on ${trend.device}`));
    detail.replaceChildren(heading, pointChart(trend, timeline), ...commitTable(trend));
  };
  const choose = (trend) => {
    remember({ point: nameOf(trend) });
    showPoint();
    detail.scrollIntoView({ block: "center" });
  };
  const [earliest, latest] = [least(repeated.map((trend) => trend.runs[0])), most(repeated.map((trend) => trend.runs.at(-1)))];
  const newest = Date.parse(data.runs.at(-1).started);
  const startOf = (days) => (days ? data.runs.findIndex((run) => Date.parse(run.started) >= newest - days * 864e5) : 0);
  const showBoth = (days) => {
    timeline = timelineOf(repeated, startOf(days));
    overview.replaceChildren(overviewChart(repeated, events, timeline, choose));
    showPoint();
  };
  const spans = ["90", "30", "7"].filter((days) => startOf(days) > earliest && startOf(days) < latest);
  const period = chooser("days", "Period", [["", "All runs"], ...spans.map((days) => [days, `Last ${days} days`])], showBoth);
  const link = (trend) => [el("button.plain", { onclick: () => choose(trend) }, caseText(trend.case)), el("small", `${trend.subject} on ${trend.device}`)];
  return [
    `Each time is put to the gate's test against the one before it. A slowdown is over ${figure(100 * data.threshold)}%, and significant. ` +
      "Shading spans a kernel's points in the first chart, and 80% of a point's samples in the second.",
    el("div.card", el("div.controls", el("b", "Change since the first commit shown"), el("span.muted", "geometric mean of the points"), period), overview),
    events.length > 0 && slowdownTable(events, link),
    el("div.card.point", detail),
    el("div.card.points", el("h3", "Every point"), pointTable(repeated, link)),
  ];
}
