"""Many forecasts, a line each, written as they come."""

import json
import sys
from collections import Counter
from collections.abc import Iterable

from vrambench.report.console import printable
from vrambench.spec import PREDICTABLE, Forecast, State

_WIDEST_ID = 72
_MOST_LISTED = 20


def write_rows(forecasts: Iterable[tuple[str, Forecast]], id_width: int, *, as_json: bool) -> bool:
    """Write each forecast under its run's id, and say whether all of them fit safely."""
    width = min(max(id_width, len("run_id")), _WIDEST_ID)
    write, all_safe = sys.stdout.write, True
    states: Counter[State] = Counter()
    names, unmodelled = set(), dict[str, None]()
    if not as_json:
        write(f"{'run_id':{width}}  {'state':14}  {'peak MiB':>8}  {'90% interval':>16}  limiting stage\n")
    for run_id, result in forecasts:
        all_safe &= result.safe
        states[result.state] += 1
        names.add(result.constants)
        unmodelled |= dict.fromkeys(result.unmodelled[: _MOST_LISTED - len(unmodelled)])
        write(
            json.dumps({"run_id": run_id} | result.to_dict()) + "\n"
            if as_json
            else _line(run_id, result, width)
        )
    if not as_json:
        counts = ", ".join(f"{states[state]:,} {state.value}" for state in PREDICTABLE)
        local = "".join(f" Calibration: the local profile {name}." for name in names - {"shipped"})
        write(printable(f"\n{counts}.{local}\n"))
        write("".join(f"Not modelled: {part}\n" for part in unmodelled))
    return all_safe


def _line(run_id: str, result: Forecast, width: int) -> str:
    interval = "{:,.0f} to {:,.0f}".format(*result.interval_mib)
    refused = "".join(f" ({check.name})" for check in result.checks if not check.passed)
    refused += " (will not run as written)" if result.refusals else ""
    refused += " (in part not modelled)" if result.unmodelled else ""
    name = " ".join(printable(run_id).split())
    figures = f"{result.state.value:14}  {result.peak_mib:8,.0f}  {interval:>16}"
    return f"{name:{width}}  {figures}  {result.limiting_stage.value}{refused}\n"
