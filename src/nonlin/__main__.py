"""`python -m nonlin` is the `nonlin` command."""

from nonlin.cli.app import app

app(prog_name="nonlin")
