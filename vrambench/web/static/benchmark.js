// The leaderboards and the measured runs. Their data, and Plotly, are fetched when this view is first opened.

import { button, field, fields, fill, h, list, notice, offer, part, runTable, table } from "./dom.js";

const PAGE_ROWS = 25;
const SYMBOLS = { good: "circle", warn: "diamond-open", bad: "x-thin-open" };

/** @type {Benchmark | undefined} */
let data;
/** @type {Promise<unknown> | undefined} */
let plotly;

export async function showBenchmark() {
  if (data) return showRuns();
  try {
    const response = await fetch("benchmark.json");
    if (!response.ok) throw new Error(`status ${response.status}`);
    data = /** @type {Benchmark} */ (await response.json());
  } catch (error) {
    return fill(part("board"), notice("bad", `The results cannot be loaded (${error}).`));
  }
  const { tracks, axes, runs, credit } = data;
  offer(
    field("track"),
    tracks.map(({ name }) => [name, name]),
    tracks[0]?.name ?? "",
  );
  offer(field("x"), Object.entries(axes), "parameters_b");
  offer(field("y"), Object.entries(axes), "allocated_gib");
  for (const select of fields("[data-filter]")) {
    const values = [...new Set(runs.map((run) => valueIn(run, select)))].filter(Boolean).sort();
    offer(
      select,
      ["", ...values].map((value) => [value, value || "All"]),
      "",
    );
  }
  field("track").onchange = showBoard;
  part("filters").oninput = () => showRuns();
  fill(part("credit"), ...credit.map(creditOf));
  showBoard();
  showRuns();
}

/** A notice, with its licence folded away. @param {string} text */
function creditOf(text) {
  const [words = "", licence] = text.split(/(?=They are used under)/);
  const paragraphs = words.split(/\n\n|\n(?=\w+:)/).map((paragraph) => h("p", {}, paragraph));
  return h(
    "div",
    {},
    ...paragraphs,
    licence && h("details", {}, h("summary", {}, "Its licence"), h("pre", "wraps", licence)),
  );
}

function showBoard() {
  const track = data?.tracks.find(({ name }) => name === field("track").value);
  if (!track) return;
  const board = table(`Leaderboard of ${track.name}`, track.headers, track.rows, "figures board");
  fill(part("board"), h("p", {}, track.about), board, list("", track.notes, "aside"));
}

/** @param {Run} run @param {HTMLElement} select */
function valueIn(run, select) {
  const name = /** @type {"source" | "framework" | "gpu" | "outcome"} */ (select.dataset.filter);
  return name === "outcome" ? run.verdict.words : run[name];
}

function showRuns(count = PAGE_ROWS) {
  const words = field("search").value.toLowerCase().split(/\s+/);
  const selects = fields("[data-filter]").filter(({ value }) => value);
  const runs = (data?.runs ?? []).filter((run) => {
    const text = [run.model, run.gpu, run.source, run.framework, run.about].join(" ").toLowerCase();
    return (
      words.every((word) => text.includes(word)) && selects.every((each) => valueIn(run, each) === each.value)
    );
  });
  const having = (/** @type {string} */ axis) => runs.filter(({ figures }) => axis in figures);
  // The study and the public logs measured different things, so a filter may leave an axis without figures.
  if (runs.length > 0 && having(field("y").value).length === 0 && document.activeElement !== part("y")) {
    field("y").value =
      Object.keys(data?.axes ?? {}).find((axis) => axis.endsWith("_gib") && having(axis).length > 0) ??
      field("y").value;
  }
  const [x, y] = [field("x").value, field("y").value];
  const plotted = having(y).filter(({ figures }) => x in figures);
  fill(
    part("count"),
    `${runs.length} of ${data?.runs.length} match, and ${plotted.length} of them have both figures.`,
  );
  const more = runs.length > count && button("Show more", () => showRuns(4 * count));
  fill(part("runs"), runs.length > 0 && runTable([...new Set([...plotted, ...runs])].slice(0, count)), more);
  plot(plotted, x, y).catch(() =>
    fill(part("plot"), notice("warn", "The charting library cannot be loaded.")),
  );
}

/** @param {Run[]} runs @param {string} x @param {string} y */
async function plot(runs, x, y) {
  plotly ??= new Promise((onload, onerror) => {
    document.head.append(h("script", { src: "plotly.min.js", onload, onerror }));
  });
  await plotly;
  const colour = (/** @type {string} */ name) => {
    const probe = part("plot").appendChild(h("span"));
    probe.style.color = `var(--${name})`;
    const { color } = getComputedStyle(probe);
    probe.remove();
    return color;
  };
  // Plotly reads tags in its labels.
  const plain = (/** @type {string} */ text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  const traces = [...new Set(runs.map(({ verdict }) => verdict.words))].map((name) => {
    const own = runs.filter(({ verdict }) => verdict.words === name);
    const tone = /** @type {keyof typeof SYMBOLS} */ (own[0]?.verdict.tone);
    const color = colour(tone === "good" ? "accent" : tone);
    return {
      name,
      mode: "markers",
      x: own.map(({ figures }) => figures[x]),
      y: own.map(({ figures }) => figures[y]),
      text: own.map((run) =>
        [run.model, `${run.gpus ?? "?"} x ${run.gpu}`, run.about, run.source].map(plain).join("<br>"),
      ),
      hovertemplate: "%{text}<br>%{x}, %{y}<extra></extra>",
      marker: {
        symbol: SYMBOLS[tone],
        size: 8,
        color,
        opacity: tone === "good" ? 0.55 : 1,
        line: { width: tone === "good" ? 0 : 2 },
      },
    };
  });
  const axis = (/** @type {string} */ name) => ({
    title: { text: data?.axes[name] },
    ...(field("logarithmic").checked
      ? { type: "log", minorloglabels: "complete" }
      : { type: "linear", rangemode: "tozero" }),
    gridcolor: colour("rule"),
    zeroline: false,
    automargin: true,
  });
  const layout = {
    xaxis: axis(x),
    yaxis: axis(y),
    font: { color: colour("muted"), family: getComputedStyle(document.body).fontFamily },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    dragmode: false,
  };
  await Plotly.react(part("plot"), traces, layout, { displayModeBar: false, responsive: true });
}
