"""Where the calls of one answer run."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from tercet.training.step3_rlhf_finetuning.user_code import without_exit

Errand = tuple[Callable[[], Any], Future[Any]]


class Desk:
    """An environment lives in one thread from its start, since things like a database connection must."""

    def __init__(self) -> None:
        self.environment: Any = None
        self.observation = ""  # what its reset returned
        self.is_spoilt = False  # by a call that may still be running
        self._errands: SimpleQueue[Errand | None] | None = None

    async def run(self, action: Callable[[], Any]) -> Any:
        """In its thread. What an `async` function returns is awaited here."""
        if self._errands is None:
            self._errands = SimpleQueue()
            # An executor's threads are joined at exit, which a call that hangs would block for ever.
            threading.Thread(target=_serve, args=[self._errands], daemon=True).start()
            weakref.finalize(self, self._errands.put, None)
        self._errands.put((action, future := Future[Any]()))
        try:
            return await without_exit(self._result(future))
        except asyncio.CancelledError as error:
            if not (task := asyncio.current_task()) or not task.cancelling():  # the function's own
                raise RuntimeError(repr(error)) from error
            self.is_spoilt = True
            if self.environment is None:  # so nothing has to wait for that thread
                self._errands = None
            raise

    @staticmethod
    async def _result(future: Future[Any]) -> Any:
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result


def _serve(errands: SimpleQueue[Errand | None]) -> None:
    while errand := errands.get():
        _attempt(*errand)
        del errand  # which refers to the desk


def _attempt(action: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except StopIteration as error:  # which a coroutine cannot pass on
            future.set_exception(RuntimeError(repr(error)))
        except (Exception, SystemExit) as error:
            future.set_exception(error)
