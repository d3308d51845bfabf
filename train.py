"""Trains an agent; the same as `tfwm train`. Try: python train.py --help"""

import sys

from tfwm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
