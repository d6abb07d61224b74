"""`vrambench protocol inputs`."""

import json

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument


def command(folder: StudyArgument, as_json: JsonFlag = False) -> None:
    """List what is to be predicted, for an estimator of your own: a query_id and a job on each line."""
    from vrambench.study.opening import open_study

    targets = open_study(folder).matrix.targets
    rows = [{"query_id": target.configuration_id, "job": target.job.to_dict()} for target in targets]
    if as_json:
        print_json({"queries": rows})
        return
    for row in rows:
        print(json.dumps(row))
