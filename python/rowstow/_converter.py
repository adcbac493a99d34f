"""The program through which the library reads Parquet and workbooks."""

import sys
from pathlib import Path

# By its path, so that it imports neither this package nor anything in the working folder.
COMMAND = [sys.executable, str(Path(__file__).absolute().parent / "_formats" / "convert.py")]
