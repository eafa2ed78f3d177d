#!/usr/bin/env python3
"""The images' health check: `probe URL` exits with 0 if it answers 200. They have no curl."""

import sys
from urllib.request import ProxyHandler, build_opener

try:
    # Docker hands the host's proxy settings to every container, and a proxy cannot reach this one's loopback.
    build_opener(ProxyHandler({})).open(sys.argv[1], timeout=4)
except OSError as error:
    sys.exit(str(error))
