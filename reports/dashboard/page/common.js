// The data, and what every section shares. Text from a run reaches the page through el() alone, as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const devices = new Map(data.devices.map((device) => [device.name, device]));
const COLOURS = 12;

// `tag` may carry classes, as "td.number". A plain object as the first child sets properties.
function el(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  for (const child of children.flat(2)) if (child || child === 0) node.append(child);
  return node;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

const collator = new Intl.Collator("en", { numeric: true });
const distinct = (items) => [...new Set(items)];
const sortedNames = (items) => distinct(items).sort(collator.compare);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const geometricMean = (values) => Math.exp(sum(values.map(Math.log)) / values.length);

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const integers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const figure = (value) => (value >= 1000 ? integers : digits).format(value);
const counted = (count, noun) => `${integers.format(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${share < 0.01 ? (100 * share).toPrecision(1) : (100 * share).toFixed(0)}%`;
const change = (ratio) => `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;

function duration(us) {
  if (us >= 1e6) return `${figure(us / 1e6)} s`;
  return us >= 1000 ? `${figure(us / 1000)} ms` : `${figure(us)} µs`;
}

const day = (run) => run.started.slice(0, 10) || "undated";
const moment = (run) => run.started.slice(0, 16).replace("T", " ") || "undated";
const runName = (run) => [moment(run), run.label].filter(Boolean).join(" · ");
const archOf = (item) => devices.get(item.device)?.arch || item.device;
const seriesOf = (item) => JSON.stringify([item.subject, item.device]);
const pointKey = (item) => JSON.stringify([item.case, item.subject, item.device]);
const shortCase = (line) => line.replace(/ (data=dense|seed=0|v=1)(?= |$)/g, "");
const caseText = (line) => el("span.case", { title: line }, shortCase(line));
const shareOfRoofline = (time) => (time.floor > 0 ? time.floor / time.us : null);
const badge = (mood, text) => el(`span.badge.${mood}`, text);

// Accelerators come first.
function deviceOrder(a, b) {
  const isGpu = (name) => Boolean(devices.get(name)?.accelerator);
  return isGpu(b) - isGpu(a) || collator.compare(a, b);
}

const byDevice = (items) => [...groupBy(items, (item) => item.device)].sort(([a], [b]) => deviceOrder(a, b));
const fastestOf = (results) => results.reduce((best, result) => (result.time.us < best.time.us ? result : best));
const isKnown = (result) => result.failure?.known !== undefined;

// Only a hash or a version's tag, as `git describe` gives them, becomes a link. Any other label stays text.
function commitLink(label) {
  const [, name] = /^(?:[\w./-]+-\d+-g(?=[0-9a-f]{7}))?([0-9a-f]{7,64}|v?\d+(?:\.\d+)+)(?:-dirty)?$/.exec(label) ?? [];
  if (!name || !data.commitUrl) return el("span.commit", label);
  return el("a.commit", { href: data.commitUrl + name, rel: "noreferrer" }, shortLabel(label));
}

const shortLabel = (label) => label.replace(/^([0-9a-f]{10})[0-9a-f]{22,}/, "$1");
const commitOf = (run) => (run.label ? commitLink(run.label) : moment(run));

function statusMood(status) {
  if (status === "pass") return "good";
  return status === "unsupported" || status === "skipped" ? "muted" : "bad";
}

// A backend keeps its colour in every section, under every filter.
const subjectOrder = sortedNames([...data.results.filter((result) => result.time), ...data.trends].map((item) => item.subject));
const palette = (index) => `--series-${index % COLOURS}`;
const subjectColour = (subject) => palette(Math.max(0, subjectOrder.indexOf(subject)));
const swatch = (colour) => el("span.swatch", { style: `background: var(${colour})` });

function meter(share, colour) {
  if (share === null) return el("span.muted", "no floor");
  const bar = el("i", { style: `width: ${Math.min(100, 100 * share)}%; background: var(${colour})` });
  return el("div.meter", el("span", percent(share)), el("div.track", bar));
}

// Its contents are built when it is first opened.
function folded(tag, summary, build, open = false) {
  const details = el(tag, el("summary", summary));
  const fill = () => details.children.length === 1 && details.append(el("div", build()));
  details.addEventListener("toggle", fill);
  details.open = open;
  if (open) fill();
  return details;
}
