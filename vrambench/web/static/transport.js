// The page's one call, to the server or to Python in a worker.

/** @typedef {(request: string) => Promise<string>} Send */
/** @typedef {(words: string, share: number) => void} Progress */

const LIMIT_MS = 180_000;

/** @param {string} name @returns {Send} */
function overHttp(name) {
  return async (body) => {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`call/${name}`, { method: "POST", headers, body }).catch(() => {
      throw new Error("the server does not answer. Start it again with `vrambench web`, then try again.");
    });
    return response.text();
  };
}

/** The worker starts with the first call, and again after one that fails or overruns.
 * @param {string} pyodide @param {Progress} progress @returns {Send} */
function inWorker(pyodide, progress) {
  /** @type {Worker | undefined} */
  let running;
  return (request) =>
    new Promise((resolve, reject) => {
      running ??= new Worker("worker.js", { type: "module" });
      const worker = running;
      const fail = (/** @type {string} */ why) => {
        clearTimeout(timer);
        worker.terminate();
        running = undefined;
        reject(new Error(why));
      };
      const timer = setTimeout(fail, LIMIT_MS, "the work took too long. The command line has no time limit.");
      worker.onerror = () => fail("Python cannot start in this browser. `vrambench web` needs none.");
      worker.onmessage = ({ data }) => {
        if (data.progress) return progress(data.progress, data.share);
        if (data.failed) return fail(data.failed);
        clearTimeout(timer);
        resolve(data.answer);
      };
      worker.postMessage({ pyodide, request });
    });
}

/** @param {Blob} blob @returns {Promise<string>} */
function base64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(",")[1] ?? "");
    reader.onerror = () => reject(new Error("a file cannot be read, or has changed. Give it again."));
    reader.readAsDataURL(new Blob([blob]));
  });
}

/** Calls in a lane are answered in turn. Searches have their own, so that no forecast waits for one. */
export class Lane {
  #send;
  #maxBytes;
  #sent = new Set([""]);
  /** @type {Promise<unknown>} */
  #last = Promise.resolve();

  /** @param {"quick" | "search"} name @param {Catalog} catalog @param {Progress} [progress] */
  constructor(name, catalog, progress = () => {}) {
    this.#send = catalog.pyodide ? inWorker(catalog.pyodide, progress) : overHttp(name);
    this.#maxBytes = catalog.max_file_bytes;
  }

  /** Null if the call is no longer `wanted` when its turn comes.
   * @template {keyof Answers} W
   * @param {Call & {want: W}} call
   * @returns {Promise<Answer<W> | null>} */
  call(call, wanted = () => true) {
    const answer = this.#last
      .then(() => (wanted() ? this.#exchange(call) : null))
      .catch((error) => ({ error: { message: error.message, missing: ["answer"], variables: [] } }));
    this.#last = answer;
    return answer;
  }

  /** A file's content goes once, and not at all if the answer can only be that it is too large.
   * @param {Call} call @returns {Promise<any>} */
  async #exchange(call, again = false) {
    const uploads = call.files ?? [];
    const fits = uploads.reduce((sum, { blob }) => sum + blob.size, 0) <= this.#maxBytes;
    const files = uploads.map(async ({ name, key, blob }) => {
      const data = fits && (again || !this.#sent.has(key)) ? await base64(blob) : null;
      return { name, key, size: blob.size, data };
    });
    const answer = JSON.parse(await this.#send(JSON.stringify({ ...call, files: await Promise.all(files) })));
    this.#sent = new Set(uploads.map(({ key }) => key));
    return answer.resend && !again ? this.#exchange(call, true) : answer;
  }
}
