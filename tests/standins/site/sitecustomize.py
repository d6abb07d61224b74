"""On the path of every test that starts Ray. Its dashboard process queries cloud metadata addresses even
when it is disabled, so here it is never started, and Ray starts only where there is nothing but loopback."""

import gc
import os
import socket
import sys
from importlib.machinery import PathFinder


class WithoutDashboard:
    def find_spec(self, name, path, target=None):
        if name != "ray._private.node":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.Node.start_api_server = no_dashboard

        spec.loader.exec_module = execute_and_patch
        return spec


def no_dashboard(node, **_):
    node._webui_url = ""


if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.stderr.write("this test must run in a network namespace that has only loopback\n")
    os._exit(70)
sys.meta_path.insert(0, WithoutDashboard())
gc.set_threshold(200_000)  # each of a dozen processes imports torch, a quarter faster without collections
