// Times over runs, with the slowdowns that the gate's test finds.

function slowdownsOf(trend) {
  return trend.marks.filter((mark) => mark.slower);
}

// Whether the point's last time is still over the threshold, against the time before that slowdown.
function persists(trend, mark) {
  return mark.step === trend.us.length - 1 || trend.us.at(-1) > trend.us[mark.from] * (1 + data.threshold);
}

// A point has a current result only while it is still being timed.
function newSlowdowns(trends, timed) {
  const key = (item, run) => JSON.stringify([item.case, item.subject, item.device, run]);
  const current = new Set(timed.map((result) => key(result, result.run)));
  return trends.filter((trend) => slowdownsOf(trend).at(-1)?.step === trend.us.length - 1 && current.has(key(trend, trend.runs.at(-1))));
}

function runAxis(first) {
  const last = data.runs.length - 1;
  const nameOf = day(data.runs[first]) === day(data.runs[last]) ? (run) => moment(run).slice(11) : day;
  const callback = (index) => (data.runs[index] ? nameOf(data.runs[index]) : "");
  const margin = (last - first) / 60;
  return axis("", { min: first - margin, max: last + margin, ticks: { callback, precision: 0, maxTicksLimit: innerWidth < 600 ? 4 : 8, autoSkipPadding: 24 } });
}

function markSet(label, points, slower = true) {
  const style = { pointStyle: "triangle", rotation: slower ? 0 : 180, pointRadius: 7, pointHoverRadius: 9, order: -1 };
  return dataset(points.length ? label : "", points, slower ? "--bad" : "--good", style);
}

function lineStyle(points) {
  return { showLine: true, pointRadius: points.length > 40 ? 0 : 2.5, pointHitRadius: 5 };
}

// What differs between two runs of one backend on one device.
function differences(before, after, { backend, device }) {
  const facts = (run) => {
    const record = run.backends.find((each) => each.name === backend && each.device === device) ?? {};
    return { [backend]: record.version, driver: record.driver, label: run.label, host: run.host };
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

function overviewChart(trends, events, first, onPick) {
  const slowdowns = [];
  const sets = seriesAmong(trends).map((one) => {
    const byRun = new Map();
    for (const trend of one.members) {
      const start = trend.runs.findIndex((run) => run >= first);
      for (let i = start; i >= 0 && i < trend.runs.length; i++) {
        if (!byRun.has(trend.runs[i])) byRun.set(trend.runs[i], []);
        byRun.get(trend.runs[i]).push(trend.us[i] / trend.us[start]);
      }
    }
    const own = new Map(events.filter(([{ trend }]) => seriesOf(trend) === one.key).map((event) => [event[0].run, event]));
    const points = [...byRun].sort((a, b) => a[0] - b[0]).map(([run, ratios]) => {
      const [ratio, event] = [geometricMean(ratios), own.get(run)];
      const describe = () => [
        runName(data.runs[run]),
        one.name,
        `${change(ratio)} over ${counted(ratios.length, "point")}`,
        event && `${counted(event.length, "slowdown")}, up to ${change(event[0].mark.ratio)}`,
      ];
      const point = { x: run, y: 100 * (ratio - 1), describe, trend: event?.[0].trend };
      if (event) slowdowns.push(point);
      return point;
    });
    return dataset(one.name, points, one.colour, { ...lineStyle(points), borderDash: one.dash, pointStyle: one.shape });
  });
  const y = axis("time", { suggestedMin: -3, suggestedMax: 3, ticks: { callback: (value) => `${value > 0 ? "+" : ""}${figure(value)}%` } });
  const pick = (point) => point.trend && onPick(point.trend);
  return chart("Mean time over runs", [...sets, markSet("slowdown", slowdowns)], { x: runAxis(first), y }, { low: true, onPick: pick });
}

function pointChart(trend, first) {
  const marks = new Map(trend.marks.map((mark) => [mark.step, mark]));
  const all = trend.runs.map((run, step) => {
    const mark = marks.get(step);
    const describe = () => [
      runName(data.runs[run]),
      duration(trend.us[step]),
      mark?.refusal && `Not compared: ${mark.refusal}`,
      mark?.ratio && `${mark.slower ? "Slower" : "Faster"}: ${change(mark.ratio)}`,
      ...(mark?.ratio ? differences(data.runs[trend.runs[mark.from]], data.runs[run], trend) : []),
    ];
    return { x: run, y: trend.us[step], mark, describe };
  });
  const points = all.filter((point) => point.x >= first);
  const refused = points.filter((point) => point.mark?.refusal);
  const sets = [
    dataset("median", points, subjectColour(trend.subject), lineStyle(points)),
    markSet("slower", points.filter((point) => point.mark?.slower)),
    markSet("faster", points.filter((point) => point.mark?.slower === false), false),
    dataset(refused.length ? "not compared" : "", refused, "--warn", { pointStyle: "crossRot", pointRadius: 5, order: -1 }),
  ];
  const middle = trend.us.at(-1);
  const y = axis("", { suggestedMin: middle * 0.95, suggestedMax: middle * 1.05, ticks: { callback: duration, maxTicksLimit: 7 } });
  return chart(`Time of ${trend.case} over runs`, sets, { x: runAxis(first), y }, { low: true });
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
    ["Run", ([{ run }]) => day(data.runs[run]), "whole"],
    ["State", state],
    ["Points", (event) => event.length, "number"],
    ["Worst", ([{ mark }]) => el("b.bad", change(mark.ratio)), "number"],
    ["At", ([{ trend }]) => link(trend)],
    ["What changed", (event) => changed(event).map((text) => el("small.whole", text))],
  ];
  return el("div.card.slowdowns", el("h3", "Slowdowns"), table(columns, events, 6));
}

function pointTable(trends, link) {
  const drift = (trend) => trend.us.at(-1) / trend.us[0];
  const columns = [
    ["Point", link],
    ["All runs", sparkline],
    ["Last", (trend) => duration(trend.us.at(-1)), "number"],
    ["Since the first", (trend) => el(drift(trend) > 1 + data.threshold ? "span.bad" : "span", change(drift(trend))), "number"],
  ];
  return table(columns, [...trends].sort((a, b) => drift(b) - drift(a)), 6);
}

function trendsSection({ trends }) {
  const repeated = trends.filter((trend) => trend.us.length > 1);
  if (!repeated.length) return null;
  const events = slowdownEvents(repeated);
  const [overview, detail] = [el("div"), el("div")];
  const earliest = least(repeated.map((trend) => trend.runs[0]));
  let [first, chosen] = [earliest, events[0]?.[0].trend ?? repeated[0]];
  const showPoint = () => {
    const heading = el("h3", caseText(chosen.case), " ", el("span.muted", `${chosen.subject} on ${chosen.device}`));
    detail.replaceChildren(heading, pointChart(chosen, first));
  };
  const choose = (trend) => {
    chosen = trend;
    showPoint();
    detail.scrollIntoView({ block: "center" });
  };
  const showBoth = (start) => {
    first = Number(start);
    overview.replaceChildren(overviewChart(repeated, events, first, choose));
    showPoint();
  };
  showBoth(earliest);
  const link = (trend) => [el("button.plain", { onclick: () => choose(trend) }, caseText(trend.case)), el("small", `${trend.subject} on ${trend.device}`)];
  const newest = Date.parse(data.runs.at(-1).started);
  const spans = [90, 30, 7].map((days) => [data.runs.findIndex((run) => Date.parse(run.started) >= newest - days * 864e5), `Last ${days} days`]);
  const shorter = spans.filter(([start]) => start > earliest && start < data.runs.length - 1);
  const period = shorter.length > 0 && chooser("Period", [[earliest, "All runs"], ...shorter], showBoth);
  return [
    `Each time is put to the gate's test against the one before it. A slowdown is over ${percent(data.threshold)}, and significant.`,
    el("div.card", el("div.controls", el("b", "Change since the first run shown"), el("span.muted", "geometric mean of the points"), period), overview),
    events.length > 0 && slowdownTable(events, link),
    el("div.card.point", detail, pointTable(repeated, link)),
  ];
}
