"""`vrambench protocol collect`."""

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument, say


def command(folder: StudyArgument, as_json: JsonFlag = False) -> None:
    """Judge every run again from its raw evidence, score the sealed predictions, and write results.json."""
    from vrambench.report.study import print_results
    from vrambench.study.collecting import collect_study, results_of
    from vrambench.study.design import read_protocol
    from vrambench.study.layout import PROTOCOL, RESULTS, SEAL, locate, own_study
    from vrambench.study.opening import open_study

    found = locate(folder)
    imported = not (found / SEAL).exists() and read_protocol(found / PROTOCOL).imported
    results = results_of(open_study(found)) if imported else collect_study(own_study(folder))
    if as_json:
        print_json(results)
        return
    print_results(results)
    if not imported:
        say(f"Results: {found / RESULTS}")
