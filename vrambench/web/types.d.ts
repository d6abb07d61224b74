// What the page and `vrambench.web.calls` say to each other.

type Strings = Record<string, string>;
type Tone = "good" | "warn" | "bad" | "none" | "";
type Verdict = { words: string; tone: Tone };

/** A dropped file, or the pasted text. `key` changes with the content. */
type Upload = { name: string; key: string; blob: Blob; text?: string };

/** All that the user has given. It is never changed in place, so that it can be undone. */
interface Job {
  source?: Upload;
  script?: Upload;
  lengths?: Upload;
  companions: Upload[];
  flags: Strings;
  env: Strings;
  overrides: string;
  changes: Strings;
  worst_case: boolean;
  allow_unmodelled: boolean;
  price: string;
  steps: string;
  card?: string;
}

interface Call {
  want: keyof Answers;
  files?: Upload[];
  [field: string]: unknown;
}

type Failure = { message: string; missing: string[]; variables: string[] };
type Answer<W extends keyof Answers> = Partial<Answers[W]> & { error?: Failure };

interface Answers {
  forecast: { forecast: Forecast; diagnosis: Diagnosis };
  assumptions: { deciding: string[]; versions: string[] };
  plan: { plan: Plan };
  map: { map: MapRow };
  near: { runs: Run[] };
  share: { link: string };
  restore: { text: string; worst_case: boolean };
  roles: { files: { name: string; role: "model" | "log" | "companion" | "job"; text: string | null }[] };
}

interface Diagnosis extends Verdict {
  outcome: string;
  details: string;
  evidence: string;
  line: number | null;
  advice: string[];
  notes: string[];
}

type Value = boolean | number | string;

interface Control {
  path: string;
  title: string;
  option: string;
  own: Value;
  value: Value;
  values: Value[];
  first: boolean;
}

interface Stage {
  name: string;
  peak: string;
  time: string;
  over: boolean;
  parts: Record<string, number>;
  terms: { letter: string; name: string; size: string; about: string }[];
}

/** A name that ends in `_at` is a share of the chart's width. */
interface Chart {
  capacity: string;
  capacity_at: number;
  margin: string;
  margin_at: number;
  interval_at: [number, number];
  limiting: string;
  largest: string;
  groups: { letter: string; title: string; colour: string }[];
  stages: Stage[];
}

interface Forecast {
  job: string;
  evidence: string;
  verdict: Verdict;
  reason: string;
  qualifications: Verdict[];
  facts: { title: string; figure: string; unit: string; note: string }[];
  chart: Chart;
  measured: string[][];
  growth: string[];
  pipeline: string[];
  in_log: string[];
  time: string[];
  assumptions: string[];
  variables: string[];
  card_assumed: boolean;
  controls: Control[];
  goals: Strings;
  overrides: string;
  command: string;
  json: {
    evidence: string;
    evidence_notes: string[];
    unmodelled: string[];
    job: { model: { name: string }; device: { name: string } };
  };
}

interface PlanOption {
  verdict: Verdict;
  sentence: string;
  overrides: string;
  costs: string[];
  figures: Strings;
  apply: { overrides: string; flags: Strings };
}

interface Plan {
  notes: string[];
  blocked_by: string[];
  present: Strings;
  sections: { title: string; options: PlanOption[]; table: string[][]; remarks: string[] }[];
  command: string;
}

type Axis = { path: string; title: string; labels: string[] };
type Cell = { changes: Strings; present: boolean; verdict: Verdict; peak: string; time: string };
type MapRow = { across: Axis; down: Axis; cells: Cell[] };

interface Run {
  source: string;
  url: string | null;
  framework: string;
  model: string;
  gpu: string;
  gpus: number | null;
  about: string;
  peak: string;
  verdict: Verdict;
  figures: Record<string, number>;
}

interface Benchmark {
  tracks: { name: string; about: string; headers: string[]; rows: string[][]; notes: string[] }[];
  axes: Strings;
  runs: Run[];
  credit: string[];
}

interface Catalog {
  version: string;
  pyodide: string | null;
  max_file_bytes: number;
  models: string[];
  gpus: string[];
  frameworks: Strings;
  workloads: string[];
  examples: { title: string; name: string | null; text: string | null; flags: Strings }[];
  from_model: Strings;
  starters: Strings;
}

declare const Plotly: {
  react(element: HTMLElement, traces: object[], layout: object, config: object): Promise<unknown>;
};
