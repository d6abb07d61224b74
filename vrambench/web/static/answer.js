// The answer: a diagnosis, a forecast, or what is wrong and what to give.

import { showChart } from "./chart.js";
import { showControls } from "./controls.js";
import { button, copyable, field, fields, fill, h, list, notice, part, sign, table } from "./dom.js";
import { pick, setFlag, showVariables } from "./inputs.js";
import { job, update, upload } from "./job.js";

const OF_A_FORECAST = ["answer", "fix", "where", "take", "basis", "brief"];

/** The controls follow only the `latest` answer, or they would jump back under the user's hand.
 * @param {Answer<"forecast">} answer */
export function showAnswer({ diagnosis, forecast, error }, latest = true) {
  const hadFocus = part("results").contains(document.activeElement);
  part("loading").hidden = true;
  part("diagnosis").hidden = !diagnosis;
  part("problem").hidden = !error;
  for (const id of OF_A_FORECAST) part(id).hidden = !forecast;
  if (diagnosis) showDiagnosis(diagnosis);
  // A crash is the news; of any other log, the forecast is.
  part(diagnosis?.tone === "bad" || diagnosis?.tone === "warn" ? "loading" : "answer").after(
    part("diagnosis"),
  );
  if (error) showProblem(error, Boolean(diagnosis));
  if (forecast) showForecast(forecast);
  if (forecast && latest) showSettings(forecast);
  if (error && latest && Object.keys(job.changes).length === 0) showSettings();
  if (hadFocus && !document.activeElement?.closest("#results :not([hidden])"))
    part("results").focus({ preventScroll: true });
}

/** @param {Verdict} verdict @param {string} rest */
function headline({ words, tone }, rest) {
  return h("div", `headline ${tone}`, sign(tone), h("div", {}, h("h2", {}, words), h("p", {}, rest)));
}

/** @param {Diagnosis} diagnosis */
function showDiagnosis(diagnosis) {
  const { details, evidence, line, advice, notes } = diagnosis;
  fill(
    part("diagnosis"),
    h("p", "aside", "What the log shows"),
    headline(diagnosis, details),
    evidence && h("h3", {}, line ? `Line ${line}` : "Evidence"),
    evidence && h("pre", "wraps", evidence),
    list("What to do", advice),
    list("Notes", notes, "aside"),
  );
}

function cardChooser() {
  const cards = fields("#gpu option").map(({ value }) => new Option(value || "Choose", value));
  const select = h("select", { onchange: () => setFlag("gpu", select.value) }, ...cards);
  return h("label", "inline", "Your card", select);
}

function scriptField() {
  const area = h("textarea", { rows: 3, spellcheck: false, value: job.script?.text ?? "" });
  area.onchange = () => {
    if (area.value !== job.script?.text) update({ script: upload("launch.sh", area.value) });
  };
  area.onpaste = () => setTimeout(() => area.blur());
  return h("label", "wide", "Paste the launch script", area);
}

/** @param {Failure} error @param {boolean} diagnosed */
function showProblem({ message, missing, variables }, diagnosed) {
  const model = h("input", { spellcheck: false, onchange: () => setFlag("model", model.value) });
  model.setAttribute("list", "models");
  const asked = h("div", "fields");
  showVariables(asked, variables);
  asked.append(
    ...(missing.includes("model") ? [h("label", {}, "The model", model)] : []),
    ...(missing.includes("gpu") ? [cardChooser()] : []),
  );
  if ((missing.includes("script") || job.script) && diagnosed) asked.append(scriptField());
  // Once a control has been moved, the count has its own.
  if (missing.includes("gpus") && Object.keys(job.changes).length === 0) {
    const count = h("input", { inputMode: "numeric", value: job.flags.gpus ?? "" });
    count.onchange = () => setFlag("gpus", count.value);
    asked.append(h("label", {}, "The number of GPUs", count));
  }
  const isOfTheJob = !missing.includes("answer") && !missing.includes("back");
  const isAsking = asked.children.length > 0 || diagnosed;
  const words = isAsking ? "The forecast needs one more thing" : "No forecast";
  fill(
    part("problem"),
    headline({ words, tone: isAsking ? "warn" : "bad" }, message),
    asked,
    missing.includes("model") &&
      h("p", "aside", "The page asks no Hub. For a model that is not listed, add its config.json."),
    h(
      "div",
      "row",
      missing.includes("answer") && button("Try again", () => update({}, "again")),
      missing.includes("script") && diagnosed && button("Open the launch script", () => pick("script")),
      missing.includes("back") && button("Back to the job", () => update({}, "again")),
      isOfTheJob && !diagnosed && job.source && button("Add a file that it needs", () => pick("companion")),
      isOfTheJob && Object.keys(job.changes).length > 0 && button("Undo", () => part("undo").click()),
    ),
  );
}

/** @param {Forecast} forecast */
function showForecast(forecast) {
  const { verdict, json } = forecast;
  fill(part("job"), forecast.job);
  fill(part("verdict"), headline(verdict, forecast.reason));
  fill(
    part("brief"),
    sign(verdict.tone),
    h("b", {}, verdict.words),
    h("span", {}, `${forecast.facts[0]?.figure} of ${forecast.chart.capacity} GiB`),
  );
  fill(
    part("notices"),
    ...forecast.qualifications.map(({ words, tone }) => notice(tone, words)),
    json.unmodelled.length > 0 &&
      notice(
        "warn",
        "Not modelled, and it could take more memory:",
        list("", json.unmodelled),
        json.unmodelled.some((each) => /\bfiles?\b|not read/.test(each)) &&
          button("Add a file that it names", () => pick("companion"), "quiet"),
      ),
    forecast.card_assumed &&
      notice(
        "",
        h(
          "div",
          "row",
          `The input names no card, so this is for the ${json.job.device.name}.`,
          cardChooser(),
        ),
      ),
  );
  fill(
    part("facts"),
    ...forecast.facts.map(({ title, figure, unit, note }) =>
      h("div", {}, h("dt", {}, title), h("dd", {}, h("b", {}, figure), ` ${unit}`, h("small", {}, note))),
    ),
  );
  const beside = "Forecast beside measured";
  fill(
    part("beside"),
    forecast.measured.length > 0 && h("h3", {}, beside),
    forecast.measured.length > 0 &&
      table(beside, ["Figure", "Forecast", "In the log", "Off by"], forecast.measured),
  );
  showChart(forecast.chart);
  part("to-fix").hidden = verdict.tone === "good";
  fill(
    part("copies"),
    forecast.overrides && h("h3", {}, "Your changes, for the job itself"),
    forecast.overrides && copyable("the overrides", forecast.overrides),
    h("h3", {}, "The same forecast on the command line"),
    job.source?.text !== undefined && h("p", "aside", `With the text saved as ${job.source.name}:`),
    copyable("the command", forecast.command),
  );
  fill(
    part("evidence"),
    h("p", {}, "Evidence: ", h("b", {}, json.evidence), `. ${forecast.evidence}`),
    list("", json.evidence_notes, "aside"),
  );
  fill(
    part("assumed"),
    list("Time", forecast.time),
    list("As responses grow", forecast.growth),
    list("Pipeline stages (the fullest decides)", forecast.pipeline),
    list("To check it against a run", forecast.in_log),
  );
  fill(part("assumptions"), list("", forecast.assumptions));
}

/** @param {Forecast} [forecast] */
function showSettings(forecast) {
  const { controls = [], variables = [], json } = forecast ?? {};
  showControls(controls);
  part("variables").hidden = showVariables(part("variable-fields"), variables) === 0;
  field("model").placeholder = json?.job.model.name ?? "";
  const [unnamed] = fields("#gpu option");
  if (unnamed) unnamed.textContent = job.flags.gpu || !json ? "From the input" : json.job.device.name;
}
