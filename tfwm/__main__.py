import sys
from pathlib import Path

# Python has put the working directory first, where a file would stand in for any module.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from tfwm.cli.main import main

sys.exit(main())
