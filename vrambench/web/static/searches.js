// What takes longer than a forecast: the assumptions that matter, the plan, the map and the nearest runs.

import {
  button,
  copyable,
  field,
  fill,
  h,
  list,
  notice,
  offer,
  part,
  runTable,
  SIGNS,
  sign,
  table,
} from "./dom.js";
import { callFor, job, merged, origin, update } from "./job.js";

const SETTLE_MS = 250; // a slider that is still moving starts no search
const PARTS = ["deciding", "plan", "map", "near"];

/** @type {import("./transport.js").Lane} */
let lane;
let turn = 0;
let shownOrigin = origin;
let isComparing = false;
/** @type {string[]} */
let axes = [];
/** @type {Forecast} */
let forecast;
/** The job that the last option made, while it can be undone here. @type {Job | undefined} */
let applied;

/** @param {typeof lane} search */
export function setUpSearches(search) {
  lane = search;
  field("goal").onchange = () => startSearches(forecast);
  for (const id of ["across", "down"]) {
    field(id).onchange = () => {
      axes = [field("across").value, field("down").value];
      startSearches(forecast);
    };
  }
}

/** What is shown is of an earlier job, and cannot be applied until it is replaced. */
export function outdateSearches() {
  turn++;
  for (const id of PARTS) {
    part(id).ariaBusy = "true";
    if (origin !== shownOrigin) fill(part(id));
  }
  shownOrigin = origin;
}

const isBusy = (/** @type {string} */ id) => part(id).ariaBusy === "true";

/** @param {Forecast} latest */
export async function startSearches(latest) {
  outdateSearches();
  forecast = latest;
  const mine = turn;
  const wanted = () => mine === turn;
  const goal = field("goal").value in forecast.goals ? field("goal").value : "changes";
  offer(field("goal"), Object.entries(forecast.goals), goal);
  /** @param {string} id @param {Failure | undefined} error @param {import("./dom.js").Child[]} children */
  const show = (id, error, ...children) => {
    const hadFocus = part(id).contains(document.activeElement);
    fill(part(id), ...(error ? [notice("warn", error.message)] : children));
    part(id).ariaBusy = "false";
    if (hadFocus)
      /** @type {HTMLElement | null} */ (part(id).querySelector(".present, button"))?.focus({
        preventScroll: true,
      });
  };
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));

  const assumed = await lane.call(callFor("assumptions"), wanted);
  if (!wanted()) return;
  const deciding = list("Assumptions that could change the verdict", assumed?.deciding ?? []);
  show("deciding", assumed?.error, deciding, list("Versions", assumed?.versions ?? []));

  const planned = await lane.call(callFor("plan", { goal }), wanted);
  if (!wanted()) return;
  show("plan", planned?.error, ...(planned?.plan ? planParts(planned.plan) : []));

  /** @type {MapRow[]} */
  const rows = [];
  let error;
  while (!error && rows.length < (rows[0]?.down.labels.length ?? 1)) {
    const answer = await lane.call(callFor("map", { axes, row: rows.length }), wanted);
    if (!wanted()) return;
    if (answer?.map) rows.push(answer.map);
    error = answer?.error;
  }
  show("map", error, ...mapParts(rows));

  const near = await lane.call(callFor("near"), wanted);
  if (!wanted()) return;
  show(
    "near",
    near?.error,
    near?.runs?.length ? runTable(near.runs) : h("p", "aside", "No measured run is like this job."),
  );
}

/** @param {Plan} plan */
function planParts(plan) {
  const all = plan.sections.flatMap(({ options }) => options);
  const undo = button("Undo", () => part("undo").click());
  const sections = plan.sections.flatMap(({ title, options, remarks, table: [headers, ...rows] }) => [
    title && h(options.length > 0 || headers ? "h3" : "p", {}, title),
    headers && table(title, headers, rows),
    ...remarks.map((remark) => h("p", "aside", remark)),
    ...options.map((option) => optionCard(option, all.indexOf(option) + 1)),
  ]);
  const columns = [plan.present, ...all.map(({ figures }) => figures)];
  const names = [...new Set(columns.flatMap(Object.keys))];
  const comparison = h(
    "details",
    { open: isComparing, ontoggle: () => (isComparing = comparison.open) },
    h("summary", {}, "Compare them"),
    table(
      "The options compared",
      ["Figure", "As it is", ...all.map((_, index) => `Option ${index + 1}`)],
      names.map((name) => [name, ...columns.map((column) => column[name] ?? SIGNS.none)]),
    ),
  );
  return [
    applied === job &&
      notice(
        "",
        h("div", "row", "The option is applied, and the answer above is for the changed job.", undo),
      ),
    ...plan.notes.map((note) => notice("", note)),
    plan.blocked_by.length > 0 &&
      notice("warn", "Nothing is recommended as safe:", list("", plan.blocked_by)),
    ...sections,
    all.length > 0 && comparison,
    h(
      "details",
      {},
      h("summary", {}, "The same plan on the command line"),
      copyable("the plan's command", plan.command),
    ),
  ];
}

/** @param {PlanOption} option @param {number} number */
function optionCard({ verdict, sentence, overrides, costs, apply }, number) {
  const use = button(
    "Apply",
    () => {
      if (isBusy("plan")) return;
      update({ overrides: apply.overrides, changes: {}, ...merged("flags", apply.flags) });
      applied = job;
      part("answer").scrollIntoView({ block: "nearest" });
    },
    "primary",
  );
  use.ariaLabel = `Apply option ${number}`;
  const words = h("p", {}, h("b", {}, `Option ${number}: ${verdict.words}. `), sentence);
  return h(
    "div",
    "option",
    h("div", "head", sign(verdict.tone), words, use),
    overrides && copyable(`option ${number}`, overrides),
    list("", costs, "aside"),
  );
}

/** @param {MapRow[]} rows */
function mapParts(rows) {
  if (!rows[0]) return [];
  const { across, down } = rows[0];
  /** @type {[string, string][]} */
  const choices = forecast.controls.map(({ path, title }) => [path, title]);
  offer(field("across"), choices, across.path);
  offer(
    field("down"),
    choices.filter(([path]) => path !== across.path),
    down.path,
  );
  const body = rows.map(({ cells }, row) => [
    down.labels[row],
    ...cells.map((cell, column) =>
      mapCell(cell, `${across.title} ${across.labels[column]}, ${down.title} ${down.labels[row]}`),
    ),
  ]);
  const key = /** @type {const} */ ([
    ["good", "safe"],
    ["warn", "tight or in doubt"],
    ["bad", "fails at these lengths, or is refused"],
    ["none", "no such job"],
  ]);
  return [
    table(
      `${down.title} by ${across.title}`,
      [h("span", { role: "img", ariaLabel: down.title }, "↓"), ...across.labels],
      body,
      "map",
    ),
    h("p", "aside key", ...key.map(([tone, words]) => h("span", "signed", sign(tone), words))),
    h(
      "p",
      "aside",
      "A cell has the peak in GiB and the time of a step. The outlined one is this job; choose another to move there.",
    ),
  ];
}

/** @param {Cell} cell @param {string} place */
function mapCell({ verdict, peak, time, present, changes }, place) {
  const words = [`${place}: ${verdict.words}`, peak, time, present && "this job"].filter(Boolean).join(", ");
  const onclick = () => isBusy("map") || update(merged("changes", changes));
  const className = `cell ${verdict.tone}${present ? " present" : ""}`;
  const properties = {
    className,
    onclick,
    title: words,
    ariaLabel: words,
    disabled: verdict.tone === "none",
  };
  return h(
    "button",
    properties,
    h("span", {}, h("b", {}, SIGNS[verdict.tone]), ` ${peak}`),
    h("small", {}, time),
  );
}
