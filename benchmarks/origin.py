"""Names the code and the machine that a result comes from."""

import platform
import subprocess
from pathlib import Path


def commit() -> str:
    """Returns the checkout's commit, with "-dirty" if the library differs from it."""
    root = Path(__file__).parents[1]
    try:
        name = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=root, text=True)
        changes = subprocess.check_output(["git", "status", "--porcelain", "keras_noisy"], cwd=root)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return name.strip() + ("-dirty" if changes else "")


def processor() -> str:
    cpu_info = Path("/proc/cpuinfo")
    for line in cpu_info.read_text().splitlines() if cpu_info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown"
