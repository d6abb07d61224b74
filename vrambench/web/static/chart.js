// Memory by stage. The bars are kept and resized, so that a change is seen as a movement.

import { fill, h, part, table } from "./dom.js";

const LETTER_SHARE = 0.022; // a narrower part has no room for its letter

/** @type {Chart} */
let chart;
/** The stage whose terms the user asked for; else they are the limiting one's. */
let chosen = "";

const percent = (/** @type {number} */ share) => `${(100 * share).toFixed(2)}%`;

/** @param {string} letter */
function swatch(letter) {
  const element = h("span", { className: "swatch", ariaHidden: "true" }, letter);
  element.style.setProperty(
    "--colour",
    chart.groups.find((group) => group.letter === letter)?.colour ?? "gray",
  );
  return element;
}

/** @param {Chart} next */
export function showChart(next) {
  chart = next;
  const holder = part("chart");
  const key = JSON.stringify([chart.stages.map(({ name }) => name), chart.groups]);
  if (holder.dataset.key !== key) fill(holder, h("div", "scale"), ...chart.stages.map(emptyRow));
  holder.dataset.key = key;
  const [low, high] = chart.interval_at;
  const places = { capacity: chart.capacity_at, margin: chart.margin_at, low, high };
  for (const [name, share] of Object.entries(places)) holder.style.setProperty(`--${name}`, percent(share));
  const [scale, ...rows] = holder.children;
  const isTimed = chart.stages.some(({ time }) => time);
  const capacity = h(
    "span",
    "capacity",
    h("span", chart.capacity_at < 0.4 ? "after" : "", `capacity ${chart.capacity}`),
  );
  if (scale) fill(scale, h("span"), capacity, h("span", {}, "GiB"), h("span", {}, isTimed && "time"));
  chart.stages.forEach((stage, index) => {
    fillRow(/** @type {HTMLElement} */ (rows[index]), stage);
  });
  fill(
    part("legend"),
    ...chart.groups.map(({ letter, title }) => h("li", {}, swatch(letter), title)),
    h("li", {}, h("span", "key-interval"), "90% interval"),
    h("li", {}, h("span", "key-margin"), `margin of ${chart.margin}`),
  );
  showTerms();
}

/** @param {Stage} stage */
function emptyRow({ name }) {
  const bar = h("span", "bar", ...chart.groups.map(({ letter }) => swatch(letter)));
  const onclick = () => {
    chosen = name;
    part("terms-part").toggleAttribute("open", true);
    showTerms();
  };
  const cells = [h("span", "name", name), bar, h("span", "size"), h("span", "time")];
  return h("button", { type: "button", className: "stage", name, onclick }, ...cells);
}

/** @param {HTMLElement} row @param {Stage} stage */
function fillRow(row, stage) {
  const [, bar, size, time] = row.children;
  chart.groups.forEach(({ letter, title }, index) => {
    const share = stage.parts[letter] ?? 0;
    const piece = /** @type {HTMLElement} */ (bar?.children[index]);
    piece.style.width = percent(share);
    Object.assign(piece, { title, textContent: share > LETTER_SHARE ? letter : "" });
  });
  if (size && time) {
    size.textContent = `${stage.over ? "✕ " : ""}${stage.peak}`;
    time.textContent = stage.time;
  }
  const isLimiting = stage.name === chart.limiting;
  row.classList.toggle("limiting", isLimiting);
  row.classList.toggle("largest", stage.name === chart.largest);
  row.classList.toggle("over", stage.over);
  const words = [
    `${stage.name}: ${stage.peak} GiB`,
    stage.over && "over capacity",
    isLimiting && "the limit",
    stage.time,
  ];
  row.ariaLabel = `${words.filter(Boolean).join(", ")}. Show its terms.`;
}

function showTerms() {
  const stage = [chosen, chart.limiting]
    .map((name) => chart.stages.find((each) => each.name === name))
    .find(Boolean);
  if (!stage) return;
  for (const row of part("chart").querySelectorAll("button"))
    row.ariaPressed = String(row.name === stage.name);
  fill(part("terms-title"), `What the ${stage.peak} GiB in ${stage.name} are`);
  const rows = stage.terms.map((term) => [
    h("span", "signed", swatch(term.letter), term.name),
    term.size,
    term.about,
  ]);
  fill(part("terms"), table(`Terms of ${stage.name}`, ["Term", "GiB", "What it is"], rows, "terms"));
}
