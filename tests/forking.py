"""Runs `python -m MODULE` in a fork of a process that has imported TensorFlow, which saves most of a short command.

The server has imported nothing of rnnt and has run no op. A child has its own process id, signals, environment, working
folder and exit code. It skips only the imports and the interpreter's shutdown.
"""

import ctypes
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import tuning

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tensorflow", "keras"])


class ForkedPython:
    """The part of `subprocess.Popen` that `support.Process` uses.

    Args:
        namespaces_of: The id of a process whose user and network namespaces the child enters, or None.
    """

    def __init__(self, module, arguments, env, cwd, namespaces_of=None):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._outputs:
            path.touch()
        launch = module, arguments, env, os.path.abspath(cwd), namespaces_of, self._outputs
        self._child = _context.Process(target=_run, args=launch)
        self._child.start()
        self.pid = self._child.pid

    @property
    def returncode(self):
        return self._child.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self._child.kill()

    def wait(self, timeout=None):
        self._child.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._child.name, timeout, stderr=self._outputs[1].read_text())
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return tuple(path.read_text() for path in self._outputs)


def _run(module, arguments, env, cwd, namespaces_of, outputs):
    tuning.after_importing_tensorflow()
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    for kind in ("user", "net") if namespaces_of else ():
        if ctypes.CDLL(None, use_errno=True).setns(os.open(f"/proc/{namespaces_of}/ns/{kind}", os.O_RDONLY), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = [cwd, *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv, sys.orig_argv = [module, *arguments], [sys.executable, "-m", module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
