// The search box. A report holds its catalogue and its one part; the site keeps them in files beside it.
const MOST_MATCHES = 12, MOST_ROWS = 300;
const searchBox = document.getElementById("search");
const query = searchBox.querySelector("input"), answer = searchBox.querySelector(".answer");
const loaded = new Map(), arrived = new Map();
const hcmData = (name, packed) => arrived.set(name, packed); // each of those files calls this

// A page that is opened from a folder may run a script there, though it may not fetch.
function fromFile(name) {
  return new Promise((resolve, reject) => {
    const src = `lots/${name}.js?${searchBox.dataset.edition}`;
    document.head.append(element("script", { src, onload: () => resolve(arrived.get(name)), onerror: reject }));
  });
}

function load(name) {
  const inPage = searchBox.dataset[name];
  if (!loaded.has(name)) loaded.set(name, Promise.resolve(inPage ?? fromFile(name)).then(unpack));
  return loaded.get(name);
}

const unpadded = (name) => name.replace(/^0+/, "");

// Each match is a lot, or one wafer of it. A whole name is better than a piece of one.
function matches(catalogue, text) {
  const wanted = text.toLowerCase(), whole = [], wafers = [], pieces = [];
  for (const entry of catalogue.entries) {
    const lot = entry.lot.toLowerCase();
    if (unpadded(lot) === unpadded(wanted)) whole.push({ entry });
    else if (lot.includes(wanted)) pieces.push({ entry });
    const after = wanted.startsWith(lot) && wanted.slice(lot.length).match(/^[\s/]+(.+)/)?.[1];
    for (const wafer of new Set(entry.wafers)) {
      const name = wafer.toLowerCase();
      if (after && unpadded(name) === unpadded(after)) whole.push({ entry, wafer });
      else if (name === wanted) wafers.push({ entry, wafer });
      else if (wanted.length > 3 && name.includes(wanted)) pieces.push({ entry, wafer });
    }
  }
  const spelt = whole.filter((match) => nameOf(match) === text);
  if (whole.length) return spelt.length ? spelt : whole;
  return wafers.length === 1 && wanted.length > 3 ? wafers : [...pieces, ...wafers];
}

const nameOf = ({ entry, wafer }) => (wafer === undefined ? entry.lot : `${entry.lot}/${wafer}`);
const help = (...texts) => element("p", { className: "help" }, texts.filter(Boolean).join(" "));
const lookUp = (name, text = name) => element("button", { className: "link", onclick: () => ask(name) }, text);

function number(value, figures) {
  if (value === null || value === undefined) return "–";
  if (typeof value === "string" || figures.decimals === null) return String(value);
  const digits = { minimumFractionDigits: figures.decimals, maximumFractionDigits: figures.decimals };
  return (value + 0).toLocaleString("en-US", digits);
}

const range = (low, high, figures) => (low === null ? "–" : `${number(low, figures)} to ${number(high, figures)}`);

function spread({ mean, least, most }, row, figures) {
  const hasSites = least.length && mean[row] !== null;
  return [number(mean[row], figures), hasSites && element("small", {}, range(least[row], most[row], figures))];
}

function figureCells(figures, heading, row) {
  return [
    spread(figures.predicted, row, figures),
    range(figures.lower[row], figures.upper[row], figures),
    spread(figures.measured, row, figures),
    heading.specs.length ? figures.risk[row] : "no spec",
  ].map((content) => element("td", { className: "n" }, content));
}

function verdictOf(part, row) {
  return element("span", { className: part.status[row] === "unflagged" ? "" : "tag" }, part.verdict[row]);
}

function figureTable(catalogue, first, last, rows) {
  const headings = [
    element("th", {}, first),
    ["Predicted", catalogue.interval, "Measured", "Risk"].map((text) => element("th", { className: "n" }, text)),
    element("th", {}, last),
  ];
  const head = element("thead", {}, element("tr", {}, ...headings));
  const table = element("table", {}, head, element("tbody", {}, rows));
  requestAnimationFrame(() => fitting(table));
  return element("div", { className: "scroll" }, table);
}

const SITES = "With several sites, the figure is their mean, followed by the lowest and highest; the interval spans all of theirs.";
const RISK = "Risk is the chance of being out of spec.";
const titleOf = (heading) => (heading.unit ? `${heading.name} (${heading.unit})` : heading.name);

function oneWafer(catalogue, part, row) {
  const rows = catalogue.measurements.map((heading, i) => {
    const name = element("td", { className: "id" }, titleOf(heading));
    const spec = element("td", {}, heading.specs.join("; ") || "none");
    return element("tr", {}, name, figureCells(part.figures[i], heading, row), spec);
  });
  return [
    element("p", {}, `Wafer ${part.wafer[row]}: `, verdictOf(part, row), ` · risk ${part.risk[row]}`),
    figureTable(catalogue, "Measurement", "Spec", rows),
    help(RISK, part.figures.some((figures) => figures.sites > 1) && SITES),
  ];
}

function everyWafer(catalogue, part, lot, places) {
  const view = element("div");
  const tabs = catalogue.measurements.map((heading, i) => {
    const sign = lot.flagged_in.includes(heading.name) && element("b", {}, " !");
    return element("button", { onclick: () => choose(i) }, titleOf(heading), sign);
  });

  function choose(i) {
    const heading = catalogue.measurements[i];
    tabs.forEach((tab, j) => (tab.ariaPressed = String(i === j)));
    const rows = places.slice(0, MOST_ROWS).map((row) => {
      const name = element("td", { className: "id" }, lookUp(`${lot.lot}/${part.wafer[row]}`, part.wafer[row]));
      return element("tr", {}, name, figureCells(part.figures[i], heading, row), element("td", {}, verdictOf(part, row)));
    });
    const more = places.length > MOST_ROWS && `These are the first ${MOST_ROWS} wafers; search for any other by its id.`;
    view.replaceChildren(
      help(`Spec: ${heading.specs.join("; ") || "none"}.`, RISK, part.figures[i].sites > 1 && SITES, more),
      figureTable(catalogue, "Wafer", "Verdict", rows),
    );
  }

  choose(Math.max(0, catalogue.measurements.findIndex((heading) => lot.flagged_in.includes(heading.name))));
  return [element("p", { className: "tabs" }, tabs), view];
}

// A lot's id may have been used more than once, and then each use is shown, the newest first.
async function shown(catalogue, { entry, wafer }) {
  const part = await load(entry.part);
  const cards = part.lots.filter((lot) => lot.lot === entry.lot).reverse().map((lot, age) => {
    const places = Array.from({ length: lot.count }, (_, i) => lot.first + i);
    const own = places.filter((row) => wafer === undefined || part.wafer[row] === wafer);
    const standing = age === 0 && entry.standing;
    const { action } = standing || lot.remarks, { note } = lot.remarks;
    const title = element("h3", {}, "Lot ", wafer === undefined ? lot.lot : lookUp(lot.lot), " ");
    title.append(element("span", { className: `action ${action}` }, action === "none" ? "no action" : action ?? "no verdict on record"));
    const about = help(lot.about);
    for (const { text, href } of entry.links) about.append(" · ", href ? element("a", { href }, text) : text);
    const isOne = wafer !== undefined || own.length === 1;
    const body = isOne ? own.flatMap((row) => oneWafer(catalogue, part, row)) : everyWafer(catalogue, part, lot, own);
    return own.length > 0 && element("div", { className: "found" }, title, standing?.note && element("p", {}, standing.note), about, body, note && help(note));
  });
  return cards.filter(Boolean);
}

async function answerTo(text) {
  if (!text) return [];
  const catalogue = await load("catalogue"), found = matches(catalogue, text);
  if (found.length === 1) return shown(catalogue, found[0]);
  if (!found.length) return [element("p", {}, `No lot or wafer “${text}” is here. ${catalogue.elsewhere}`)];
  const more = found.length > MOST_MATCHES && `and ${(found.length - MOST_MATCHES).toLocaleString("en-US")} more`;
  return [element("p", { className: "chips" }, found.slice(0, MOST_MATCHES).map((match) => lookUp(nameOf(match))), more)];
}

async function search() {
  const text = query.value.trim();
  const trouble = "The search could not be loaded. It needs a browser of 2023 or later, and every file of these pages.";
  const content = await answerTo(text).catch(() => [element("p", {}, trouble)]);
  if (text === query.value.trim()) answer.replaceChildren(...content);
}

function ask(name) {
  query.value = name;
  search().then(() => searchBox.scrollIntoView());
}

query.oninput = search;
searchBox.querySelector("label").hidden = false;
for (const cell of document.querySelectorAll("[data-find]")) cell.replaceChildren(lookUp(cell.dataset.find, cell.textContent));
