"""A fit's peak memory at one and ten times the demos: `python scripts/bench/dataset_memory.py [DEMO_COUNT]`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# With these settings, the smaller dataset already fills the cache and the head's frames.
CONFIG = {"cache_gb": 0.02, "head": {"frames": 1000}, "plan": "sketch", "modes": "cluster"}
DEFAULT_DEMO_COUNT = 300
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def run_command(*arguments: object) -> float:
    """Run a `gpl` command, and return its peak memory in GB."""
    process = subprocess.Popen([sys.executable, "-m", "gpl_cli", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"gpl {arguments[0]} failed.")
    return usage.ru_maxrss * RSS_UNIT_BYTES / 1e9


def measure_fit_memory(demo_count: int) -> float:
    with TemporaryDirectory() as directory:
        dataset = Path(directory, "demos")
        config_path = Path(directory, "config.yaml")
        config_path.write_text(json.dumps(CONFIG))
        run_command("record", "two-cubes", "--episodes", demo_count, "--out", dataset)
        gigabytes = run_command(
            "fit", "--base=pi0-nano", f"--dataset={dataset}", f"--config={config_path}", f"--out={directory}/run"
        )
    print(f"{demo_count} demos: {gigabytes:.3f} GB")
    return gigabytes


def main() -> None:
    demo_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_DEMO_COUNT
    small_peak = measure_fit_memory(demo_count)
    large_peak = measure_fit_memory(10 * demo_count)
    print(f"Growth: {large_peak / small_peak - 1:.1%}")


if __name__ == "__main__":
    main()
