// The matrix of backends, schemes and architectures.

function tally(values) {
  const groups = [...groupBy(values, (value) => value)].sort((a, b) => b[1].length - a[1].length);
  return groups.map(([value, group]) => `${integers.format(group.length)} ${value}`);
}

function conformanceCell(results) {
  if (!results) return el("span.cell", { title: "No result" }, "·");
  const passes = results.filter((result) => result.status === "pass");
  const failed = results.filter((result) => result.failure).length;
  const known = results.filter(isKnown).length;
  const unchecked = results.length - passes.length - failed;
  const verdicts = passes.map((result) => result.verdict ?? "pass");
  const others = tally(results.filter((result) => result.status !== "pass").map((result) => result.status));
  let [mood, count, detail] = ["muted", "–", others.join(", ")];
  if (failed) {
    [mood, count, detail] = [known < failed ? "bad" : "warn", `✕ ${integers.format(failed)}`, `of ${integers.format(failed + passes.length)}`];
    if (known) detail += ` · ${integers.format(known)} known`;
  } else if (passes.length) {
    // A cell is as strong as its weakest verdict.
    const weakest = ["property", "bounded", "valid-set", "probe", "lattice", "bit-exact", "pass"].find((name) => verdicts.includes(name));
    const all = verdicts.every((name) => name === weakest);
    detail = all ? weakest : `${integers.format(verdicts.filter((name) => name === weakest).length)} ${weakest}`;
    [mood, count] = ["good", `✓ ${integers.format(passes.length)}`];
  }
  if (unchecked && mood !== "muted") detail += ` · ${integers.format(unchecked)} not run`;
  const { backend, scheme } = results[0];
  const onclick = () => narrowTo({ arch: archOf(results[0]), backend, scheme }, known < failed ? "failures" : known ? "known" : "results");
  const title = [...tally(verdicts), ...others].join("\n");
  return el(`button.cell.${mood}`, { title, onclick }, el("b", count), el("small", detail));
}

function conformanceSection({ results }) {
  if (!results.length) return null;
  const byArch = groupBy(results, archOf);
  const newestDay = day(data.runs.at(-1));
  const columns = [];
  const archHeads = sortedNames(byArch.keys()).map((arch) => {
    const byBackend = groupBy(byArch.get(arch), (result) => result.backend);
    for (const backend of sortedNames(byBackend.keys())) {
      const own = byBackend.get(backend);
      const asOf = day(data.runs[most(own.map((result) => result.run))]);
      columns.push({ backend, asOf, cells: groupBy(own, (result) => result.scheme) });
    }
    const names = sortedNames(byArch.get(arch).map((result) => result.device)).filter((name) => name !== arch);
    return el("th.arch", { colSpan: byBackend.size }, arch, el("small", names.join(", ")));
  });
  const backendHeads = columns.map(({ backend, asOf }) => el("th", backend, asOf !== newestDay && el("small", `as of ${asOf}`)));
  // Ops without a scheme, such as "(route)", come last.
  const schemes = sortedNames(results.map((result) => result.scheme)).sort((a, b) => a.startsWith("(") - b.startsWith("("));
  const rows = schemes.map((scheme) =>
    el("tr", el("th", { scope: "row" }, scheme), columns.map(({ cells }) => el("td", conformanceCell(cells.get(scheme))))),
  );
  const head = el("thead", el("tr", el("td"), archHeads), el("tr", el("td"), backendHeads));
  return [
    "A cell counts the cases that passed, and names the weakest verdict among them. Select one to see its results.",
    el("div.card", el("div.scroll", el("table.matrix", head, el("tbody", rows)))),
  ];
}
