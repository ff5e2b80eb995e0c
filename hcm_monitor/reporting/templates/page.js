// Sorting, filtering and opening lots. Everything is readable without this.
const collator = new Intl.Collator(undefined, { numeric: true });

function compare(a, b, numeric) {
  if (!numeric) return collator.compare(a, b);
  const [x, y] = [a, b].map((text) => parseFloat(text.replaceAll(",", "")));
  return isNaN(x) || isNaN(y) ? isNaN(y) - isNaN(x) : x - y;
}

function sortable(table) {
  const body = table.tBodies[0], headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, i) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1, numeric = heading.classList.contains("n");
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const text = (row) => row.cells[i].textContent;
      body.append(...[...body.rows].sort((a, b) => sign * compare(text(a), text(b), numeric)));
    };
  });
}

function filterable(table) {
  const rows = [...table.tBodies[0].rows], box = document.createElement("p");
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter" });
  const count = document.createElement("span");
  input.ariaLabel = "Filter the rows of this table";
  input.oninput = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    count.textContent = input.value ? `${shown} of the ${rows.length} rows in this table` : "";
  };
  box.className = "filter";
  box.append(count, input);
  table.parentElement.before(box);
}

for (const table of document.querySelectorAll("table:not(.fixed)")) {
  if (table.tBodies[0].rows.length > 1) sortable(table);
  if (table.tBodies[0].rows.length > (table.matches(".stacked") ? 1 : 10)) filterable(table);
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
