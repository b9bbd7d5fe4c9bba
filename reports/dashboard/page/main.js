// The filters, the tiles, and the order of the sections.

// A section's function returns its lead sentence and its cards, or null if it has nothing to show.
const SECTIONS = [
  ["conformance", "Conformance", conformanceSection],
  ["kernels", "Kernels", kernelsSection],
  ["failures", "Failures", failuresSection],
  ["trends", "Trends", trendsSection],
  ["rooflines", "Rooflines", rooflineSection],
  ["times", "Times", timesSection],
  ["stages", "Stages", stagesSection],
  ["calculated", "Calculated floors", calculatedSection],
  ["runs", "Runs", runsSection],
  ["results", "Results", resultsSection],
];
const controls = new Map();

function tiles({ results, timed, trends }) {
  if (!data.runs.length) return [];
  const tile = (mood, value, name, note) => el("div.tile", name, el(`b.${mood}`, value), el("small", note));
  const passes = results.filter((result) => result.status === "pass");
  const failures = results.filter((result) => result.failure);
  const unchecked = results.filter((result) => statusMood(result.status) === "muted");
  const statuses = (group) => tally(group.map((result) => result.status)).join(", ");
  const shares = timed.map((result) => shareOfFloor(result.time)).filter(Boolean);
  const slower = newSlowdowns(trends, timed).length;
  const exact = passes.filter((result) => result.verdict === "bit-exact").length;
  const onGpu = [...passes, ...failures].some((result) => devices.get(result.device)?.accelerator);
  return [
    tile(passes.length ? "good" : "", integers.format(passes.length), "Passed", `${integers.format(exact)} bit-exact${onGpu ? "" : "; no GPU was checked"}`),
    tile(failures.length ? "bad" : "", integers.format(failures.length), "Failed", statuses(failures)),
    tile("", integers.format(unchecked.length), "Not run", statuses(unchecked)),
    trends.some((trend) => trend.us.length > 1) && tile(slower ? "bad" : "", integers.format(slower), "New slowdowns", `among ${counted(timed.length, "point")}`),
    shares.length > 0 && tile("", percent(geometricMean(shares)), "Of the floor", `geometric mean of ${counted(shares.length, "point")}`),
  ].filter(Boolean);
}

function render() {
  const results = data.results.filter((result) => matches(result));
  const view = { results, timed: results.filter((result) => result.time), trends: data.trends.filter((trend) => matches(trend)) };
  const sections = SECTIONS.map(([id, title, build]) => ({ id, title, parts: build(view) })).filter(({ parts }) => parts);
  const nodes = sections.map(({ id, title, parts: [lead, ...cards] }) => el("section", { id }, el("h2", title), el("p", lead), ...cards));
  if (data.results.length && !results.length) nodes.unshift(el("section", el("h2", "No result matches the filters")));
  document.querySelector("main").replaceChildren(...nodes);
  document.querySelector("nav").replaceChildren(...sections.map(({ id, title }) => el("a", { href: `#${id}` }, title)));
  document.getElementById("tiles").replaceChildren(...tiles(view));
  for (const [name, control] of controls) control.classList.toggle("active", Boolean(filter[name]));
  document.getElementById("clear").hidden = !Object.values(filter).some(Boolean);
  dropUnusedCharts();
}

function narrowTo(values, section) {
  Object.assign(filter, values);
  for (const [name, control] of controls) control.value = filter[name];
  render();
  if (section) document.getElementById(section)?.scrollIntoView();
}

function addFilters() {
  const items = [...data.results, ...data.trends, ...data.earlier];
  const calculated = data.calculated.flatMap(({ device, points }) => points.map(({ scheme }) => ({ scheme, arch: device.arch || device.name })));
  const choices = [
    ["arch", "architectures", [...items.map(archOf), ...calculated.map((point) => point.arch)]],
    ["backend", "backends", items.map((item) => item.backend)],
    ["scheme", "schemes", [...items, ...calculated].map((item) => item.scheme)],
  ];
  for (const [name, plural, values] of choices) {
    const options = [["", `All ${plural}`], ...sortedNames(values).filter(Boolean).map((value) => [value, value])];
    controls.set(name, chooser(plural, options, (value) => narrowTo({ [name]: value })));
  }
  let typing = 0;
  const oninput = ({ target }) => {
    clearTimeout(typing);
    filter.words = target.value;
    typing = setTimeout(render, 150);
  };
  controls.set("words", el("input", { type: "search", placeholder: "Search cases", ariaLabel: "Search cases", oninput }));
  const clear = el("button", { id: "clear", onclick: () => narrowTo({ arch: "", backend: "", scheme: "", words: "" }) }, "Clear");
  document.getElementById("filters").append(...controls.values(), clear);
  document.getElementById("toolbar").hidden = false;
}

function period() {
  const [first, last] = [data.runs[0], data.runs.at(-1)];
  if (!last) return "";
  const name = `${moment(last)} UTC${last.label ? ` · ${last.label}` : ""}`;
  return first === last ? `${name} · ${last.host}` : `${name} · the newest of ${counted(data.runs.length, "run")} since ${day(first)}`;
}

document.getElementById("period").textContent = period();
addFilters();
render();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
