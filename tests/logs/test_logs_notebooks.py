import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.errors import InputError
from vrambench.logs import LogScanner, diagnose_file
from vrambench.logs.stream import notebook_outputs

OOM = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
HEAD = "OutOfMemoryError                          Traceback (most recent call last)"
PATH = "/usr/lib/python3/dist-packages/trl/trainer/grpo_trainer.py"
ARGUMENTS = "(self, ref_per_token_logps, save_model)"
# The heading of a frame, and the mark of the line that ran.
SPELLINGS = {
    "IPython 7": (f"{PATH} in {{}}{ARGUMENTS}", "--> 101"),
    "IPython 7, coloured": (
        f"\x1b[0;32m{PATH}\x1b[0m in \x1b[0;36m{{}}\x1b[0;34m{ARGUMENTS}\x1b[0m",
        "\x1b[0m\x1b[0;32m--> 101\x1b[0;31m",
    ),
    "IPython 8": (f"File {PATH}:101, in GRPOTrainer.{{}}{ARGUMENTS}", "--> 101"),
    "IPython 9, coloured": (
        f"\x1b[36mFile \x1b[39m\x1b[32m{PATH}:101\x1b[39m, in \x1b[36mGRPOTrainer.{{}}\x1b[39m{ARGUMENTS}",
        "\x1b[32m--> \x1b[39m\x1b[32m101\x1b[39m",
    ),
    "Windows": (f"File C:\\My Work\\trl\\GRPOTrainer.py:101, in GRPOTrainer.{{}}{ARGUMENTS}", "--> 101"),
    "Colab, copied": (f"[{PATH}](https://localhost:8080/#) in {{}}{ARGUMENTS}", "--> 101"),
    "JupyterLab, copied": (f"File [{PATH}:101](http://localhost/lab#line=100), in T.{{}}()", "--> 101"),
    "VS Code": (f"File {PATH}:101, in T.{{}}{ARGUMENTS}", f"--> <a href='file://{PATH}?line=100'>101</a>"),
}
CELLS = [
    "Cell In[7], line 2",
    "Cell In [7], line 2",
    "Input In [7], in <cell line: 2>()",
    "<ipython-input-7-3435b262f1ae> in <module>",
    "/tmp/ipython-input-77.py in <cell line: 0>()",
]


def frames(calls, spelling="IPython 8", cell=CELLS[0]):
    heading, arrow = SPELLINGS[spelling]
    lines = [HEAD, cell, "      1 trainer = GRPOTrainer(model)", "----> 2 trainer.train()", ""]
    for function, statement in calls:
        lines += [heading.format(function), "    100     self.llm.wake_up()", f"{arrow}     {statement}"]
        lines += ["    102     self._save_checkpoint()", ""]
    return lines


def diagnosis(*lines):
    scanner = LogScanner()
    scanner.feed("\n".join(lines))
    return scanner.diagnosis()


UPDATE = [("training_step", "loss = f(x)"), ("compute_loss", "y = model(x)")]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("calls", "stage"),
    [
        (UPDATE, "actor_update"),
        ([("training_step", "f()"), ("_generate", "g()")], "rollout"),
        ([("_generate_and_score_completions", "ref_per_token_logps = f()")], "reference_logprob"),
        ([("_generate", "self.vllm_generation.sync_weights()")], "weight_sync"),
        ([("forward", "f()")], None),
    ],
)
def test_only_the_lines_that_ran_give_the_stage(spelling, calls, stage):
    found = diagnosis(*frames(calls, spelling), OOM)
    assert (found.kind, found.stage, found.evidence) == ("torch_oom", stage, OOM)
    assert "actor_rollout_ref" not in " ".join(found.advice)


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_is_a_frame(cell):
    assert diagnosis(*frames(UPDATE, cell=cell), OOM).stage == "actor_update"
    assert diagnosis(HEAD, cell, "----> 1 trainer = GRPOTrainer(model)", OOM).stage == "initializing"


def test_colabs_folded_frames():
    def folded(function):
        return diagnosis(*frames([]), "23 frames", f"/torch/x.py in {function}(t)", "--> 9     f()", OOM)

    assert (folded("_engine_run_backward").stage, folded("_engine_run_backward").notes) == (
        "actor_update",
        (),
    )
    assert folded("linear").stage is None
    assert "Unfold" in folded("linear").notes[0]


def test_a_copy_that_lacks_its_last_line():
    found = diagnosis(*frames(UPDATE))
    assert (found.outcome, found.kind) == ("memory_failure", "torch_oom")


def notebook(*outputs):
    source = ["# RuntimeError: CUDA out of memory\n", "print(result['train_runtime'])"]
    cells = [{"cell_type": "markdown", "source": "Killed"}]
    cells += [{"cell_type": "code", "source": source, "outputs": [output]} for output in outputs]
    return {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}


def bar(label):
    html = ["<div>\n", "      <progress></progress>\n", f"      [{label}, Epoch 0/1]\n", "</div>"]
    return {"output_type": "display_data", "data": {"text/html": html, "text/plain": "<HTML object>"}}


RAISED = {
    "output_type": "error",
    "ename": "OutOfMemoryError",
    "evalue": OOM.partition(": ")[2],
    "traceback": ["\n".join(frames(UPDATE, "IPython 7, coloured"))],
}
CRASHED = notebook({"output_type": "stream", "text": ["café\n"]}, bar(" 13/500 03:05 < 1:20:00"), RAISED)
SAVED = {
    "Jupyter": json.dumps(CRASHED, indent=1, ensure_ascii=False).encode(),
    "one line": json.dumps(dict(reversed(CRASHED.items()))).encode(),
    "UTF-16": json.dumps(CRASHED, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(json.dumps(CRASHED).encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_notebook(form, tmp_path):
    (tmp_path / "run").write_bytes(SAVED[form])
    found = diagnose_file(tmp_path / "run")
    assert (found.kind, found.stage, found.evidence, found.last_step) == (
        "torch_oom",
        "actor_update",
        OOM,
        12,
    )


@pytest.mark.parametrize(
    ("label", "outcome"), [("500/500 13:05:04", "ran"), (" 13/500 03:05 < 1:20:00", "undetermined")]
)
def test_a_notebooks_source_is_no_evidence(label, outcome, tmp_path):
    (tmp_path / "run.ipynb").write_text(json.dumps(notebook(bar(label)), indent=1))
    assert diagnose_file(tmp_path / "run.ipynb").outcome == outcome


def test_a_damaged_or_huge_notebook_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "run.ipynb"
    path.write_bytes(SAVED["Jupyter"][:-40])
    with pytest.raises(InputError, match=r"run\.ipynb, line \d+: not a whole notebook"):
        diagnose_file(path)
    monkeypatch.setattr("vrambench.logs.stream.MAX_BYTES", 100)
    with pytest.raises(InputError, match="output as text"):
        diagnose_file(path)


KEYS = st.sampled_from(["outputs", "output_type", "text", "data", "text/html", "traceback", "evalue"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["error", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_any_output_is_text_or_a_clear_error(output):
    try:
        texts = list(notebook_outputs([json.dumps(notebook(output)).encode()], "n.ipynb"))
    except InputError as error:
        texts = [f"{error}\n"]
    assert all(text.endswith("\n") for text in texts)
