// Asks for a forecast whenever the job changes, and shows no answer that is older than the one on the page.

import { showAnswer } from "./answer.js";
import { copyable, field, fill, h, notice, part } from "./dom.js";
import { openExample, openLink, setUpInputs, showInputs } from "./inputs.js";
import { BLANK, callFor, job, onChange } from "./job.js";
import { outdateSearches, setUpSearches, startSearches } from "./searches.js";
import { Lane } from "./transport.js";

const LATE_MS = 400; // then an answer that is outdated is dimmed

const catalog = /** @type {Catalog} */ (await (await fetch("catalog.json")).json());
const quick = new Lane("quick", catalog, (words, share) => {
  fill(part("progress-words"), words);
  field("progress").value = String(share);
});
let turn = 0;

function outdate() {
  outdateSearches();
  fill(part("link"));
  return ++turn;
}

async function refresh() {
  const mine = outdate();
  showInputs();
  part("results").ariaBusy = "true";
  // Not a CSS transition, whose layers would slow every answer.
  setTimeout(
    () => mine === turn && part("results").classList.toggle("late", part("results").ariaBusy === "true"),
    LATE_MS,
  );
  const call = callFor("forecast");
  const answer = await quick.call(call, () => mine === turn);
  // While a slider moves, the answers on the way are shown too: they arrive in order.
  const isOnTheWay = answer?.forecast && call.files[0] === job.source && part("results").dataset.turn;
  if (!answer || (mine !== turn && !isOnTheWay)) return;
  showAnswer(answer, mine === turn);
  if (mine !== turn) return;
  settled();
  if (answer.forecast) startSearches(answer.forecast);
}

function settled() {
  part("results").ariaBusy = "false";
  part("results").classList.remove("late");
  part("results").dataset.turn = String(turn);
}

async function share() {
  const mine = turn;
  const { link, error } = (await quick.call(callFor("share"))) ?? {};
  if (mine !== turn) return;
  if (error) return fill(part("link"), notice("warn", `No link was made: ${error.message}`));
  const local = "It opens where this server runs; anyone can paste it into their own vrambench page.";
  fill(
    part("link"),
    copyable("the link", `${location.origin}${location.pathname}#job=${link}`),
    h(
      "p",
      "aside",
      "It holds the job's settings, and none of your text, paths or variables. ",
      !catalog.pyodide && local,
    ),
  );
}

/** Show the view that the address names, and say whether it has a job. */
function route() {
  const view = location.hash === "#benchmark" ? "benchmark" : "forecast";
  for (const name of ["forecast", "benchmark"]) {
    part(`${name}-view`).hidden = name !== view;
    part(`to-${name}`).ariaCurrent = name === view ? "page" : null;
  }
  if (view === "benchmark") import("./benchmark.js").then(({ showBenchmark }) => showBenchmark());
  return openLink(location.hash);
}

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { style } = document.documentElement;
  const isDark = () => (style.colorScheme ? style.colorScheme === "dark" : system.matches);
  const show = () => {
    part("theme").ariaPressed = String(isDark());
    if (location.hash === "#benchmark") route();
  };
  part("theme").onclick = () => {
    style.colorScheme = isDark() ? "light" : "dark";
    show();
  };
  system.onchange = show;
  part("theme").ariaPressed = String(isDark());
}

fill(part("privacy"), `Nothing that you paste leaves this ${catalog.pyodide ? "browser" : "machine"}.`);
fill(
  part("footer"),
  `vrambench ${catalog.version}. A forecast is not a measurement: read its interval and its evidence.`,
);
part("share").onclick = share;
part("skip").onclick = () => part("results").focus();
part("to-fix").onclick = () => {
  part("fix").focus();
  part("fix").scrollIntoView();
};
part("brief").onclick = () => part("answer").scrollIntoView();
setUpTheme();
setUpSearches(new Lane("search", catalog));
setUpInputs(catalog, quick, (error) => {
  outdate();
  showAnswer({ error: { ...error, missing: job === BLANK ? [] : ["back"] } });
  settled();
});
onChange(refresh);
addEventListener("hashchange", route);
const typed = field("text").value; // before this script arrived
if (typed) part("text").dispatchEvent(new Event("input"));
if (!route() && !typed) openExample(catalog.examples[0]);
