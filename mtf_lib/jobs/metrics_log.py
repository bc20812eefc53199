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

METRICS_FILE = "metrics.jsonl"
# An object store rewrites the whole file for each append.
_REMOTE_FLUSH_SECONDS = 60
# JSON allows these in a string, but some readers of lines would break there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def as_json(record: Mapping[str, Any]) -> str:
    """One line of JSON, with letters as they are. NaN and infinity, which it lacks, become null."""
    plain = json.dumps(record, default=lambda x: x.tolist())  # For NumPy's numbers and arrays.
    finite = json.loads(plain, parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False).translate(_LINE_BREAKS)


def _parse_line(line: bytes) -> dict[str, Any]:
    """The record on a line of `metrics.jsonl`. Empty unless it is an object with a step."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else {}


def read_metrics(folder: str) -> list[dict[str, Any]]:
    """The records in a folder's `metrics.jsonl`, without any line that is not one."""
    content = files.read_if_present(f"{folder}/{METRICS_FILE}") or b""
    return list(filter(None, map(_parse_line, content.splitlines())))


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    """A record's figures but for its step. A list gives one for each entry: name/0, name/1."""
    scalars: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, list):
            scalars |= {f"{name}/{number}": item for number, item in enumerate(value)}
        elif name != "step":
            scalars[name] = value
    return scalars


def _scalar_summary(record: Mapping[str, Any]) -> Any:
    """A record as a TensorBoard summary."""
    values = [tf1.Summary.Value(tag=tag, simple_value=x) for tag, x in scalars_of(record).items()]
    return tf1.Summary(value=values)


class MetricsLog:
    """Appends records of metrics to a folder's `metrics.jsonl` and to its TensorBoard events.

    Opening it drops the lines after step `since`, whose steps will be run again. Without
    `keeps_evaluation`, it also drops the evaluation of that very step.

    Attributes:
        last_step: The highest step in the file when it was opened, or -1.
    """

    file_name = METRICS_FILE

    def __init__(self, folder: str, since: float, keeps_evaluation: bool = True) -> None:
        """Opens a folder's log, and drops the lines after step `since`, which will be run again.

        Without `keeps_evaluation`, the evaluation of that very step goes too.
        """
        self._folder = folder
        self._path = f"{folder}/{self.file_name}"
        # The records that are not yet written, each after the time at which it was added.
        self._pending: list[tuple[float, Mapping[str, Any]]] = []
        self._last_flush_time = time.monotonic()

        def is_kept(line: bytes) -> bool:
            """Whether a line of the file is whole, and from a step that will not be run again."""
            record = _parse_line(line)
            if not line.endswith(b"\n") or record.get("step", 0) > since:
                return False
            return keeps_evaluation or "eval_loss" not in record or record["step"] < since

        lines = (files.read_if_present(self._path) or b"").splitlines(keepends=True)
        kept = list(filter(is_kept, lines))
        dropped = len(lines) - len(kept)
        if dropped:
            log.info("Dropped %d line(s) of %s from after the checkpoint", dropped, self.file_name)
            files.write_atomically(self._path, b"".join(kept))
        self._bytes_written = sum(map(len, kept))
        self._append_failed = False
        self.last_step = max((_parse_line(line).get("step", -1) for line in kept), default=-1)
        self._event_writer: Any = None
        self._restart_step = int(since) + 1 if since < math.inf else None

    def add(self, record: Mapping[str, Any]) -> None:
        """Queues a record, which must have a "step", for the next `flush`."""
        self._pending.append((time.time(), record))

    @property
    def due(self) -> bool:
        """Whether to flush now: records are waiting, and any remote storage has had its pause."""
        pause = _REMOTE_FLUSH_SECONDS if files.is_remote(self._path) else 0
        return bool(self._pending) and time.monotonic() - self._last_flush_time >= pause

    def flush(self) -> None:
        """Writes the queued records, with retries if the storage fails."""
        if self._pending:
            files.retrying(f"write {self._path}", self._append_lines)
            files.retrying(f"write TensorBoard events in {self._folder}", self._append_events)
            self._pending.clear()
            self._last_flush_time = time.monotonic()

    def _append_lines(self) -> None:
        """Appends the queued records to the file. It is safe to call again after a failure."""
        content = "".join(as_json(record) + "\n" for _, record in self._pending).encode()
        if self._append_failed:  # It may have left a part of itself.
            written = files.read_if_present(self._path) or b""
            if len(written) > self._bytes_written:
                files.write_atomically(self._path, written[: self._bytes_written])
        self._append_failed = True
        with files.gfile.GFile(self._path, "ab") as file:
            file.write(content)
        self._append_failed = False
        self._bytes_written += len(content)

    def _append_events(self) -> None:
        """Writes the queued records as TensorBoard events."""
        # The writer is put back only on success, so that after a failure a new file is begun.
        writer = self._event_writer
        self._event_writer = None
        events = [
            tf1.Event(wall_time=wall_time, step=record["step"], summary=_scalar_summary(record))
            for wall_time, record in self._pending
        ]
        if writer is None:
            writer = event_writer(self._folder)
            if self._restart_step is not None:  # TensorBoard drops what it had from there on.
                start = tf1.SessionLog(status=tf1.SessionLog.START)
                events.insert(0, tf1.Event(step=self._restart_step, session_log=start))
        for event in events:
            writer.write(event.SerializeToString())
        writer.flush()
        self._event_writer = writer
        self._restart_step = None

    def close(self) -> None:
        self.flush()
        if self._event_writer is not None:
            files.retrying(f"write TensorBoard events in {self._folder}", self._event_writer.close)


class SamplesLog(MetricsLog):
    """The same for some of the texts that an objective on policy has sampled."""

    file_name = "training_samples.jsonl"

    def _append_events(self) -> None:
        """Writes nothing, since these records are no scalars."""
