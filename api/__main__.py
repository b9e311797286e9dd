"""The entry point of `python -m covey`."""

import sys

from covey.core.import_guard import configure_import_path

configure_import_path(sys.argv[1:])  # before other imports, since `-m` puts the working directory first

from covey.cli.commands import run_cli  # noqa: E402

run_cli()
