"""The `rowstow` command: the compiled one, told which Python reads Parquet and workbooks."""

import os
import signal
import sys
from pathlib import Path

from rowstow import _converter


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.environ["ROWSTOW_CONVERTER"] = "\n".join(_converter.COMMAND)
    program = str(Path(__file__).with_name("rowstow"))
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
