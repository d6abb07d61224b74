"""`protocol new`, `inputs` and `import`: a study before its seal."""

import json
from dataclasses import replace
from functools import partial
from os.path import isfile
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import DataOption, StudyArgument, next_step, pairs
from vrambench.cli.run_options import GRID, option, spread_values
from vrambench.errors import InputError
from vrambench.report.console import say

T = TypeVar("T")

_SEVERAL = GRID | {"--screen-seed": GRID["--seed"], "--predictor": ","}
_ALIASES = {"--seeds": "--seed", "--level": "--config", "--levels": "--config"} | {
    f"{name}s": name for name in ("--config", "--workload", "--model", "--predictor")
}
_option = partial(option, show_default=False)
_JOBS, _RULES = "The jobs; several values as in --seed 1,2,3", "The rules"


class SeveralValues(TyperCommand):
    """Reads `--seed 1,2` and `--seed 1 2` as `--seed 1 --seed 2`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, spread_values(args, _SEVERAL, _ALIASES))


def new(
    folder: StudyArgument,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCRIPT]... [KEY=VALUE]...", help="Your own jobs, and overrides for them all."
        ),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="STUDY", help="Copy a design: a folder, or `example`.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The start of every slot id; else the folder's name.")
    ] = None,
    description: Annotated[str | None, typer.Option(help="What the study asks.")] = None,
    model: Annotated[
        list[str] | None, _option("Hub ids or folders; else Qwen2.5-3B-Instruct.", _JOBS)
    ] = None,
    workload: Annotated[list[str] | None, _option("Such as math; else gsm8k.", _JOBS)] = None,
    config: Annotated[list[str] | None, _option("Levels, c0 to c5; else c2,c3,c4.", _JOBS)] = None,
    gpus: Annotated[list[int] | None, _option("GPU counts, which are paired; else 2.", _JOBS)] = None,
    seed: Annotated[list[int] | None, _option("At least three; else 151,152,153.", _JOBS)] = None,
    screen_seed: Annotated[list[int] | None, _option("Run first, and kept out of the labels.", _JOBS)] = None,
    gpu: Annotated[str | None, _option("Such as H100; else this machine's, or A100-40GB.", _JOBS)] = None,
    verl_version: Annotated[str | None, _option("Else installed, else current.", _JOBS)] = None,
    trl_version: Annotated[str | None, _option("For a TRL script.", _JOBS)] = None,
    vllm_version: Annotated[str | None, _option("Else installed, else the usual.", _JOBS)] = None,
    env: Annotated[list[str] | None, _option("NAME=VALUE, a variable of the scripts.", _JOBS)] = None,
    predictor: Annotated[
        list[str] | None, _option("Rules, profile:NAME, module:Class, or none to seal files only.", _RULES)
    ] = None,
    margin: Annotated[str | None, _option("Memory to keep free; else 2048 MiB.", _RULES)] = None,
    steps: Annotated[int | None, _option("Training steps of each run; else 2.", _RULES)] = None,
    prompts: Annotated[str | None, _option("A Parquet file, a workload, or synthetic.", _RULES)] = None,
    random_weights: Annotated[bool, _option("Download no weights.", _RULES, "--random-weights")] = False,
    timeout: Annotated[
        float | None, _option("Seconds after which a run is ended; else 3600.", _RULES)
    ] = None,
    max_gpu_hours: Annotated[float | None, _option("No run starts once this much is spent.", _RULES)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a study's design to DIR/protocol.json, and show what it would run and cost."""
    from vrambench.catalog.devices import parse_memory_mib
    from vrambench.config.hydra_syntax import split_override
    from vrambench.report.study import print_status
    from vrambench.spec import Versions
    from vrambench.study.axes import Axes
    from vrambench.study.design import Measuring
    from vrambench.study.drafting import copied_design, fresh_design, write_design
    from vrambench.study.opening import open_study
    from vrambench.study.status import status_of

    overrides = tuple(word for word in words or () if split_override(word) and not isfile(word))  # noqa: PTH113
    axes = Axes(
        _distinct([word for word in words or () if word not in overrides]) or (),
        overrides,
        dict(pairs("--env", env)),
        models=_distinct(model) or (),
        workloads=_distinct(workload) or (),
        levels=_distinct(config) or (),
        gpus=_distinct(gpus) or (),
        gpu=gpu,
        versions=Versions(verl_version, trl_version, vllm_version),
    )
    data = str(Path(prompts).resolve()) if prompts and isfile(prompts) else prompts  # noqa: PTH113
    measuring = partial(_with, steps=steps, data=data, random_weights=random_weights or None)
    notes: list[str] = []
    if source:
        design = copied_design(source, axes, notes)
    else:
        design, notes = fresh_design(folder, axes, measuring(Measuring()))
    design = _with(
        design,
        name=name,
        description=description,
        seeds=_distinct(seed),
        screen_seeds=_distinct(screen_seed),
        predictors=() if predictor == ["none"] else _distinct(predictor),
        margin_mib=None if margin is None else parse_memory_mib(margin, gib_below=0),
        measuring=measuring(design.measuring),
        stopping=_with(design.stopping, timeout_s=timeout, max_gpu_hours=max_gpu_hours),
    )
    write_design(folder, design)
    status = status_of(open_study(folder))
    status["notes"] += notes
    if as_json:
        print_json(status)
        return
    print_status(status)
    next_step("seal", folder, f"Wrote {folder / 'protocol.json'}, which you may edit until it is sealed.")


def _distinct(values: list[T] | None) -> tuple[T, ...] | None:
    return tuple(dict.fromkeys(values)) if values else None


def _with(part: Any, **values: Any) -> Any:
    """A copy with the values that were given."""
    return replace(part, **{name: value for name, value in values.items() if value is not None})


def inputs(folder: StudyArgument, as_json: JsonFlag = False) -> None:
    """List what is to be predicted, for an estimator of your own: a query_id and a job on each line."""
    from vrambench.study.opening import open_study

    targets = open_study(folder).matrix.targets
    rows = [{"query_id": target.configuration_id, "job": target.job.to_dict()} for target in targets]
    if as_json:
        print_json({"queries": rows})
        return
    for row in rows:
        print(json.dumps(row))


def import_(
    output: Annotated[Path, typer.Argument(metavar="DIR", help="Each design gets a folder in it.")],
    data: DataOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild the RLVRAMBench decision, estimation and host-capacity designs from their runs."""
    from vrambench.bench.benchmark import open_suite
    from vrambench.study.importing import imported_designs, write_imported

    dataset, suite = open_suite(data)
    designs = imported_designs(dataset, suite.design)
    if not designs:
        raise InputError(f"{data} has no runs of these studies. Leave out --data to use the bundled ones.")
    written = [str(path) for path in write_imported(output, designs)]
    if as_json:
        print_json({"designs": written})
    else:
        say("\n".join(f"Wrote {path}" for path in written))
