// The data, and what every section shares. Text from a run reaches the page through el() alone, as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const devices = new Map(data.devices.map((device) => [device.name, device]));
const filter = { arch: "", backend: "", scheme: "", words: "" };
const PAGE_ROWS = 12;
const COLOURS = 8;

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
const shortCase = (line) => line.replace(/ (data=dense|seed=0|v=1)(?= |$)/g, "");
const caseText = (line) => el("span.case", { title: line }, shortCase(line));
const shareOfFloor = (time) => (time.floor > 0 ? time.floor / time.us : null);
const badge = (mood, text) => el(`span.badge.${mood}`, text);

function statusMood(status) {
  if (status === "pass") return "good";
  return status === "unsupported" || status === "skipped" ? "muted" : "bad";
}

// A backend keeps its colour in every section, under every filter.
const subjectOrder = sortedNames([...data.results.filter((result) => result.time), ...data.trends].map((item) => item.subject));
const palette = (index) => `--series-${index % COLOURS}`;
const subjectColour = (subject) => palette(Math.max(0, subjectOrder.indexOf(subject)));
const swatch = (colour) => el("span.swatch", { style: `background: var(${colour})` });

// With `apart` a filter's name, that one is left out.
function matches(item, apart = "") {
  const fields = { arch: item.arch ?? archOf(item), backend: item.backend, scheme: item.scheme };
  for (const [name, value] of Object.entries(fields)) {
    if (name !== apart && filter[name] && filter[name] !== value) return false;
  }
  if (!filter.words) return true;
  const text = ` ${item.case} ${item.subject ?? ""} ${item.device ?? ""} ${item.status ?? ""} `.toLowerCase();
  // "tokens=1" must not find tokens=128.
  return filter.words.toLowerCase().split(/\s+/).every((word) => text.includes(/=\d+$/.test(word) ? ` ${word} ` : word));
}

function meter(share, colour) {
  if (share === null) return el("span.muted", "no floor");
  const bar = el("i", { style: `width: ${Math.min(100, 100 * share)}%; background: var(${colour})` });
  return el("div.meter", el("span", percent(share)), el("div.track", bar));
}

// Builds only the items that are on show, and returns the button that shows more.
function showInPages(container, items, build, first = PAGE_ROWS) {
  let shown = 0;
  const button = el("button.more", { onclick: () => show(Math.max(50, shown)) });
  function show(count) {
    container.append(...items.slice(shown, shown + count).map((item, i) => build(item, shown + i)));
    shown += count;
    button.hidden = shown >= items.length;
    button.textContent = `Show more (${integers.format(items.length - shown)} left)`;
  }
  show(items.length <= first + 3 ? items.length : first);
  return button;
}

// A column is [heading, its cell's contents for an item, classes].
function table(columns, items, first = PAGE_ROWS) {
  const body = el("tbody");
  const row = (item) => el("tr", columns.map(([, cell, classes = ""]) => el(`td.${classes}`, cell(item))));
  const more = showInPages(body, items, row, first);
  const head = el("thead", el("tr", columns.map(([heading, , classes = ""]) => el(`th.${classes}`, heading))));
  return [el("div.scroll", el("table", head, body)), more];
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

function chooser(label, options, onchange) {
  const items = options.map(([value, text]) => el("option", { value }, text));
  return el("select", { ariaLabel: label, onchange: (event) => onchange(event.target.value) }, items);
}
