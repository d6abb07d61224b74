"""A search for the largest setting, in the terminal."""

import shlex
from typing import Any

from vrambench.report.console import console, figure_table, in_gib, print_list, say
from vrambench.report.words import counted, pasteable

_OUTCOMES = {
    "within_margin": "fits",
    "above_margin": "above the margin",
    "memory_failure": "out of memory",
    "unresolved": "no outcome",
}


def print_tuning(report: dict[str, Any]) -> None:
    """The trials, the answer with its evidence, and why the search ended."""
    out = console()
    say(report["description"] + (f", with the profile {report['profile']}" if report["profile"] else ""))
    out.print()
    if report["trials"]:
        table = figure_table("", ("Trial", "Setting", "Outcome", "Peak, GiB"), (), names_at=1)
        for number, trial in enumerate(report["trials"], 1):
            peak = in_gib(trial["observed_peak_mib"] if trial["state"].endswith("margin") else None)
            table.add_row(str(number), trial["setting"], _OUTCOMES[trial["state"]], peak)
        out.print(table)
        out.print()
    if report["stop"] == "dry_run":
        _print_setting("It would measure next", report["next"])
        say(f"Forecast: {_forecast(report['next'])}.\n")
    if report["best"] or report["stop"] != "dry_run":
        _print_best(report)
    say(_ending(report), "yellow" if report["stop"] == "trial_without_outcome" else "")
    say(f'"Largest" is {report["largest_means"]}, among {counted(len(report["candidates"]), "setting")}.')
    left_out = {each["run_id"]: each["reason"] for each in report["left_out"]}
    if report["saved_to"]:
        say(f"The trials are now in the profile {report['saved_to']}.")
    elif any(
        trial["state"] != "unresolved" and trial["run_id"] not in left_out for trial in report["trials"]
    ):
        say(f"To let predict and plan learn from them: vrambench calibrate {shlex.quote(report['folder'])}")
    print_list("Left out of the calibration", dict.fromkeys(left_out.values()), out)
    print_list("Missing here", report["missing"], out, "yellow")
    print_list("Not modelled, so only a measured setting is trusted", report["unmodelled"], out, "yellow")
    print_list("Assumptions", report["assumptions"], out, "dim")


def _print_setting(title: str, setting: dict[str, Any]) -> None:
    say(f"{title}: {setting['setting']}", "bold")
    say(pasteable(setting["overrides"], "    ") or "    (the job as it is)", "green")


def _forecast(setting: dict[str, Any]) -> str:
    result = setting["forecast"]
    low, high = map(in_gib, result["interval_mib"])
    return f"{in_gib(result['peak_mib'])} GiB ({low} to {high}); the limit is {in_gib(setting['limit_mib'])}"


def _print_best(report: dict[str, Any]) -> None:
    best, capped = report["best"], report["best_at_caps"]
    if best is None:
        say("No setting is sure to fit.", "bold red")
        return
    so_far = "" if report["stop"] == "sure" else " so far"
    _print_setting(f"The largest setting that fits{so_far}", best)
    if best["runs"]:
        run = max(best["runs"], key=lambda run: run["observed_peak_mib"])
        what = "Measured" if best["basis"] == "measured" else f"Not run itself; {run['setting']} was"
        say(f"{what}: {in_gib(run['observed_peak_mib'])} GiB ({run['run_id']}).")
    else:
        say("Not run itself: the whole interval of its forecast is within the margin.")
    say(f"Forecast for the whole job: {_forecast(best)}.")
    if lengths := report["lengths"]:
        means = (
            f"{lengths['mean_prompt']:,.0f} tokens a prompt and {lengths['mean_response']:,.0f} a response"
        )
        if capped and capped["setting"] == best["setting"]:
            say(f"It holds for a mean of {means}, and at the length caps too.")
        else:
            instead = f"{capped['setting']} is sure to fit" if capped else "none is sure; see --worst-case"
            say(f"It holds for a mean of {means}. If responses grow to their cap, {instead}.", "yellow")
    say("")


def _ending(report: dict[str, Any]) -> str:
    stop, doubtful = report["stop"], counted(report["larger_in_doubt"], "larger setting")
    if stop == "trial_without_outcome":
        last = report["trials"][-1]
        return (
            f"Stopped: the last trial says nothing about memory. {last['reason'] or ''} "
            f"See {last['folder']}; the same command goes on from here."
        )
    if stop == "budget_spent":
        return f"The budget is spent. A larger --budget goes on, with {report['next']['setting']}."
    if stop == "undecided":
        return f"Still in doubt, though tried: {doubtful}. Longer trials (--steps) or --worst-case may tell."
    if stop == "dry_run":
        rehearsal = report["rehearsal"]
        if rehearsal is None:
            return "Nothing was run."
        ended = rehearsal["reason"] or "It completed."
        return f"A rehearsal ran on the CPU; it says nothing about a GPU. {ended} See {rehearsal['folder']}."
    if report["best"] is None:
        return "No micro-batch or gpu_memory_utilization is enough; `vrambench plan` tries other changes too."
    return f"No larger setting is in doubt, after {counted(len(report['trials']), 'trial')}."
