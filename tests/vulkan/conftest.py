"""These tests reach the readers through the command, so they borrow its tests' helpers."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "cli"))
