"""Lets the caller step an Estimator, which wants to own the loop.

The Estimator runs in a thread, and a hook in it waits between loops for the next order.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np

from mtf_lib.compat.estimator import iterations_variable
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.runners.base import Arrays
from mtf_lib.runners.estimator.wiring import PREDICT, TRAIN, Wiring
from mtf_lib.system import files
from mtf_lib.system.errors import JobError

_ENDLESS = 2**31 - 1
_STOP, _FETCH = "stop", "fetch"
# Time for an Estimator whose session has closed to say why. After a preemption it never does:
# it tries to connect again for ever.
_GRACE_SECONDS = 10


class Driver(tf1.train.SessionRunHook):
    """Runs `wiring`'s step on `batches`, starting from `values`.

    Args:
        loop_size: The most steps that a TPU runs at once. None off a TPU.
    """

    def __init__(
        self,
        estimator: Any,
        wiring: Wiring,
        batches: Iterator[Arrays],
        values: MutableMapping[str, np.ndarray],
        loop_size: int | None,
    ) -> None:
        self._estimator, self._wiring, self._batches = estimator, wiring, batches
        self._values, self._loop_size = values, loop_size
        self._orders: queue.SimpleQueue[int | str] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._coordinator: Any = None
        self._steps_left = self._running = 0
        self._thread = threading.Thread(target=self._run, name="estimator", daemon=True)

    # In the caller's thread.

    def start(self) -> None:
        self._thread.start()

    def _reply(self) -> Any:
        while self._replies.empty() and self._thread.is_alive():
            if self._coordinator and self._coordinator.should_stop():
                self._thread.join(_GRACE_SECONDS)
                break
            try:
                return self._checked(self._replies.get(timeout=0.2))
            except queue.Empty:
                continue
        if self._replies.empty():
            raise JobError("The session has ended: the TPU was preempted, or has restarted.")
        return self._checked(self._replies.get())

    @staticmethod
    def _checked(reply: Any) -> Any:
        if isinstance(reply, tf.errors.OpError):
            raise JobError(f"The step failed: {files.reason(reply)}") from reply
        if isinstance(reply, Exception):
            raise reply
        return reply

    def advance(self, count: int) -> list[Arrays]:
        self._orders.put(count)
        return [self._reply() for _ in range(count)]

    def fetch_variables(self) -> None:
        """Brings `values` up to date."""
        if self._wiring.mode == TRAIN:
            self._orders.put(_FETCH)
            self._reply()

    def stop(self, wait: bool) -> None:
        self._orders.put(_STOP)
        if wait:
            self._thread.join()

    # In the Estimator's thread.

    def _run(self) -> None:
        estimator, input_fn = self._estimator, self._wiring.input_fn
        try:
            if self._wiring.mode == PREDICT:
                for output in estimator.predict(input_fn, hooks=[self]):
                    self._replies.put(output)
            else:
                method: Callable[..., Any] = getattr(
                    estimator, "train" if self._wiring.mode == TRAIN else "evaluate"
                )
                method(input_fn, steps=_ENDLESS, hooks=[self])
        except Exception as error:
            self._replies.put(error)

    def begin(self) -> None:
        if self._loop_size and self._wiring.mode != PREDICT:
            self._iterations = iterations_variable()

    def after_create_session(self, session: tf1.Session, coord: Any) -> None:
        if self._coordinator:  # Its own recovery would go on from older weights, unannounced.
            raise JobError("The session was lost: the TPU was preempted, or has restarted.")
        self._coordinator = coord
        emitted = self._wiring.emitted
        for name, master in emitted.masters.items():
            master.load(self._values[name], session)
            session.run(emitted.copy_to_devices[name])
        if self._wiring.mode == PREDICT:
            batches = list(self._batches)
            # On a TPU, the Estimator reads one more, to carry its signal to stop.
            self._wiring.feed(session, batches + batches[:1])
        elif not self._await_steps(session):
            coord.request_stop()

    def _await_steps(self, session: tf1.Session) -> bool:
        while not self._steps_left:
            order = self._orders.get()
            if order == _STOP:
                return False
            if isinstance(order, int):
                self._steps_left = order
                continue
            for name, copy in self._wiring.emitted.copy_to_masters.items():
                session.run(copy)
                self._values[name] = np.array(session.run(self._wiring.emitted.masters[name]))
            self._replies.put(None)
        return True

    def before_run(self, run_context: Any) -> None:
        if self._wiring.mode != PREDICT:
            self._running = min(self._steps_left, self._loop_size or 1)
            batches = list(itertools.islice(self._batches, self._running))
            self._wiring.feed(run_context.session, batches)
            if self._loop_size:
                self._iterations.load(self._running, run_context.session)

    def after_run(self, run_context: Any, _: Any) -> None:
        if self._wiring.mode != PREDICT:
            for _ in range(self._running):
                self._replies.put(run_context.session.run(self._wiring.next_output))
            self._steps_left -= self._running
            if not self._await_steps(run_context.session):
                run_context.request_stop()
