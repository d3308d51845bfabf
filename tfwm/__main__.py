import sys

from tfwm.cli.main import main

sys.exit(main())
