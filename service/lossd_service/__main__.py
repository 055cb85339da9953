"""`python -m lossd_service` is `lossd serve`."""

import sys

from lossd_service.server import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
