"""Keeps Google's libraries from probing the cloud metadata address unless the user needs it."""

import os
import sys

_SWITCH = "NO_GCE_CHECK"
# Marks the switch as ours, for this process and those that it starts.
_SET_HERE = "MTF_SET_NO_GCE_CHECK"


def forbid_cloud() -> None:
    """Keeps Google's libraries from probing for a cloud VM's metadata server.

    It sets the environment variable NO_GCE_CHECK, unless the user has set it already.
    """
    if _SWITCH not in os.environ:
        os.environ[_SWITCH] = os.environ[_SET_HERE] = "True"


def allow_cloud() -> None:
    """Lets Google's libraries probe again after `forbid_cloud`, for a user's bucket or TPU.

    A cloud VM's credentials come from the metadata address.
    """
    if os.environ.pop(_SET_HERE, None):
        os.environ.pop(_SWITCH, None)
        # TensorFlow 2.15 imports this library, which reads the switch only then.
        if client := sys.modules.get("oauth2client.client"):
            setattr(client, _SWITCH, "False")
