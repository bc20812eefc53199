"""The planner's quick estimates for the large models, beside a compiler's figures.

python benchmarks/plan_accuracy.py tpu     # needs the extra [tpu]
python benchmarks/plan_accuracy.py gpu     # needs [cuda], and no GPU
python benchmarks/plan_accuracy.py cpu     # in float32, since that compiler widens bfloat16
python benchmarks/plan_accuracy.py none    # the estimates alone
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

MODELS = {
    "mesh_paper_5b": ("v5e-256", 256),
    "t5_11b": ("v5e-256", 256),
    "dense_70b": ("v5p-1024", 512),
    "switch_1t": ("v5p-1024", 512),
    "llama3_70b": ("v5p-512", 256),
    "mixtral_8x7b": ("v5p-128", 64),
    "deepseek_v3_671b": ("v5p-2048", 1024),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiler", choices=["tpu", "gpu", "cpu", "none"])
    parser.add_argument("models", nargs="*", default=MODELS, help="(default: all)")
    options = parser.parse_args()
    compiler = options.compiler
    for name in options.models:
        topology, devices = MODELS[name]
        flags = {
            "tpu": [f"--topology={topology}", "--compile"],
            "gpu": [f"--topology=h100-{devices}", "--compile"],
            "cpu": ["--gin_param=activation_dtype='float32'", "--compile"],
            "none": [f"--topology={topology}", "--no_compile"],
        }[compiler]
        command = [
            sys.executable,
            "-m",
            "mtf_lib",
            "plan",
            f"--gin_file=large/{name}.gin",
            "--json",
        ]
        with tempfile.TemporaryDirectory() as cache:
            switches = {
                "MTF_CACHE_DIR": cache,
                "JAX_NUM_CPU_DEVICES": str(devices if compiler == "cpu" else 1),
            }
            start = time.perf_counter()
            plan = json.loads(
                subprocess.check_output([*command, *flags], env=os.environ | switches)
            )
        estimated, compiled = plan["estimated"], plan["compiled"]
        seconds = time.perf_counter() - start
        figures = f"{name}: {seconds:.0f} s, {estimated['bytes_per_device'] / 2**30:.2f} GiB"
        figures += f" ({plan['evaluation']['bytes_per_device'] / 2**30:.2f} to evaluate)"
        figures += (
            f", {plan['step_seconds']:.3g} s a step, {plan['tokens_per_second']:,.0f} tokens/s,"
        )
        if compiled:
            ratio = estimated["bytes_per_device"] / compiled["bytes_per_device"]
            sent = [sum(x["collective_bytes"].values()) for x in (estimated, compiled)]
            figures += f" against {compiled['bytes_per_device'] / 2**30:.2f} ({ratio:.2f}); "
            figures += f"collectives {sent[0]:,} against {sent[1]:,} bytes"
        print(figures, flush=True)


if __name__ == "__main__":
    main()
