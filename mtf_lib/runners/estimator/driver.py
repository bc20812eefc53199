"""Lets the caller step an Estimator, which wants to own the loop.

The Estimator runs in a thread, and a hook in it waits between loops for the next order.
"""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np

from mtf_lib.compat.estimator import iterations_variable
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.runners.base import Arrays
from mtf_lib.runners.estimator.wiring import PREDICT, TRAIN, Wiring
from mtf_lib.system import files
from mtf_lib.system.errors import JobError

_GROUP_BYTES = 2**28
_ENDLESS = 2**31 - 1
# An order is one of these, or a number of steps to run.
_STOP = "stop"
_FETCH = "fetch"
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
        """Prepares the thread for the Estimator, and the queues of its orders and replies.

        `wiring` has the `input_fn` and `model_fn` of the step to run on `batches`. The variables
        start from `values`, and are copied back into it. `loop_size` is the most steps that a TPU
        runs at once, and None off a TPU.
        """
        self._estimator = estimator
        self._wiring = wiring
        self._batches = batches
        self._values = values
        self._loop_size = loop_size
        self._orders: queue.SimpleQueue[int | str] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._coordinator: Any = None
        self._steps_left = 0
        self._steps_in_loop = 0
        self._thread = threading.Thread(target=self._run_estimator, name="estimator", daemon=True)

    # In the caller's thread.

    def start(self) -> None:
        """Starts the Estimator's thread, which builds the graph and then waits for orders."""
        self._thread.start()

    def _next_reply(self) -> Any:
        """Waits for the Estimator's next reply. Raises its error, or one if its session ends."""
        while self._replies.empty() and self._thread.is_alive():
            if self._coordinator and self._coordinator.should_stop():
                self._thread.join(_GRACE_SECONDS)
                break
            try:
                return self._raise_if_error(self._replies.get(timeout=0.2))
            except queue.Empty:
                continue
        if self._replies.empty():
            raise JobError("The session has ended: the TPU was preempted, or has restarted.")
        return self._raise_if_error(self._replies.get())

    @staticmethod
    def _raise_if_error(reply: Any) -> Any:
        """Returns a reply, unless it is an error from the Estimator's thread, which it raises."""
        if isinstance(reply, tf.errors.OpError):
            raise JobError(f"The step failed: {files.reason(reply)}") from reply
        if isinstance(reply, Exception):
            raise reply
        return reply

    def advance(self, count: int, ahead: int = 0) -> list[Arrays]:
        """Runs `count` more steps, and returns the outputs of each. It starts none `ahead`."""
        self._orders.put(count)
        return [self._next_reply() for _ in range(count)]

    def fetch_variables(self) -> None:
        """Copies the trained variables from the devices into `values`."""
        if self._wiring.mode == TRAIN:
            self._orders.put(_FETCH)
            self._next_reply()

    def stop(self, wait: bool) -> None:
        """Orders the Estimator to stop, and with `wait` waits until it has."""
        self._orders.put(_STOP)
        if wait:
            self._thread.join()

    # In the Estimator's thread.

    def _run_estimator(self) -> None:
        """Runs the Estimator's own loop, with this object as its hook. An error becomes a reply."""
        input_fn = self._wiring.input_fn
        try:
            if self._wiring.mode == PREDICT:
                for output in self._estimator.predict(input_fn, hooks=[self]):
                    self._replies.put(output)
            elif self._wiring.mode == TRAIN:
                self._estimator.train(input_fn, steps=_ENDLESS, hooks=[self])
            else:
                self._estimator.evaluate(input_fn, steps=_ENDLESS, hooks=[self])
        except Exception as error:
            self._replies.put(error)

    def begin(self) -> None:
        """A session hook: finds the variable that sets how many steps the TPU runs in one loop."""
        if self._loop_size and self._wiring.mode != PREDICT:
            self._iterations = iterations_variable()

    def after_create_session(self, session: tf1.Session, coord: Any) -> None:
        """Loads the variables onto the devices. Then feeds a prediction, or waits for an order.

        An order comes from the caller's thread: to run steps, to fetch the variables, or to stop.
        """
        if self._coordinator:  # Its own recovery would go on from older weights, unannounced.
            raise JobError("The session was lost: the TPU was preempted, or has restarted.")
        self._coordinator = coord
        emitted = self._wiring.emitted
        for names in self._in_groups(emitted.masters):
            loads = {name: emitted.masters[name].initializer for name in names}
            session.run(loads, {x.inputs[1]: self._values[name] for name, x in loads.items()})
            session.run([emitted.copy_to_devices[name] for name in names])
        if self._wiring.mode == PREDICT:
            batches = list(self._batches)
            # On a TPU, the Estimator reads one more, to carry its signal to stop.
            self._wiring.feed(session, batches + batches[:1])
        elif not self._await_steps(session):
            coord.request_stop()

    def _await_steps(self, session: tf1.Session) -> bool:
        """Follows orders until there are steps to run. Returns False if it is ordered to stop.

        Orders come from the caller's thread: a number of steps, to fetch the variables, or to stop.
        """
        while not self._steps_left:
            order = self._orders.get()
            if order == _STOP:
                return False
            if order == _FETCH:
                self._copy_variables_back(session)
                self._replies.put(None)
            else:
                self._steps_left = int(order)
        return True

    def _copy_variables_back(self, session: tf1.Session) -> None:
        """Joins the slices of each variable that the step updates, and puts it into `values`."""
        emitted = self._wiring.emitted
        for names in self._in_groups(emitted.copy_to_masters):
            session.run([emitted.copy_to_masters[name] for name in names])
            for name, value in session.run({x: emitted.masters[x] for x in names}).items():
                self._values[name] = np.array(value)

    def _in_groups(self, names: Iterable[str]) -> Iterator[list[str]]:
        """The names of some variables, in groups that one call of the session moves.

        TensorFlow goes over the whole graph for each new call, and a message to a TPU is limited.
        """
        group: list[str] = []
        size = 0
        for name in names:
            master = self._wiring.emitted.masters[name]
            own_size = master.shape.num_elements() * master.dtype.size
            if group and size + own_size > _GROUP_BYTES:
                yield group
                group, size = [], 0
            group.append(name)
            size += own_size
        if group:
            yield group

    def before_run(self, run_context: Any) -> None:
        """Queues the batches for the next loop, and tells a TPU how many steps that has."""
        if self._wiring.mode != PREDICT:
            self._steps_in_loop = min(self._steps_left, self._loop_size or 1)
            batches = list(itertools.islice(self._batches, self._steps_in_loop))
            self._wiring.feed(run_context.session, batches)
            if self._loop_size:
                self._iterations.load(self._steps_in_loop, run_context.session)

    def after_run(self, run_context: Any, _: Any) -> None:
        """Replies with the outputs of each step of the loop, and waits for more steps to run."""
        if self._wiring.mode != PREDICT:
            for _ in range(self._steps_in_loop):
                self._replies.put(run_context.session.run(self._wiring.next_output))
            self._steps_left -= self._steps_in_loop
            if not self._await_steps(run_context.session):
                run_context.request_stop()
