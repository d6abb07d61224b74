// What the user has given, and the way back to what they gave before.

/** @type {Job} */
export const BLANK = {
  companions: [],
  flags: {},
  env: {},
  overrides: "",
  changes: {},
  worst_case: false,
  allow_unmodelled: false,
  price: "",
  steps: "",
};
const GESTURE_MS = 1000;
const MOST_STEPS = 100;

export let job = BLANK;
/** The job as it was when its input was given. */
export let origin = BLANK;
/** @type {[Job, Job][]} */
export const past = [];
let lastGesture = { name: "", at: 0 };
let changed = () => {};

/** @param {() => void} listener */
export function onChange(listener) {
  changed = listener;
}

/** The steps of one `gesture`, such as a drag or a typed word, are undone together.
 * @param {Partial<Job>} change */
export function update(change, gesture = "") {
  const continues = gesture && gesture === lastGesture.name && Date.now() - lastGesture.at < GESTURE_MS;
  if (!continues && job !== BLANK) past.push([job, origin]);
  past.splice(0, past.length - MOST_STEPS);
  lastGesture = { name: gesture, at: Date.now() };
  const isOtherCard = change.flags && change.flags.gpu !== job.flags.gpu;
  job = { ...job, ...(isOtherCard && { price: "" }), ...change };
  changed();
}

/** Another job altogether. Of the last one, only the card is kept, for want of another.
 * @param {Partial<Job>} start */
export function begin(start) {
  if (job !== BLANK) past.push([job, origin]);
  job = { ...BLANK, card: job.flags.gpu || job.card, ...start };
  origin = job;
  changed();
}

export function undo() {
  [job, origin] = past.pop() ?? [job, origin];
  lastGesture = { name: "", at: 0 };
  changed();
}

/** @param {"flags" | "env" | "changes"} group @param {Strings} values Empty ones are taken out. */
export function merged(group, values) {
  const entries = Object.entries({ ...job[group], ...values });
  return { [group]: Object.fromEntries(entries.filter(([, value]) => value !== "")) };
}

/** @param {string} name @param {Blob | string} content @returns {Upload} */
export function upload(name, content) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  if (typeof content === "string") return { name, key, blob: new Blob([content]), text: content };
  return { name, key, blob: content };
}

/** Each name once: the earlier in this list wins. */
export function uploads() {
  const all = [job.source, job.script, job.lengths, ...job.companions].flatMap((each) => each ?? []);
  return all.filter((each, index) => all.findIndex(({ name }) => name === each.name) === index);
}

/** @template {keyof Answers} W @param {W} want @param {object} [more] */
export function callFor(want, more = {}) {
  const { source, script, lengths, companions: _, ...settings } = job;
  const names = { source: source?.name, script: script?.name, lengths: lengths?.name };
  return { want, files: uploads(), ...names, ...settings, ...more };
}
