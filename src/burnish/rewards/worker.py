"""The program of a worker process. It has one thread, so that functions can use signals."""

import asyncio
import faulthandler
import io
import os
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from burnish.errors import InputError
from burnish.rewards.calls import Outcome
from burnish.rewards.conventions import Convention
from burnish.rewards.process import WorkerProcess
from burnish.rewards.protocol import Begin, Description, Finish, Setup, receive, send
from burnish.rewards.specs import resolve
from burnish.rewards.state import Mirror
from burnish.rewards.versions import version_of


def main(channel_fd: int, trace_fd: int) -> None:
    WorkerProcess.is_this_process = True
    channel = socket.socket(fileno=channel_fd)
    os.set_inheritable(channel_fd, False)
    os.set_inheritable(trace_fd, False)
    faulthandler.enable(trace_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR2, trace_fd, all_threads=False, chain=True)
    # A scheduler signals every process of a job, and it is for the trainer to decide what follows.
    # SIG_IGN would pass on to the programs that a function starts.
    handlers = {each: signal.signal(each, lambda *_: None) for each in (signal.SIGINT, signal.SIGTERM)}

    def after_fork() -> None:
        channel.close()
        faulthandler.disable()
        while handlers:
            signal.signal(*handlers.popitem())

    os.register_at_fork(after_in_child=after_fork)
    with suppress(ConnectionError):
        _Server(channel).serve()


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._functions: dict[str, Callable[..., Any]] = {}
        self._state = Mirror()
        self._held: dict[int, tuple[Outcome, Awaitable[Any]]] = {}
        self._loop = asyncio.new_event_loop()

    def serve(self) -> None:
        try:
            send(self._channel, self._load(receive(self._channel)))
        except InputError as error:
            send(self._channel, str(error))
            return
        while True:
            match receive(self._channel):
                case Begin() as request:
                    send(self._channel, self._begin(request))
                case Finish(timeout):
                    self._loop.run_until_complete(self._finish(timeout))

    def _load(self, setup: Setup) -> dict[str, Description]:
        sys.path[:], sys.argv[:] = setup.path, setup.argv
        specs, descriptions = pickle.Unpickler(io.BytesIO(setup.specs)), {}
        for name in setup.names:
            try:
                spec = specs.load()
            except Exception as error:
                raise InputError(
                    f"The reward '{name}' cannot be rebuilt in a worker ({type(error).__name__}: {error}). "
                    "Give it as file.py:name, or use --reward-workers 0."
                ) from error
            reward = resolve(spec, trust_remote_code=False)
            self._functions[name] = reward.function
            descriptions[name] = Description(
                Convention(reward.function, name), reward.reference, version_of(reward.function)
            )
        return descriptions

    def _begin(self, request: Begin) -> Outcome | None:
        call = request.call
        if request.news:
            self._state.update(request.news)
        outcome = Outcome(len(call.rows), call.per_sample)
        awaitable = outcome.begin(self._functions[call.reward], call, self._state.copies)
        if awaitable is None:
            return outcome
        self._held[request.key] = (outcome, awaitable)
        return None

    async def _finish(self, timeout: float) -> None:
        # Calls may be queuing behind a semaphore, so none is late while others keep finishing.
        timer = self._loop.call_later(timeout, send, self._channel, None)

        async def finish(key: int, outcome: Outcome, awaitable: Awaitable[Any]) -> None:
            nonlocal timer
            await outcome.finish(awaitable)
            send(self._channel, (key, outcome))
            timer.cancel()
            timer = self._loop.call_later(timeout, send, self._channel, None)

        held, self._held = self._held, {}
        await asyncio.gather(*(finish(key, *each) for key, each in held.items()))
        timer.cancel()
