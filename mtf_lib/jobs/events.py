"""Files of TensorBoard events."""

import socket
import time
import uuid
from typing import Any

from mtf_lib.compat.tensorflow import tf, tf1


def event_writer(folder: str) -> Any:
    """Opens a new file of TensorBoard events in `folder`, and returns its `TFRecordWriter`."""
    name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
    writer = tf.io.TFRecordWriter(f"{folder}/{name}.{uuid.uuid4().hex[:6]}")
    writer.write(tf1.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    return writer
