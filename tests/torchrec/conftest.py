"""Needs torch, FBGEMM and TorchRec, but no GPU. The planner benchmarks' referee is the judge."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks/planner"))
