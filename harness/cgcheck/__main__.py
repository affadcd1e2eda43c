import sys

from cgcheck.cli import main

sys.exit(main())
