"""`python -m lossd` is the `lossd` command."""

from lossd.cli import main

raise SystemExit(main())
