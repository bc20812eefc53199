"""`metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from mtf_lib.compat.tensorflow import tf1
from mtf_lib.jobs.events import event_writer
from mtf_lib.system import files
from mtf_lib.system.progress import log

# An object store rewrites the whole file for each append.
_REMOTE_FLUSH_SECONDS = 60


def as_json(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


def _summary(record: Mapping[str, Any]) -> Any:
    scalars: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, list):
            scalars |= {f"{name}/{number}": item for number, item in enumerate(value)}
        elif name != "step":
            scalars[name] = value
    return tf1.Summary(value=[tf1.Summary.Value(tag=k, simple_value=v) for k, v in scalars.items()])


class MetricsLog:
    """Holds the lines up to step `since`. Later ones are of steps that will be run again."""

    def __init__(self, folder: str, since: float, name: str = "metrics.jsonl") -> None:
        self._folder, self._path = folder, f"{folder}/{name}"
        self._pending: list[tuple[float, Mapping[str, Any]]] = []
        self._flushed = time.monotonic()
        lines = files.retrying(f"read {self._path}", self._read_lines)
        kept = [line for line in lines if _step_of(line) < since + 1]
        if len(kept) < len(lines):
            log.info(
                "Dropped %d line(s) of %s from after the checkpoint", len(lines) - len(kept), name
            )
            files.write_atomically(self._path, b"".join(kept))
        self._size = sum(map(len, kept))
        self.last_step = max(map(_step_of, kept), default=-1)
        self._events: Any = None
        self._restart_step = int(since) + 1 if since < math.inf else None

    def _read_lines(self) -> list[bytes]:
        exists = files.gfile.exists(self._path)
        return files.read_bytes(self._path).splitlines(keepends=True) if exists else []

    def add(self, record: Mapping[str, Any]) -> None:
        self._pending.append((time.time(), record))

    @property
    def due(self) -> bool:
        pause = _REMOTE_FLUSH_SECONDS if files.is_remote(self._path) else 0
        return bool(self._pending) and time.monotonic() - self._flushed >= pause

    def flush(self) -> None:
        if self._pending:
            files.retrying(f"write {self._path}", self._append_lines)
            files.retrying(f"write TensorBoard events in {self._folder}", self._append_events)
            self._pending.clear()
            self._flushed = time.monotonic()

    def _append_lines(self) -> None:
        content = "".join(as_json(record) + "\n" for _, record in self._pending).encode()
        if files.gfile.exists(self._path) and files.gfile.stat(self._path).length > self._size:
            # An append that failed has left a part of itself.
            files.write_atomically(self._path, files.read_bytes(self._path)[: self._size])
        with files.gfile.GFile(self._path, "ab") as file:
            file.write(content)
        self._size += len(content)

    def _append_events(self) -> None:
        writer, self._events = self._events, None  # After a failure, a new file is begun.
        events = [
            tf1.Event(wall_time=t, step=r["step"], summary=_summary(r)) for t, r in self._pending
        ]
        if writer is None:
            writer = event_writer(self._folder)
            if self._restart_step is not None:  # TensorBoard drops what it had from there on.
                start = tf1.SessionLog(status=tf1.SessionLog.START)
                events.insert(0, tf1.Event(step=self._restart_step, session_log=start))
        for event in events:
            writer.write(event.SerializeToString())
        writer.flush()
        self._events, self._restart_step = writer, None

    def close(self) -> None:
        self.flush()
        if self._events is not None:
            files.retrying(f"write TensorBoard events in {self._folder}", self._events.close)
