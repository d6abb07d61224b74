// Where a job comes from: pasted text, files, an example, a model or a link; and the command line's flags.

import { button, field, fields, fill, h, options, part } from "./dom.js";
import { begin, job, merged, origin, past, undo, update, upload, uploads } from "./job.js";

/** @typedef {import("./transport.js").Lane} Lane */
/** @typedef {"any" | "companion" | "lengths" | "script"} Purpose */

const PASTED = "pasted.txt";
const LINK = /^(?:https?:\/\/\S*)?#job=(\S*)$/;
const LONGEST_SHOWN = 1_000_000; // a text area takes seconds to lay out more
const FOR_THE_COST = /** @type {const} */ (["price", "steps"]);
const SWITCHES = /** @type {const} */ (["worst_case", "allow_unmodelled"]);

/** @type {Lane} */
let lane;
/** @type {(error: Failure) => void} */
let report;
/** @type {Purpose} */
let purpose = "any";
/** @type {Catalog} */
let offered;

/** @param {Catalog} catalog @param {Lane} quick @param {typeof report} onFailure */
export function setUpInputs(catalog, quick, onFailure) {
  lane = quick;
  report = onFailure;
  offered = catalog;
  const named = (/** @type {string[]} */ names) => options(names.map((name) => [name, name]));
  part("models").append(...named(catalog.models));
  part("gpu").append(...named(catalog.gpus));
  part("workload").append(...named(catalog.workloads));
  part("framework").append(...options(Object.entries(catalog.frameworks)));
  part("examples").append(...options(catalog.examples.map(({ title }, index) => [String(index), title])));

  field("examples").onchange = () => {
    openExample(catalog.examples[Number.parseInt(field("examples").value, 10)]);
  };
  part("from-model").onclick = () => {
    begin({ flags: catalog.from_model });
    field("model").select();
  };
  part("undo").onclick = undo;
  part("reset").onclick = () => update({ flags: origin.flags, overrides: origin.overrides, changes: {} });
  setUpText();
  setUpFiles();
  setUpFlags();
}

/** @param {Catalog["examples"][number] | undefined} example */
export function openExample(example) {
  if (example)
    begin({
      flags: example.flags,
      source: example.name ? upload(example.name, example.text ?? "") : undefined,
    });
}

function setUpText() {
  const area = field("text");
  area.onpaste = (event) => {
    const text = event.clipboardData?.getData("text") ?? "";
    if (text.length <= LONGEST_SHOWN) return;
    event.preventDefault();
    begin({ source: upload(PASTED, new Blob([text])) });
  };
  area.oninput = () => {
    const text = area.value;
    if (LINK.test(text.trim())) openLink(text.trim());
    else if (isEdit(job.source?.text ?? "", text))
      update({ source: upload(job.source?.name ?? PASTED, text) }, "text");
    else begin({ source: text ? upload(PASTED, text) : undefined });
  };
}

/** Whether most of a text is still there, so that the settings which were made for it still apply.
 * @param {string} before @param {string} after */
function isEdit(before, after) {
  const shorter = Math.min(before.length, after.length);
  let kept = 0;
  while (kept < shorter && before[kept] === after[kept]) kept++;
  for (let back = 1; kept < shorter && before.at(-back) === after.at(-back); back++) kept++;
  return kept > before.length / 2;
}

/** Open the job in an address, and say whether it has one. @param {string} address */
export function openLink(address) {
  const link = LINK.exec(address)?.[1];
  if (link === undefined) return false;
  const before = job;
  lane.call({ want: "restore", link }).then((answer) => {
    if (job !== before) return;
    if (answer?.error) report(answer.error);
    else begin({ source: upload("shared-job.json", answer?.text ?? ""), worst_case: answer?.worst_case });
  });
  return true;
}

/** @param {Purpose} wanted */
export function pick(wanted) {
  purpose = wanted;
  field("picker").multiple = wanted === "any" || wanted === "companion";
  part("picker").click();
}

function setUpFiles() {
  const picker = field("picker");
  for (const each of fields("[data-pick]"))
    each.onclick = () => pick(/** @type {Purpose} */ (each.dataset.pick));
  picker.onchange = () => {
    take([...(picker.files ?? [])], purpose);
    purpose = "any";
    picker.value = "";
  };
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") take([...event.dataTransfer.files], "any");
    });
  }
}

/** Python tells what each file is. @param {File[]} files @param {Purpose} wanted */
async function take(files, wanted) {
  const given = files.map((file) => upload(file.name, file));
  if (given.length === 0) return;
  if (wanted === "lengths" || wanted === "script") return update({ [wanted]: given[0] });
  const isNew = (/** @type {Upload} */ old) => !given.some(({ name }) => name === old.name);
  const naming = uploads().filter((each) => each.text !== undefined && isNew(each));
  const answer = await lane.call({ want: "roles", files: [...given, ...naming] });
  if (answer?.error) return report(answer.error);
  const sorted = given.map((each, index) => {
    const { role, text } = answer?.files?.[index] ?? {};
    return { role, file: { ...each, text: text ?? undefined } };
  });
  const [model, log, launch] = ["model", "log", "job"].map(
    (one) => sorted.find(({ role }) => role === one)?.file,
  );
  const source = wanted === "any" ? (log ?? launch) : undefined;
  const script = source && log && launch;
  const companions = sorted.map(({ file }) => file).filter((file) => file !== source && file !== script);
  /** @type {Strings} */
  const flags = model ? { model: model.name } : {};
  if (source) begin({ source, script, companions, flags });
  else update({ companions: [...job.companions.filter(isNew), ...companions], ...merged("flags", flags) });
}

/** A field is read when it is left, or at once if it holds one of its choices. */
function setUpFlags() {
  for (const input of fields("[data-flag]")) {
    const flag = input.dataset.flag ?? "";
    input.onchange = () => {
      if (input.value !== (job.flags[flag] ?? "")) setFlag(flag, input.value);
    };
  }
  field("model").oninput = () =>
    offered.models.includes(field("model").value) && setFlag("model", field("model").value);
  field("overrides").onchange = () => update({ overrides: field("overrides").value });
  for (const name of FOR_THE_COST) field(name).oninput = () => update({ [name]: field(name).value }, name);
  for (const name of SWITCHES) field(name).onchange = () => update({ [name]: field(name).checked });
}

/** A card brings its own memory, and overrides are in one framework's words.
 * @param {string} flag @param {string} value */
export function setFlag(flag, value) {
  const flags = merged("flags", flag === "gpu" ? { gpu: value, gpu_memory: "" } : { [flag]: value });
  update(
    flag === "framework" && !job.source
      ? { ...flags, overrides: offered.starters[value] ?? "", changes: {} }
      : flags,
  );
}

/** Make the fields show the job. */
export function showInputs() {
  const set = (/** @type {HTMLInputElement} */ input, /** @type {string} */ value) => {
    if (input.value !== value) input.value = value;
  };
  set(field("text"), job.source?.text ?? "");
  field("text").placeholder = job.source
    ? `${job.source.name} is not shown here.`
    : "Empty: the settings are the job.";
  const example = offered.examples.findIndex(({ flags }) => flags === origin.flags);
  set(field("examples"), example < 0 ? "" : String(example));
  set(field("overrides"), job.overrides);
  for (const name of FOR_THE_COST) set(field(name), job[name]);
  const card = job.flags.gpu;
  if (card && !fields("#gpu option").some(({ value }) => value === card))
    part("gpu").append(new Option(card, card));
  for (const input of fields("[data-flag]")) set(input, job.flags[input.dataset.flag ?? ""] ?? "");
  for (const name of SWITCHES) field(name).checked = job[name];
  const [withoutText, withText] = fields(".fields.first, #machine .fields");
  const holder = job.source || job.flags.config ? withText : withoutText;
  if (part("framework-field").parentElement !== holder) holder?.prepend(part("framework-field"));
  field("undo").disabled = past.length === 0;
  field("reset").disabled = [job, origin]
    .map(({ flags, overrides, changes }) => JSON.stringify([flags, overrides, changes]))
    .every((text, _, both) => text === both[0]);
  fill(part("files"), ...uploads().map(chip));
}

/** @param {Upload} file */
function chip(file) {
  if (file.name === PASTED && file.text !== undefined) return null;
  const role = /** @type {const} */ (["source", "script", "lengths"]).find((name) => job[name] === file);
  const remove = button("✕", () => {
    const flags = job.flags.model === file.name ? merged("flags", { model: "" }) : {};
    if (role === "source") begin({});
    else
      update(
        role
          ? { [role]: undefined }
          : { companions: job.companions.filter((each) => each !== file), ...flags },
      );
    part("text").focus();
  });
  remove.ariaLabel = `Remove ${file.name}`;
  return h("li", {}, h("span", {}, role && role !== "source" && `${role}: `, file.name), remove);
}

/** Fields for a script's variables. Those that are there stay, since one may be in use.
 * @param {HTMLElement} holder @param {string[]} names */
export function showVariables(holder, names) {
  const all = [...new Set([...names, ...Object.keys(job.env)])].sort();
  if (holder.dataset.key !== all.join()) {
    const made = all.map((name) => {
      const input = h("input", { name, spellcheck: false, autocomplete: "off" });
      input.onchange = () => update(merged("env", { [name]: input.value }));
      return h("label", "variable", name, input);
    });
    fill(holder, ...made);
  }
  holder.dataset.key = all.join();
  for (const input of holder.querySelectorAll("input")) {
    if (input !== document.activeElement) input.value = job.env[input.name] ?? "";
  }
  return all.length;
}
