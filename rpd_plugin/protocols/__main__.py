"""The entry point of `python -m rpd_plugin.protocols`."""

from rpd_plugin.cli import main

raise SystemExit(main())
