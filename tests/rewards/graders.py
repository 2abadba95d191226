"""Graders with every kind of fault. They import no torch, so that workers start quickly."""

import asyncio
import ctypes
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

calls = 0


def announce(*pids):
    """Tells a test which processes are busy."""
    Path("pids.tmp").write_text(" ".join(map(str, pids)))
    Path("pids.tmp").rename("pids")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def spin():
    while True:
        pass


def swallow():
    try:
        time.sleep(600)
    except BaseException:
        return 0


def wait_for_child():
    child = subprocess.Popen(["sleep", "600"])
    announce(os.getpid(), child.pid)
    child.wait()


def hold_the_gil():
    child = subprocess.Popen(["sleep", "600"])
    announce(os.getpid(), child.pid)
    re.match("(a+)+$", "a" * 99 + "b")


def fork_and_exit():
    if os.fork() == 0:
        time.sleep(600)
    os._exit(3)


def own_alarm():
    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(600)
    except TimeoutError:
        return 0.5


def signal_itself():
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(each)
    return 1


def chatter():
    print("to stdout")
    os.write(2, b"to stderr\n")
    return len(sys.stdin.read())


def count():
    global calls
    calls += 1
    return calls


ACTIONS = {
    "ok": lambda: 1,
    "none": lambda: None,
    "raise": lambda: 1 / 0,
    "nan": lambda: float("nan"),
    "inf": lambda: float("inf"),
    "text": lambda: "1.0",
    "exit": lambda: os._exit(3),
    "sleep": lambda: time.sleep(600),
    "c_call": lambda: ctypes.PyDLL(None).sleep(600),
    "pid": os.getpid,
    "group": os.getpgrp,
    "torch": lambda: "torch" in sys.modules,
}


def act(completion, action=None):
    """Does what the row's `action`, or else the completion, names."""
    name = action or completion
    return (ACTIONS.get(name) or globals()[name])()


async def act_later(completion):
    await asyncio.sleep(600 if completion == "wait" else 0)
    return act(completion)


def luck(completion):
    return random.random()


def act_on_all(completions):
    return [act(completion) for completion in completions]


def read_state(completion, trainer_state):
    if completion == "step":
        return trainer_state.global_step
    return sum(row["loss"] for row in trainer_state.log_history) if completion == "log" else act(completion)
