"""The reference predictors, by name. Each is imported only when it is used."""

from vrambench.bench.plugins import load_plugin
from vrambench.bench.predictor import Predictor

RULES = {
    "source_label": "vrambench.bench.rules.copying:SourceLabel",
    "always_approve": "vrambench.bench.rules.copying:AlwaysApprove",
    "always_reject": "vrambench.bench.rules.copying:AlwaysReject",
    "donor_copy": "vrambench.bench.rules.copying:DonorCopy",
    "component_regression": "vrambench.bench.rules.learned:ComponentRegression",
    "logistic": "vrambench.bench.rules.learned:Logistic",
    "lightgbm": "vrambench.bench.rules.learned:LightGBM",
    "timeline": "vrambench.bench.rules.timeline:Timeline",
    "shipped": "vrambench.bench.rules.timeline:Shipped",
}


def load_rule(name: str) -> type[Predictor]:
    """A reference rule, an entry point of the group `vrambench.rules`, or `package.module:Class`."""
    rule: type[Predictor] = load_plugin(name, RULES, "vrambench.rules", "predict")
    return rule
