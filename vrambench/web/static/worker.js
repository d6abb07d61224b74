// vrambench itself, in Pyodide. It fetches its own code and data, and sends nothing anywhere.

const START = `
import gc, json, os, sys
gc.set_threshold(100_000)
sys.dont_write_bytecode = True
sys.path.insert(0, "/packages")
os.mkdir("/uploads")
from vrambench.web.calls import Answerer

def measured_runs():
    with open("/benchmark.json", encoding="utf-8") as file:
        return json.load(file)["runs"]

Answerer("/uploads", measured_runs).call
`;

/** @param {string} name */
async function fetched(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`${name}: status ${response.status}`);
  return response.text();
}

/** @param {string} address @returns {Promise<(request: string) => Promise<string>>} */
async function start(address) {
  const indexURL = new URL(address, import.meta.url).href;
  postMessage({ progress: "Fetching Python, about 13 MB, once", share: 0.1 });
  const [pyodide, sources] = await Promise.all([
    import(`${indexURL}pyodide.mjs`).then((/** @type {typeof import("pyodide")} */ module) =>
      module.loadPyodide({ indexURL }),
    ),
    fetched("python.json"),
  ]);
  postMessage({ progress: "Loading vrambench", share: 0.5 });
  for (const [name, text] of Object.entries(JSON.parse(sources))) {
    pyodide.FS.mkdirTree(`/packages/${name.replace(/\/[^/]*$/, "")}`);
    pyodide.FS.writeFile(`/packages/${name}`, text);
  }
  const call = pyodide.runPython(START);
  postMessage({ progress: "Making the first forecast", share: 0.8 });
  let hasRuns = false;
  return async (request) => {
    if (!hasRuns && JSON.parse(request).want === "near") {
      pyodide.FS.writeFile("/benchmark.json", await fetched("benchmark.json"));
      hasRuns = true;
    }
    return call(request);
  };
}

/** @type {ReturnType<typeof start> | undefined} */
let started;

addEventListener("message", async ({ data }) => {
  try {
    started ??= start(data.pyodide);
    postMessage({ answer: await (await started)(data.request) });
  } catch (error) {
    const cause = String(error).slice(-300);
    postMessage({ failed: `Python stopped, or could not be loaded from ${data.pyodide} (${cause}).` });
  }
});
