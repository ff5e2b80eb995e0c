// Puts buttons, and a box for the reason, where a view has commands to copy. It uses page.js's `element`.
const api = new URL("api/", document.currentScript.src);
api.username = api.password = "";

async function ask(path, body) {
  const posting = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const answer = await fetch(new URL(path, api), posting).catch(() => {
    throw new Error("The server did not answer. Load this page again, to see whether it was recorded.");
  });
  const content = await answer.json().catch(() => ({ detail: `The server answered ${answer.status}.` }));
  if (!answer.ok) throw new Error(content.detail);
  return content;
}

// `send` takes the verb and the reason. Once it has succeeded, the page is loaded again with the new state.
function withButtons(box, label, send, ...choices) {
  const note = element("input", { required: true, maxLength: 2000, placeholder: "It goes on record with your name" });
  const trouble = element("p", { className: "warning", role: "alert" });
  const buttons = [...box.querySelectorAll("[data-verb]")].map(({ dataset: { verb } }) => {
    return element("button", { onclick: () => decide(verb) }, label(verb));
  });
  const fields = element("fieldset", {}, choices, element("label", {}, "Reason", note), buttons);

  async function decide(verb) {
    note.value = note.value.trim();
    if (!note.reportValidity()) return;
    fields.disabled = true;
    try {
      await send(verb, note.value);
      trouble.textContent = "Recorded. The page is being renewed.";
      location.reload();
    } catch (error) {
      trouble.textContent = error.message;
      fields.disabled = false;
      note.focus();
    }
  }

  box.replaceChildren(fields, trouble);
}

function ofLot(box) {
  const { lot, why } = JSON.parse(box.dataset.lot), path = `lots/${encodeURIComponent(lot)}`;
  const wafers = new Set([...box.closest("article").querySelectorAll(".wafers td.id")].map((cell) => cell.textContent));
  const options = [...wafers].map((wafer) => new Option(`wafer ${wafer}`, wafer));
  const which = element("select", {}, new Option("the whole lot", ""), options);

  async function send(verb, note) {
    // A release covers all that is on record, so it must not rest on a page that is out of date.
    const { version, why: now } = await ask(path);
    if (verb !== "hold" && now !== why) {
      throw new Error("This lot has changed since this page was made. Nothing was recorded. Load the overview again.");
    }
    if (verb === "scrap" && !which.value && !confirm(`Scrap every wafer of lot ${lot}?`)) throw new Error("Nothing was recorded.");
    await ask(`${path}${which.value && encodeURIComponent(`/${which.value}`)}/${verb}`, { note, version });
  }

  withButtons(box, (verb) => verb[0].toUpperCase() + verb.slice(1), send, element("label", {}, "For", which));
}

function ofIncident(box) {
  const send = (as, note) => ask(`incidents/${box.dataset.incident}/ack`, { as, note });
  withButtons(box, (verb) => `It is ${verb}`, send);
}

function addButtons() {
  for (const box of document.querySelectorAll("[data-lot]:has([data-verb])")) ofLot(box);
  for (const box of document.querySelectorAll("[data-incident]:has([data-verb])")) ofIncident(box);
}

const style = `
fieldset { display: flex; flex-wrap: wrap; align-items: end; gap: 8px; min-width: 0; margin: 0; padding: 0; border: 0; }
fieldset label { display: grid; color: var(--soft); font-size: 13px; }
fieldset label:has(input) { flex: 1 1 240px; }
fieldset :is(input, select, button) { min-width: 0; height: 38px; padding: 0 12px; border: 1px solid var(--soft); border-radius: 6px; background: #fff; color: var(--ink); font: inherit; font-size: 15px; }
fieldset button { font-weight: 600; cursor: pointer; }
fieldset:disabled { opacity: .5; }`;
document.head.append(element("style", {}, style));
new MutationObserver(addButtons).observe(document.getElementById("view") ?? document.body, { childList: true });
addButtons();
