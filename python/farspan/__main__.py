import sys

from farspan.cli import main

sys.exit(main())
