"""The data set card that the Hub shows, and that tells `datasets` which tables there are."""

import re
from collections import Counter

from vrambench.dataset.credit import NOTICE
from vrambench.dataset.hub import DEFAULT_REPOSITORY
from vrambench.release.counts import CONTRIBUTED
from vrambench.release.describe import Contents
from vrambench.spec import State

_CARD = """\
---
license: mit
pretty_name: GPU memory of RL training runs
tags:
- gpu-memory
- reinforcement-learning
- verl
- vllm
- vrambench
size_categories:
- {size}
source_datasets:
- {source}
configs:
- config_name: runs
  default: true
  data_files: runs.parquet
- config_name: configurations
  data_files: configurations.parquet
- config_name: stage_peaks
  data_files: stage_peaks.parquet
- config_name: field
  data_files: field/records.parquet
---

# GPU memory of RL training runs

{runs:,} measured runs of {configurations:,} configurations: language models trained with reinforcement \
learning, with generation on the same GPUs. Each says whether the job fitted, and how much memory it took.

```python
from datasets import load_dataset

runs = load_dataset("{repository}", "runs", split="train").to_pandas()
settings = load_dataset("{repository}", "configurations", split="train").to_pandas()
runs.merge(settings, on="configuration_id", suffixes=("", "_of_configuration"))
```

With vrambench, which checks every hash, count and label:

```
vrambench release pull {repository}
vrambench leaderboard --data {repository}
```

## Tables

| Config | A row is | Key |
|---|---|---|
| `runs` | One execution, with its seed, `state` and `observed_peak_mib` | `run_id` |
| `configurations` | A job within one study, with its settings and label; `job` has every setting, as JSON | \
`configuration_id` |
| `stage_peaks` | The peak of one stage of one run | `run_id`, `stage` |
| `field` | One of {field_records:,} published runs, with figures in GiB; `url` is its credit | `id` |

Peaks are MiB on the fullest device. A failed run's peak is where it died, not what it needed. A null is \
unknown, never zero. A label is the worst outcome of at least three seeds, and `unresolved` with fewer. \
`above_margin` means that the job completed within `margin_mib` of the device's capacity. The split is \
called `train` only because it must have a name; the benchmark's tasks are in `tasks/`.

| State | Runs | Configurations |
|---|---|---|
{states}

| GPU | Runs |
|---|---|
{gpus}

## Credit

{credit}

## Licence

{licence}

```
{notice}```
"""
_ORIGINAL = (
    "{count:,} runs were measured by Ondřej Kobza and Jan Šedivý, Czech Technical University in Prague, for "
    "the RLVRAMBench study ([{source}](https://huggingface.co/datasets/{source}), DOI "
    "[10.57967/hf/10780](https://doi.org/10.57967/hf/10780)). Please cite it."
)
_CONTRIBUTED = (
    "{count:,} runs, those whose `panel` is `contributed`, were measured by {who}. User names, host names "
    "and home paths were removed from them."
)
_SIZES = ((1000, "n<1K"), (10_000, "1K<n<10K"), (100_000, "10K<n<100K"), (1_000_000, "100K<n<1M"))


def card_text(contents: Contents, field_records: int) -> str:
    """`README.md`, with its figures counted from the tables."""
    dataset, about = contents.dataset, contents.about
    runs = Counter(run.state for run in dataset.runs)
    labels = Counter(each.state for each in dataset.configurations)
    gpus = Counter(run.job.device.name for run in dataset.runs)
    contributed = sum(run.panel == CONTRIBUTED for run in dataset.runs)
    credit = [_ORIGINAL.format(count=len(dataset.runs) - contributed, source=DEFAULT_REPOSITORY)]
    if contributed:
        who = "; ".join(map(_plain, sorted(set(about.contributors)))) or "other contributors"
        credit.append(_CONTRIBUTED.format(count=contributed, who=who))
    return _CARD.format(
        size=next((name for below, name in _SIZES if len(dataset.runs) < below), "1M<n<10M"),
        source=DEFAULT_REPOSITORY,
        repository=about.repository or "OWNER/NAME",
        runs=len(dataset.runs),
        field_records=field_records,
        configurations=len(dataset.configurations),
        states="\n".join(f"| `{state}` | {runs[state]:,} | {labels[state]:,} |" for state in State),
        gpus="\n".join(f"| {_plain(name)} | {count:,} |" for name, count in sorted(gpus.items())),
        credit="\n\n".join(credit),
        licence="MIT" + (", for the contributed runs too." if contributed else "."),
        notice=NOTICE,
    )


def _plain(text: str) -> str:
    """Someone's text, such that Markdown shows it and does not act on it."""
    return re.sub(r"[\\`*_\[\]<>|&#!]", r"\\\g<0>", " ".join(text.split()))
