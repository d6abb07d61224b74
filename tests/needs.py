"""Skips for what a user may lack, which are failures in CI."""

import os
import shutil
from importlib.util import find_spec

import pytest


def lacking(reason):
    if os.environ.get("VRAMBENCH_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need_modules(*names):
    for name in names:
        if find_spec(name) is None:
            lacking(f"{name} is not installed")


def need_programs(*names):
    for name in names:
        if shutil.which(name) is None:
            lacking(f"{name} is not on the PATH")
