// A point's values, under the pointer or by the arrow keys. The points are read back from the paths.
const NEAR = 30; // pixels
const tip = element("div", { className: "tip", role: "status", hidden: true });
const spot = element("div", { className: "spot", hidden: true });
document.body.append(spot, tip);

async function pointsOf(plot) {
  const texts = await unpack(plot.dataset.tips);
  const points = [...plot.querySelectorAll("path.told")].flatMap((path, i) => {
    const places = [...path.getAttribute("d").matchAll(/[ML](-?\d+) (-?\d+)(?:V(-?[\d.]+))?/g)];
    return places.map(([, x, y, end], j) => {
      const [text, length = 0] = [texts[i][j]].flat(); // a map's sites have no lot
      const lot = [...text.slice("lot ".length)].slice(0, length).join("");
      return { path, x: +x, y: +y, end: +(end ?? y), text, lot };
    });
  });
  return points.sort((a, b) => a.x - b.x);
}

// Where a point is in the window. Of an upright stroke, the part nearest to the height `y`.
function placed(point, y, matrix = point.path.getScreenCTM()) {
  const [one, other] = [point.y, point.end].map((end) => matrix.d * end + matrix.f);
  const height = Math.min(Math.max(y ?? (one + other) / 2, Math.min(one, other)), Math.max(one, other));
  return { x: matrix.a * point.x + matrix.e, y: height };
}

function showTip(point, y) {
  tip.hidden = spot.hidden = !point;
  if (!point) return;
  const at = placed(point, y);
  tip.textContent = point.text + (leadsToLot(point) ? "\nClick, tap again or press Enter to open the lot" : "");
  tip.style.left = 0;
  const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
  tip.style.left = `${scrollX + Math.max(4, Math.min(at.x - tip.offsetWidth / 2, room))}px`;
  tip.style.top = `${scrollY + at.y - tip.offsetHeight - 12}px`;
  spot.style.left = `${scrollX + at.x}px`;
  spot.style.top = `${scrollY + at.y}px`;
}

function nearest(points, event) {
  const matrix = points[0]?.path.getScreenCTM();
  let best = null, least = NEAR;
  for (const point of points) {
    const at = placed(point, event.clientY, matrix);
    // A stroke is easy to hit, and must not hide the dots on it.
    const distance = Math.hypot(at.x - event.clientX, at.y - event.clientY) + Math.min(6, Math.abs(point.end - point.y) / 50);
    if (distance <= least) [best, least] = [point, distance];
  }
  return best;
}

// A page that has no views, such as a model's card, leads nowhere.
const leadsToLot = (point) => point?.lot && document.getElementById("view");

function openLot(point) {
  if (!leadsToLot(point)) return;
  showTip(null);
  location.hash = new URLSearchParams({ lot: point.lot });
}

function withTips(plot) {
  let read, tapped, place = 0;
  const points = () => (read ??= pointsOf(plot));
  plot.tabIndex = 0;
  plot.role = "group";
  plot.ariaLabel = "The arrow keys go from point to point.";
  plot.onpointermove = async (event) => showTip(nearest(await points(), event), event.clientY);
  plot.onclick = async (event) => {
    const point = nearest(await points(), event);
    if (event.pointerType !== "touch" || point === tapped) return openLot(point);
    tapped = point;
    showTip(point, event.clientY);
  };
  plot.onfocus = async () => plot.matches(":focus-visible") && showTip((await points())[place]);
  plot.onblur = () => showTip(null);
  plot.onpointerleave = (event) => event.pointerType === "touch" || points().then(() => showTip(null));
  plot.onkeydown = async (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (event.key === "Escape") showTip(null);
    if (event.key === "Enter") openLot((await points())[place]);
    if (!step) return;
    event.preventDefault();
    const all = await points();
    place = Math.max(0, Math.min(place + step, all.length - 1));
    showTip(all[place]);
  };
}
