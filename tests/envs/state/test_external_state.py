"""State that no Python object of an env holds: a restore names it, or a replay reveals it."""

import contextlib
import ctypes
import importlib
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

import pytest

import covey
from stateful_envs import ActionNoise, MemoryWrapper, WalkEnv, make_stack, recover_env

EXTENSION_SOURCE = """
#include <Python.h>
static long count;
static PyObject *increment(PyObject *self, PyObject *unused) { return PyLong_FromLong(++count); }
static PyMethodDef methods[] = {{"increment", increment, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native_counter", 0, -1, methods};
PyMODINIT_FUNC PyInit_native_counter(void) { return PyModule_Create(&module); }
"""


class TextFileCounter(MemoryWrapper):
    def update_memory(self, reward):
        count = int(Path("state").read_text()) if Path("state").exists() else 0
        Path("state").write_text(str(count + 1))
        return count // 10**6


class DatabaseCounter(MemoryWrapper):
    def update_memory(self, reward):
        with contextlib.closing(sqlite3.connect("state", autocommit=True)) as connection:
            connection.executescript("PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS steps(reward)")
            return connection.execute("INSERT INTO steps VALUES (?)", [reward]).lastrowid // 10**6


class LibraryCounter(MemoryWrapper):
    def update_memory(self, reward):
        return ctypes.CDLL(None).rand() < 0


class FileUser(MemoryWrapper):
    """Reads a constant file, appends to a log, and reads back its scratch files."""

    def update_memory(self, reward):
        with Path("log").open("a") as log, tempfile.NamedTemporaryFile(dir=".") as file:
            log.write(Path(file.name).read_text() + str(reward))
        Path("scratch").write_text(str(reward))
        return float(Path("scratch").read_text()) + int(Path("level").read_text())


@pytest.mark.parametrize(
    ("wrapper", "reason"),
    [
        (TextFileCounter, "the env's steps read state, whose content has changed"),
        (DatabaseCounter, "the env's steps read state, whose content has changed"),
        (LibraryCounter, "a snapshot cannot read the state of a library that the env loads"),
    ],
)
def test_restore_names_external_state_before_it_has_an_effect(wrapper, reason):
    recovery = recover_env(make_stack(WalkEnv, wrapper), step_count=20, later_step_count=5)

    assert recovery.failure == (reason, False)
    assert recovery.verdict.failure == recovery.failure


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_restore_names_extension_module_whose_function_the_env_calls(monkeypatch):
    Path("native_counter.c").write_text(EXTENSION_SOURCE)
    include_flag = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["cc", "-shared", "-fPIC", include_flag, "native_counter.c", "-onative_counter.so"], check=True
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(globals(), "native_counter", importlib.import_module("native_counter"))
    del sys.modules["native_counter"]

    class ExtensionCounter(MemoryWrapper):
        def update_memory(self, reward):
            return native_counter.increment() // 10**6  # noqa: F821

    recovery = recover_env(make_stack(WalkEnv, ExtensionCounter), step_count=20, later_step_count=5)

    assert (
        recovery.failure.reason == "a snapshot cannot read the state of the extension module native_counter"
    )


@pytest.mark.slow
def test_resume_is_exact_until_a_file_that_steps_read_is_edited(train):
    env = make_stack(WalkEnv, FileUser)
    Path("level").write_text("1")
    train(env, steps=256, out="run")

    unchanged = covey.resume("run", env, steps=384, workers=0, quiet=True).summary
    Path("level").write_text("2")
    edited = covey.resume("run", env, steps=512, workers=0, quiet=True).summary

    assert unchanged["inexact_because"] == []
    assert edited["inexact_because"] == ["the env's steps read level, whose content has changed"]


def test_check_and_recovery_agree_on_native_object_that_only_the_first_step_creates():
    class FirstStepLock(MemoryWrapper):
        step_count = 0

        def update_memory(self, reward):
            if self.step_count == 0:
                self.lock = threading.Lock()
            self.step_count += 1
            return 0

    recovery = recover_env(make_stack(WalkEnv, FirstStepLock), step_count=2100, restore_count=2)

    assert recovery.failure == recovery.verdict.failure


def test_restore_replays_wrapper_state_around_native_object_that_step_creates():
    class LazyLock(MemoryWrapper):
        lock = None

        def update_memory(self, reward):
            self.lock = self.lock or threading.Lock()
            return 0

    recovery = recover_env(make_stack(WalkEnv, LazyLock, ActionNoise))

    assert recovery.failure is None
    assert recovery.verdict.failure is None
    assert recovery.has_same_steps
