"""Every command on local files works in a namespace with no network, and asks for none."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, TINY, TINY_T5
from tests.images import TINY_RESNET

ISOLATED = ["unshare", "--map-root-user", "--net"]
ONE = "--mesh=batch:1"


def can_isolate():
    tools = all(map(shutil.which, ["unshare", "ip", "strace"]))
    return tools and not subprocess.run([*ISOLATED, "true"]).returncode


@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="It needs network namespaces, ip and strace.")
def test_no_command_reaches_beyond_this_machine(tmp_path, pairs_file, image_folders):
    (tmp_path / "a.txt").write_text("after 8\n")
    run, data = "--model_dir=run", f"--data={pairs_file}"
    commands = [
        ["presets", "xmoe"],
        ["prepare", "--data=a.txt", "--output=shards"],
        ["plan", *TINY, "--topology=v5e-4", "--mesh=batch:4"],
        ["train", run, data, *TINY, *TINY_T5, "--steps=2", "--save_every=1", ONE],
        ["launch", "local", "--hosts=2", "--", "train", run, "--steps=3", "--mesh=batch:2"],
        ["eval", run, data, "--max_new_tokens=2", ONE],
        ["sample", run, "--input=a.txt", "--max_new_tokens=2", ONE],
        ["score", run, f"--input={pairs_file}", ONE],
        ["bleu", "--translation=a.txt", "--reference=a.txt"],
        ["inspect", run],
        ["prune", run, "--sparsity=0.5", "--output=pruned", ONE],
        ["average", run, "--last=2", "--output=mean"],
        ["export", run, "--output=exported"],
        ["export", run, "--output=served", "--format=saved_model"],
        ["import", "--from=exported", "--model_dir=back"],
        ["train", "--model_dir=net", f"--data={image_folders}", *TINY_RESNET, "--steps=0", ONE],
        ["classify", "--model_dir=net", f"--input={image_folders}", ONE],
    ]
    lines = [
        "ip link set lo up",
        *(shlex.join([sys.executable, "-m", "mtf_lib", *x]) for x in commands),
    ]
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", "calls"]
    environment = {"PYTHONPATH": str(ROOT), "MTF_CACHE_DIR": f"{tmp_path}/cache"}
    environment |= {"PATH": os.environ["PATH"], "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    result = subprocess.run(
        [*ISOLATED, *traced, "sh", "-ec", "\n".join(lines)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert addresses, "The two hosts must have been seen to meet."
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
