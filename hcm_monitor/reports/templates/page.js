// Sorting, filtering and fitting tables. All but the views of lots and incidents is readable without scripts.
const FIRST_ROWS = 12; // of a long table, as in style.css
const collator = new Intl.Collator(undefined, { numeric: true });

// Children that are strings become text, never markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child));
  return made;
}

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// By a cell's `data-sort`, or the first number in it. Cells with none come last, whichever way they are sorted.
function value(cell) {
  const text = (cell.dataset.sort ?? cell.textContent).trim().replaceAll(",", "");
  const nudge = { under: 0.999, over: 1.001 }[text.split(" ")[0]] ?? 1;
  return nudge * parseFloat(text.match(/-?\d[\d.e+-]*/));
}

function compare(a, b, numeric, sign) {
  if (!numeric) return sign * collator.compare(a.textContent, b.textContent);
  const x = value(a), y = value(b);
  return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
}

// A heading sorts up, then down, then gives back the first order. A section's title says which holds.
function sortable(table) {
  const body = table.tBodies[0], rows = [...body.rows], headings = [...table.tHead.rows[0].cells];
  const order = table.closest("section")?.querySelector("h2 .order"), firstOrder = order?.textContent;
  const restore = element("button", { className: "restore", hidden: true }, "Restore the order");
  table.parentElement.before(restore);

  function sortBy(heading, direction) {
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    restore.hidden = !direction;
    if (order) order.textContent = direction ? `sorted by “${heading.textContent}”` : firstOrder;
    if (!direction) return body.append(...rows);
    heading.ariaSort = direction;
    const cell = (row) => row.cells[heading.cellIndex];
    const numeric = heading.classList.contains("n"), sign = direction === "ascending" ? 1 : -1;
    body.append(...[...rows].sort((a, b) => compare(cell(a), cell(b), numeric, sign)));
  }

  restore.onclick = () => sortBy();
  for (const heading of headings) {
    const next = () => (heading.ariaSort ? { ascending: "descending" }[heading.ariaSort] : "ascending");
    heading.append(element("button", { onclick: () => sortBy(heading, next()) }, [...heading.childNodes]));
  }
}

// Letters must begin a word, so "flagged" is not found in "unflagged". Digits are found anywhere.
function finder(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(/^[a-z]/i.test(word) ? `(?<![a-z])${literal}` : literal, "i");
}

function filterable(table) {
  const rows = [...table.tBodies[0].rows], count = element("span");
  const input = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows of this table" });
  input.oninput = () => {
    const words = input.value.split(/\s+/).map(finder);
    for (const row of rows) {
      const text = [...row.cells].map((cell) => cell.textContent).join(" ");
      row.hidden = !words.every((word) => word.test(text));
    }
    table.classList.toggle("filtered", Boolean(input.value));
    const shown = rows.filter((row) => !row.hidden).length;
    count.textContent = input.value ? `${shown} of the ${rows.length} rows in this table` : "";
  };
  table.parentElement.before(element("p", { className: "filter" }, count, input));
}

// A table that is too wide for its place is squeezed, or else each row becomes a card: no column is out of sight.
function fitting(table) {
  const box = table.parentElement, headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("tbody tr > *")) {
    cell.dataset.label = headings[cell.cellIndex];
    if (cell.textContent.trim().length > 40) cell.classList.add("prose");
  }
  const overflows = () => box.scrollWidth > box.clientWidth + 1;
  let width = 0;
  const fit = () => {
    if (box.offsetWidth === width) return;
    width = box.offsetWidth;
    table.classList.remove("tight", "cards");
    if (overflows()) table.classList.add("tight");
    if (overflows()) table.classList.replace("tight", "cards");
  };
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(box);
  fit();
}

function shortened(table) {
  const more = element("button", { className: "more" }, `Show all ${table.tBodies[0].rows.length} rows`);
  more.onclick = () => {
    table.classList.remove("shortened");
    table.tBodies[0].rows[FIRST_ROWS].querySelector("a")?.focus();
    more.remove();
  };
  table.classList.add("shortened");
  table.after(more);
}

// Brings to life what is new within `root`.
const enhanced = new WeakSet();
function enhance(root) {
  for (const each of root.querySelectorAll("table, [data-tips]")) {
    if (enhanced.has(each)) continue;
    enhanced.add(each);
    if (each.dataset.tips) withTips(each);
    else withControls(each);
  }
}

function withControls(table) {
  const rows = table.matches(".fixed") ? 0 : table.tBodies[0].rows.length;
  if (rows > FIRST_ROWS) filterable(table);
  if (rows > FIRST_ROWS + 3) shortened(table);
  if (rows > 3) sortable(table);
  fitting(table);
}

const reveal = (hash) => document.getElementById(hash.slice(1))?.closest("details")?.setAttribute("open", "");
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
reveal(location.hash);

let folded = [];
addEventListener("beforeprint", () => {
  folded = document.querySelectorAll("details:not([open])");
  folded.forEach((details) => (details.open = true));
});
addEventListener("afterprint", () => folded.forEach((details) => (details.open = false)));
