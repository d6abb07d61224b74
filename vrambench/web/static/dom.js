// Elements are built from nodes and strings, never from markup, so that a user's text stays text.

/** @typedef {Node | string | false | null | undefined} Child */

export const SIGNS = { good: "✓", warn: "!", bad: "✕", none: "–", "": "" };

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]> | string} [properties] or its class
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/** @param {string} id */
export function part(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`The page has no #${id}.`);
  return element;
}

/** @param {string} id An input, a select or a text area. */
export function field(id) {
  return /** @type {HTMLInputElement} */ (part(id));
}

/** @param {string} selector */
export function fields(selector) {
  return /** @type {HTMLInputElement[]} */ ([...document.querySelectorAll(selector)]);
}

/** @param {[string, string][]} choices Each value with its title. */
export function options(choices) {
  return choices.map(([value, title]) => new Option(title, value));
}

/** Replace a select's choices, unless they are the same: it may be open.
 * @param {HTMLInputElement} select @param {[string, string][]} choices @param {string} value */
export function offer(select, choices, value) {
  const key = JSON.stringify(choices);
  if (select.dataset.key !== key) fill(select, ...options(choices));
  select.dataset.key = key;
  select.value = value;
}

/** @param {string} title @param {string[]} sentences */
export function list(title, sentences, className = "") {
  const items = h("ul", className, ...sentences.map((sentence) => h("li", {}, sentence)));
  return sentences.length > 0 && h("div", {}, title && h("h3", {}, title), items);
}

/** A verdict has a sign as well as a colour. @param {Tone} tone */
export function sign(tone) {
  return h("span", { className: `sign ${tone}`, ariaHidden: "true" }, SIGNS[tone]);
}

/** @param {Tone} tone @param {Child[]} children */
export function notice(tone, ...children) {
  return h("div", `notice ${tone}`, tone && sign(tone), h("div", {}, ...children));
}

/** A row's first cell is its heading.
 * @param {string} label @param {Child[]} headers @param {Child[][]} rows */
export function table(label, headers, rows, className = "figures") {
  const head = h("tr", {}, ...headers.map((header) => h("th", { scope: "col" }, header)));
  const body = rows.map(([first, ...rest]) =>
    h("tr", {}, h("th", { scope: "row" }, first), ...rest.map((cell) => h("td", {}, cell))),
  );
  const whole = h("table", className, h("thead", {}, head), h("tbody", {}, ...body));
  return h("div", { className: "scrolls", tabIndex: 0, role: "region", ariaLabel: label }, whole);
}

/** @param {string} words @param {() => unknown} onclick */
export function button(words, onclick, className = "") {
  return h("button", { type: "button", className, onclick }, words);
}

/** Text with a button that copies it. @param {string} what @param {string} text */
export function copyable(what, text) {
  const code = h("pre", { tabIndex: 0 }, text);
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page that is not served securely has no clipboard.
      getSelection()?.selectAllChildren(code);
      copy.textContent = "Selected";
    }
    setTimeout(() => fill(copy, "Copy"), 1500);
  });
  Object.assign(copy, { ariaLabel: `Copy ${what}`, ariaLive: "polite" });
  return h("div", "copyable", code, copy);
}

/** @param {Run[]} runs */
export function runTable(runs) {
  const rows = runs.map((run) => [
    h("span", {}, run.model || "Not named", h("small", {}, `${run.framework}; ${run.about}`)),
    [run.gpus, run.gpu].filter(Boolean).join(" x "),
    h("span", "signed", sign(run.verdict.tone), run.verdict.words),
    run.peak,
    run.url?.startsWith("https://")
      ? h("a", { href: run.url, target: "_blank", rel: "noreferrer" }, run.source)
      : run.source,
  ]);
  return table("Measured runs", ["Model", "GPUs", "Outcome", "Peak", "Published by"], rows, "runs");
}
