"""Whether bfloat16 is a speed-up on this CPU."""

import os
import re
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


def why_slow() -> str | None:
    """Returns the reason why this CPU multiplies bfloat16 no faster than float32, or None if it is faster."""
    if not _CPU_INFO.exists():
        return "TensorFlow has fast bfloat16 kernels for the CPU only on Linux"
    if not re.search(r"\b(avx512_|amx_)?bf16\b", _CPU_INFO.read_text()):
        return "this CPU has no bfloat16 instructions"
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() in ("0", "false"):
        return "TF_ENABLE_ONEDNN_OPTS turns off oneDNN, which has the fast kernels"
    return None
