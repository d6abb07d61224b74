// The job's own settings. A control stays in place from one answer to the next, since it may be in use.

import { h, options, part } from "./dom.js";
import { merged, update } from "./job.js";

/** @typedef {{element: HTMLElement, show: (value: Value) => void}} Widget */

/** @type {Map<string, Widget>} */
let widgets = new Map();

/** @param {Control[]} controls */
export function showControls(controls) {
  const before = widgets;
  widgets = new Map();
  const shown = controls.map((control) => {
    const key = JSON.stringify([control.path, control.option, control.values]);
    const widget = before.get(key) ?? make(control);
    widgets.set(key, widget);
    widget.show(control.value);
    const was = widget.element.querySelector(".was");
    const own = typeof control.own === "boolean" ? (control.own ? "on" : "off") : control.own;
    if (was) was.textContent = control.value === control.own ? "" : `was ${own}`;
    return { first: control.first, element: widget.element };
  });
  const focused = document.activeElement?.id;
  for (const [id, wanted] of /** @type {const} */ ([
    ["controls", true],
    ["more-controls", false],
  ])) {
    const elements = shown.filter(({ first }) => first === wanted).map(({ element }) => element);
    for (const old of [...part(id).children]) if (!elements.some((each) => each === old)) old.remove();
    elements.forEach((element, index) => {
      if (part(id).children[index] !== element)
        part(id).insertBefore(element, part(id).children[index] ?? null);
    });
  }
  if (focused && document.activeElement === document.body) document.getElementById(focused)?.focus();
}

/** @param {Control} control @returns {Widget} */
function make({ path, title, option, own, values }) {
  const id = `set-${path}`;
  const set = (/** @type {Value} */ value) => update(merged("changes", { [path]: String(value) }), path);
  const label = h("label", { htmlFor: id, title: option }, title, " ", h("small", "was"));
  if (typeof own === "boolean") {
    const box = h("input", { id, type: "checkbox", onchange: () => set(box.checked) });
    return {
      element: h("div", "switch", box, label),
      show: (value) => Object.assign(box, { checked: value }),
    };
  }
  if (typeof own === "string") {
    const choices = options(values.map((value) => [String(value), String(value)]));
    const select = h("select", { id, onchange: () => set(select.value) }, ...choices);
    return { element: h("div", "control", label, select), show: (value) => Object.assign(select, { value }) };
  }
  const typed = h("input", { id, inputMode: "decimal", autocomplete: "off" });
  typed.onchange = () => set(typed.value);
  const slider = h("input", {
    id: `slide-${path}`,
    type: "range",
    max: String(values.length - 1),
    ariaLabel: title,
  });
  let isTyping = false;
  typed.addEventListener("input", () => (isTyping = true));
  for (const type of ["change", "blur"]) typed.addEventListener(type, () => (isTyping = false));
  slider.oninput = () => {
    typed.value = String(values[Number(slider.value)]);
    slider.ariaValueText = typed.value;
    set(typed.value);
  };
  const show = (/** @type {Value} */ value) => {
    if (!isTyping) typed.value = String(value);
    slider.value = String(Math.max(0, values.filter((each) => Number(each) <= Number(value)).length - 1));
    slider.ariaValueText = String(value);
  };
  return { element: h("div", "control", label, typed, slider), show };
}
