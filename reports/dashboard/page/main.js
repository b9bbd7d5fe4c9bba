// The filters, the tiles, and the order of the sections.

// A section's function returns its lead sentence and its cards, or null if it has nothing to show.
const SECTIONS = [
  ...(data.asked ? [["compare", "Compare", compareSection]] : []),
  ["gate", "Gate", gateSection],
  ["conformance", "Conformance", conformanceSection],
  ["kernels", "Kernels", kernelsSection],
  ["failures", "Failures", failuresSection],
  ["known", "Known failures", knownSection],
  ...(data.asked ? [] : [["compare", "Compare", compareSection]]),
  ["heat", "Heat map", heatSection],
  ["trends", "Trends", trendsSection],
  ["rooflines", "Rooflines", rooflineSection],
  ["times", "Times", timesSection],
  ["stages", "Stages", stagesSection],
  ["calculated", "Calculated floors", calculatedSection],
  ["runs", "Runs", runsSection],
  ["results", "Results", resultsSection],
];
const controls = new Map();

const tile = (mood, value, name, note) => el("div.tile", name, el(`b.${mood}`, value), el("small", note));

// One for each device, since a mean over different devices says nothing of any.
function rooflineTiles(timed) {
  return byDevice(timed.filter((result) => shareOfRoofline(result.time))).map(([device, own]) => {
    const fastest = [...groupBy(own, (result) => result.case).values()].map(fastestOf);
    const kernels = distinct(own.map((result) => result.subject));
    const whose = kernels.length === 1 ? kernels[0] : `the fastest of ${kernels.length} kernels`;
    const mean = geometricMean(fastest.map((result) => shareOfRoofline(result.time)));
    return tile("", percent(mean), "% of roofline", `${device}: ${whose}, geometric mean of ${counted(fastest.length, "point")}`);
  });
}

function tiles({ results, timed, trends }) {
  if (!data.runs.length) return [];
  const passes = results.filter((result) => result.status === "pass");
  const known = results.filter(isKnown).length;
  const failures = results.filter((result) => result.failure && !isKnown(result));
  const unchecked = results.filter((result) => statusMood(result.status) === "muted");
  const statuses = (group) => tally(group.map((result) => result.status)).join(", ");
  const compared = currentTrends(trends, timed).filter((trend) => trend.baseline);
  const slower = compared.filter((trend) => trend.baseline.slower).length;
  const exact = passes.filter((result) => result.verdict === "bit-exact").length;
  const onGpu = results.some((result) => statusMood(result.status) !== "muted" && devices.get(result.device)?.accelerator);
  const ungated = ungatedRuns().length;
  const red = data.gates.filter((gate) => !gate.passed);
  const worst = red.find((gate) => gate.outcome === "FAILED") ?? red[0] ?? data.gates[0];
  return [
    worst && tile(worst.passed ? "good" : "bad", worst.outcome, "Gate", `${data.gates.length - red.length} of ${counted(data.gates.length, "gate")} passed${ungated ? `; ${counted(ungated, "run")} not gated` : ""}`),
    tile(passes.length ? "good" : "", integers.format(passes.length), "Passed", `${integers.format(exact)} bit-exact${onGpu ? "" : "; no GPU was checked"}`),
    tile(failures.length ? "bad" : "", integers.format(failures.length), "Failed", [failures.some(({ status }) => status !== "fail") && statuses(failures), known > 0 && `besides ${integers.format(known)} known`].filter(Boolean).join("; ")),
    tile("", integers.format(unchecked.length), "Not run", statuses(unchecked)),
    trends.some((trend) => trend.us.length > 1) && tile(slower ? "bad" : "", integers.format(slower), "Slowdowns", `among ${counted(compared.length, "point")} with a baseline`),
    ...rooflineTiles(timed),
  ].filter(Boolean);
}

function goTo(section) {
  document.getElementById(section)?.scrollIntoView();
}

function sectionLink({ id, title }) {
  const onclick = (event) => {
    event.preventDefault();
    remember({ section: id }, true);
    goTo(id);
  };
  return el("a", { href: `#section=${id}`, onclick }, title);
}

function showFilters() {
  for (const [name, control] of controls) {
    // An address may name something that this page's runs no longer have.
    if (control.options && ![...control.options].some(({ value }) => value === chosen(name))) control.append(el("option", { value: chosen(name) }, chosen(name)));
    if (control.value !== chosen(name)) control.value = chosen(name);
    control.classList.toggle("active", Boolean(chosen(name)));
  }
  controls.get("device").hidden = devices.size < 2 && !chosen("device");
  document.getElementById("clear").hidden = !isFiltered();
}

function render() {
  const results = data.results.filter((result) => matches(result));
  // `check` tests more than `bench`, so its failure voids the time of the same case.
  const failed = new Set(data.results.filter((result) => result.failure).map(pointKey));
  const timed = results.filter((result) => result.time && !failed.has(pointKey(result)));
  const view = { results, timed, trends: data.trends.filter((trend) => matches(trend)) };
  const sections = SECTIONS.map(([id, title, build]) => ({ id, title, parts: build(view) })).filter(({ parts }) => parts);
  const nodes = sections.map(({ id, title, parts: [lead, ...cards] }) => el("section", { id }, el("h2", title), el("p", lead), ...cards));
  if (data.results.length && !results.length) nodes.unshift(el("section", el("h2", "No result matches the filters")));
  document.querySelector("main").replaceChildren(...nodes);
  document.querySelector("nav").replaceChildren(...sections.map(sectionLink));
  document.getElementById("tiles").replaceChildren(...tiles(view));
  showFilters();
  dropUnusedCharts();
}

function narrowTo(values, section = "") {
  remember({ ...values, section }, true);
  render();
  goTo(section);
}

function followAddress() {
  readAddress();
  render();
  goTo(chosen("section"));
}

function addFilters() {
  const items = [...data.results, ...data.trends, ...data.earlier];
  const calculated = data.calculated.flatMap(({ device, points }) => points.map(({ scheme }) => ({ scheme, arch: device.arch || device.name })));
  const lists = [
    ["arch", "architectures", [...items.map(archOf), ...calculated.map((point) => point.arch)]],
    ["device", "devices", items.map((item) => item.device)],
    ["backend", "backends", items.map((item) => item.backend)],
    ["scheme", "schemes", [...items, ...calculated].map((item) => item.scheme)],
  ];
  for (const [name, plural, values] of lists) {
    const options = [["", `All ${plural}`], ...sortedNames(values).filter(Boolean).map((value) => [value, value])];
    controls.set(name, dropDown(plural, options, (value) => narrowTo({ [name]: value })));
  }
  let typing = 0;
  const oninput = ({ target }) => {
    clearTimeout(typing);
    remember({ words: target.value });
    typing = setTimeout(render, 150);
  };
  controls.set("words", el("input", { type: "search", placeholder: "Search cases", ariaLabel: "Search cases", oninput }));
  const clear = el("button", { id: "clear", onclick: () => narrowTo(Object.fromEntries(FILTERS.map((name) => [name, ""]))) }, "Clear");
  document.getElementById("filters").append(...controls.values(), clear);
  document.getElementById("toolbar").hidden = false;
}

function period() {
  const [first, last] = [data.runs[0], data.runs.at(-1)];
  if (!last) return [];
  const rest = first === last ? last.host : `the newest of ${counted(data.runs.length, "run")} since ${day(first)}`;
  return [`${moment(last)} UTC · `, ...(last.label ? [commitLink(last.label), " · "] : []), rest];
}

document.getElementById("period").append(...period());
addFilters();
followAddress();
addEventListener("popstate", followAddress);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
