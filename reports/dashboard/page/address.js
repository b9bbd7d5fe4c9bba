// What the reader has chosen. It lives in the address, after the "#", so a link shows the same view.

const FILTERS = ["arch", "device", "backend", "scheme", "words"];
let choices = new URLSearchParams();

const chosen = (name) => choices.get(name) ?? "";
const isFiltered = () => FILTERS.some(chosen);

function readAddress() {
  choices = new URLSearchParams([...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value));
}

// With `step`, the browser's Back button undoes it.
function remember(values, step = false) {
  for (const [name, value] of Object.entries(values)) {
    if (value) choices.set(name, value);
    else choices.delete(name);
  }
  try {
    history[step ? "pushState" : "replaceState"](null, "", `#${choices}`);
  } catch {
    // A viewer that shows the page in a sandbox may forbid this. The choice holds all the same.
  }
}

function dropDown(label, options, onchange) {
  const items = options.map(([value, text]) => el("option", { value }, text));
  return el("select", { ariaLabel: label, onchange: (event) => onchange(event.target.value) }, items);
}

// A list whose choice is kept under `name`. It calls `show` with that choice now, and on each change.
function chooser(name, label, options, show) {
  const list = dropDown(label, options, (value) => {
    remember({ [name]: value });
    show(value);
  });
  list.value = (options.find(([value]) => value === chosen(name)) ?? options[0])[0];
  list.hidden = options.length < 2;
  show(list.value);
  return list;
}

// With `apart` a filter's name, that one is left out.
function matches(item, apart = "") {
  const fields = { arch: item.arch ?? archOf(item), device: item.device, backend: item.backend, scheme: item.scheme };
  for (const [name, value] of Object.entries(fields)) {
    if (name !== apart && chosen(name) && chosen(name) !== value) return false;
  }
  if (!chosen("words")) return true;
  const text = ` ${item.case} ${item.subject ?? ""} ${item.device ?? ""} ${item.status ?? ""} `.toLowerCase();
  // "tokens=1" must not find tokens=128.
  return chosen("words").toLowerCase().split(/\s+/).every((word) => text.includes(/=\d+$/.test(word) ? ` ${word} ` : word));
}
