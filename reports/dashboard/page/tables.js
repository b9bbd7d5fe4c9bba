// Tables that sort, and long lists that grow on demand.

const PAGE_ROWS = 12;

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

// Items without a value come last, in either direction.
function sortedBy(items, valueOf, direction) {
  const isBlank = (value) => (typeof value === "number" ? Number.isNaN(value) : !value);
  const compare = (a, b) => {
    if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b);
    return direction * (typeof a === "number" ? a - b : collator.compare(a, b));
  };
  return items.map((item) => [valueOf(item), item]).sort(([a], [b]) => compare(a, b)).map(([, item]) => item);
}

// A column is [heading, its cell's contents for an item, classes, the value to sort by]. That value is the cell's
// text unless given, and null keeps a column from sorting. The order is kept in the address, under `name`.
function table(name, columns, items, first = PAGE_ROWS) {
  const [body, footer] = [el("tbody"), el("div")];
  const titles = columns.map(([heading]) => el("span", [heading].flat()[0]?.cloneNode?.(true) ?? [heading].flat()[0]).textContent);
  const row = (item) => el("tr", columns.map(([, cell, classes = ""]) => el(`td.${classes}`, cell(item))));
  const heads = columns.map(([heading, , classes = "", valueOf], index) => {
    const orders = [titles[index], `-${titles[index]}`, ""];
    const onclick = () => {
      remember({ [`sort.${name}`]: orders[orders.indexOf(chosen(`sort.${name}`)) + 1] ?? orders[0] });
      fill();
    };
    const [title, ...rest] = [heading].flat();
    return el(`th.${classes}`, { scope: "col" }, valueOf === null ? title : el("button.sort", { onclick }, title), rest);
  });
  function fill() {
    const order = chosen(`sort.${name}`);
    const index = columns.findIndex((column, i) => order && column[3] !== null && [titles[i], `-${titles[i]}`].includes(order));
    const rises = order === titles[index];
    heads.forEach((head, i) => (head.ariaSort = i !== index ? null : rises ? "ascending" : "descending"));
    const [, cell, , valueOf = (item) => el("span", cell(item)).textContent] = columns[index] ?? [];
    body.replaceChildren();
    footer.replaceChildren(showInPages(body, index < 0 ? items : sortedBy(items, valueOf, rises ? 1 : -1), row, first));
  }
  fill();
  return [el("div.scroll", el("table", el("thead", el("tr", heads)), body)), footer];
}

// A right-aligned column that sorts by its number.
function numberColumn(heading, valueOf, format = integers.format) {
  const cell = (item) => (Number.isFinite(valueOf(item)) ? format(valueOf(item)) : el("span.muted", "–"));
  return [heading, cell, "number", valueOf];
}
