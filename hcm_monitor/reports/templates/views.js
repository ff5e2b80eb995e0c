// The search, and the views of lots and incidents. Each has an address, such as #lot=L1&wafer=03.
// A report holds its catalogue and its one part; the site keeps them in files beside it.
const MOST_MATCHES = 30, MOST_ROWS = 300;
const searchBox = document.getElementById("search"), query = searchBox.querySelector("input");
const view = document.getElementById("view"), rest = document.getElementById("page");
const pageTitle = document.title, loaded = new Map(), arrived = new Map();
const hcmData = (name, packed) => arrived.set(name, packed); // each of those files calls this

// A page that is opened from a folder may run a script there, though it may not fetch.
function fromFile(name) {
  return new Promise((resolve, reject) => {
    const src = `lots/${name}.js?${searchBox.dataset.edition}`;
    document.head.append(element("script", { src, onload: () => resolve(arrived.get(name)), onerror: reject }));
  });
}

function load(name) {
  if (searchBox.dataset.part && name !== "catalogue") name = "part";
  const inPage = searchBox.dataset[name];
  if (!loaded.has(name)) loaded.set(name, Promise.resolve(inPage ?? fromFile(name)).then(unpack));
  return loaded.get(name);
}

const address = (parts) => `#${new URLSearchParams(parts)}`;
const help = (...texts) => element("p", { className: "help" }, texts.filter(Boolean).join(" "));
const link = (href, ...content) => element("a", { href }, ...content);
const plain = (name) => name.toLowerCase().replace(/^0+/, "");

// The search

// Whole names come before pieces of names, and the newest lots first.
function matches(catalogue, text) {
  const wanted = text.toLowerCase(), whole = [], pieces = [];
  const has = (name) => name.toLowerCase().includes(wanted);
  for (const [lot, , wafers, places] of catalogue.lots) {
    const match = (list, name, more) => list.push({ name, href: address({ lot, ...more }), action: catalogue.actions[lot] });
    const after = wanted.startsWith(lot.toLowerCase()) && wanted.slice(lot.length).match(/^[\s/]+(.+)/)?.[1];
    if (plain(lot) === plain(text)) match(whole, lot);
    else if (has(lot)) match(pieces, lot);
    else if (places.some(has)) match(pieces, `${lot}, on ${places.find(has)}`);
    for (const wafer of new Set(wafers)) {
      const isNamed = after ? plain(wafer) === plain(after) : wanted.length > 3 && wafer.toLowerCase() === wanted;
      if (isNamed || (wanted.length > 3 ? has(wafer) : plain(wafer) === plain(text))) {
        match(isNamed ? whole : pieces, `${lot}/${wafer}`, { wafer });
      }
    }
  }
  const pages = Object.entries(catalogue.pages).map(([name, href]) => ({ name, href }));
  const spelt = [...whole, ...pages].filter(({ name }) => name.split(": ")[0] === text);
  if (spelt.length || whole.length) return spelt.length ? spelt : whole;
  return [...pages.filter(({ name }) => has(name)), ...pieces];
}

function listOf(catalogue, text) {
  const found = matches(catalogue, text);
  if (!found.length) return [element("p", {}, `Nothing named “${text}” is here. ${catalogue.elsewhere}`)];
  const items = found.slice(0, MOST_MATCHES).map(({ name, href, action }) => {
    const tag = typeof action === "string" && element("span", { className: `action ${action}` }, action);
    return element("li", {}, link(href, name), " ", tag);
  });
  const more = found.length > MOST_MATCHES && `These are the first ${MOST_MATCHES} of ${found.length}.`;
  return [element("ul", { className: "matches" }, items), help(more)];
}

// A lot's wafers

function number(value, decimals) {
  if (value === null || value === undefined) return "–";
  if (typeof value === "string" || decimals === null) return String(value);
  return (value + 0).toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

// Draws a wafer's range, prediction and result against the limits, on one scale for the lot.
function ruler(figures) {
  const kinds = ["lower", "upper", "measured", "measuredLow", "measuredHigh"];
  const values = [...kinds.flatMap((kind) => figures[kind] ?? []), ...figures.limits].filter(Number.isFinite);
  const least = Math.min(...values), width = Math.max(...values) - least || 1;
  const mark = (className, low, high = low) => {
    const style = `left:${(100 * (low - least)) / width}%;width:${(100 * (high - low)) / width}%`;
    return Number.isFinite(low) && element("i", { className, style });
  };
  return (at) => {
    const ends = (kind) => [at(`${kind}Low`) ?? at(kind), at(`${kind}High`) ?? at(kind)];
    const marks = [mark("interval", at("lower"), at("upper")), mark("predicted", ...ends("predicted"))];
    marks.push(...figures.limits.map((limit) => mark("spec", limit)), ...ends("measured").map((end) => mark("measured", end)));
    return element("span", { className: "ruler" }, marks);
  };
}

function waferTable(catalogue, lot, place, chosen) {
  const { name, specs, decimals } = catalogue.measurements[place], figures = lot.figures[place];
  const drawn = ruler(figures);
  const order = lot.wafer.map((_, row) => row);
  const urgency = (row) => 2 * (lot.wafer[row] === chosen) + (order.length > MOST_ROWS && lot.status[row] !== "unflagged");
  const rows = order.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, MOST_ROWS).map((row) => {
    const at = (kind) => figures[kind]?.[row] ?? null;
    const range = (low, high) => (at(low) === null ? "" : `${number(at(low), decimals)} to ${number(at(high), decimals)}`);
    const value = (kind) => [number(at(kind), decimals), element("small", {}, range(`${kind}Low`, `${kind}High`))];
    const numbers = [value("predicted"), number(at("u"), decimals), range("lower", "upper"), value("measured"), specs.length ? at("risk") : "no spec"];
    const wafer = lot.wafer[row], [worst, ...others] = lot.verdict[row].split("; ");
    const more = others.length > 0 && link(address({ lot: lot.lot, wafer }), `and ${others.length} more`);
    return element(
      "tr",
      { className: wafer === chosen ? "chosen" : "" },
      element("td", { className: "id" }, wafer),
      element("td", {}, figures.lower && drawn(at)),
      numbers.map((content) => element("td", { className: "n" }, content)),
      element("td", { className: lot.status[row] }, wafer === chosen ? lot.verdict[row] : [worst, " ", more]),
    );
  });
  const headings = ["Predicted", "u", catalogue.interval, "Measured", `Risk in ${name}`].map((text) => element("th", { className: "n" }, text));
  const head = element("tr", {}, element("th", {}, "Wafer"), element("th"), headings, element("th", {}, "Verdict"));
  const table = element("table", { className: "fixed" }, element("thead", {}, head), element("tbody", {}, rows));
  const key = help(
    `Spec: ${specs.join("; ") || "none"}. u is the error that the model expects of its own prediction. Risk is the chance of being out of spec.`,
    figures.lower && "The bar is the range, blue the prediction, black the result, and red the spec.",
    figures.predictedLow && "Each figure is the mean of the sites, with the lowest and highest below it.",
    order.length > MOST_ROWS && `These are ${MOST_ROWS} of the wafers, the flagged ones first. Search for any other by its id.`,
  );
  return [element("h3", {}, `Each wafer's ${name}`), key, element("div", { className: "scroll" }, table)];
}

// It opens on the measurement with the worst finding.
function lotView(catalogue, lot, wafer) {
  const article = element("article", { innerHTML: lot.html }); // our template has escaped users' text
  const names = catalogue.measurements.map(({ name }) => name);
  const tabs = [...new Set([...lot.flagged, ...names])].map((name) => {
    const { unit } = catalogue.measurements[names.indexOf(name)];
    const sign = lot.flagged.includes(name) && element("b", {}, " !");
    return element("button", { value: name, onclick: () => choose(name) }, unit ? `${name} (${unit})` : name, sign);
  });

  function choose(name) {
    for (const tab of tabs) tab.ariaPressed = String(tab.value === name);
    for (const reasons of article.querySelectorAll("[data-of]")) reasons.hidden = reasons.dataset.of !== name;
    article.querySelector(".wafers").replaceChildren(...waferTable(catalogue, lot, names.indexOf(name), wafer));
    enhance(article);
  }

  for (const jump of article.querySelectorAll("[data-jump]")) {
    const place = article.querySelector(jump.dataset.jump);
    jump.hidden = !place;
    jump.onclick = () => place.scrollIntoView();
  }
  if (lot.wafer) {
    article.querySelector(".tabs").append(...tabs);
    choose(tabs[0].value);
  }
  return article;
}

// Addresses

async function contentAt(wanted) {
  const catalogue = await load("catalogue"), lot = wanted.get("lot"), incident = wanted.get("incident");
  if (wanted.has("find")) return listOf(catalogue, wanted.get("find"));
  if (Object.values(catalogue.pages).includes(address({ incident }))) {
    return [element("article", { innerHTML: (await load(incident)).incidents[incident] })];
  }
  const part = catalogue.lots.find(([name]) => name === lot)?.[1];
  if (!part) return [element("p", {}, `“${lot ?? incident}” is not here. ${catalogue.elsewhere}`)];
  const articles = (await load(part)).lots[lot].map((each) => lotView(catalogue, each, wanted.get("wafer")));
  for (const night of articles.flatMap((article) => [...article.querySelectorAll("[data-run]")])) {
    const { run } = night.dataset;
    const report = catalogue.reports[run] ?? document.querySelector(`[data-night="${run}"]`)?.getAttribute("href");
    if (report) night.href = report + address({ lot });
  }
  return articles;
}

let opener = null; // the link that led from the page to a view, and gets the focus back

async function showAddress() {
  const hash = location.hash, wanted = new URLSearchParams(hash.slice(1));
  const isView = ["lot", "incident", "find"].some((key) => wanted.has(key));
  const trouble = "This could not be loaded. It needs a browser of 2023 or later, and every file of these pages.";
  const content = isView ? await contentAt(wanted).catch(() => [element("p", {}, trouble)]) : [];
  if (hash !== location.hash) return;
  const isTyping = document.activeElement === query, wasView = rest.hidden;
  if (!isTyping) query.value = history.state?.typed ?? wanted.get("find") ?? "";
  if (!wasView) opener = document.activeElement;
  rest.hidden = isView;
  view.replaceChildren(...(isView ? [element("p", { className: "back" }, link("#", "← Back to the page")), ...content] : []));
  enhance(view);
  const heading = view.querySelector("h2");
  document.title = heading ? `${heading.textContent} · ${pageTitle}` : pageTitle;
  if (isTyping) return;
  if (isView) {
    heading?.focus({ preventScroll: true });
    (view.querySelector(".chosen") ?? view).scrollIntoView();
  } else if (wasView) {
    const section = document.getElementById(hash.slice(1));
    section ? section.scrollIntoView() : opener?.focus();
  }
}

// What is typed gets an address too, so that Back brings it again. A single match opens at once.
query.oninput = async () => {
  const typed = query.value, text = typed.trim();
  const found = text ? matches(await load("catalogue"), text) : [];
  if (typed !== query.value) return;
  const isOneView = found.length === 1 && found[0].href.startsWith("#");
  const next = isOneView ? found[0].href : text ? address({ find: text }) : "#";
  history[history.state ? "replaceState" : "pushState"]({ typed }, "", next);
  showAddress();
};
query.onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  view.querySelector("h2, .matches a")?.focus();
};
searchBox.querySelector("label").hidden = false;
addEventListener("popstate", () => {
  query.blur();
  showAddress();
});
showAddress();
