"""The entry point of `python -m gpl_cli`, which `accelerate launch` uses."""

from gpl_cli.main import main

raise SystemExit(main())
