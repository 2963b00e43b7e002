#!/usr/bin/env bash
# Makes `import farspan` and the `farspan` command of VENV use this checkout, unless PYTHONPATH names another.
# Usage: link_checkout.sh VENV
set -euo pipefail
venv=$1
cd "$(dirname "$0")/.."

site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$PWD/python" > "$site/farspan.pth"
cat > "$venv/bin/farspan.$$" << SCRIPT
#!$venv/bin/python
import sys

from farspan.cli import main

sys.exit(main())
SCRIPT
chmod +x "$venv/bin/farspan.$$"
mv "$venv/bin/farspan.$$" "$venv/bin/farspan"
