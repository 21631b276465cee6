"""The directive `command-help`, which shows what `--help` prints for each command."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from typer.main import get_command
from typer.testing import CliRunner

from pyro_mcd import cli


class CommandHelp(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        shown: list[nodes.Node] = []
        for command in get_command(cli.app).commands:
            result = CliRunner().invoke(
                cli.app, [command, "--help"], prog_name="pyro-mcd", catch_exceptions=False
            )
            shown.append(nodes.rubric(text=f"pyro-mcd {command}", ids=[f"pyro-mcd-{command}"]))
            shown.append(nodes.literal_block(result.output, result.output, language="text"))
        return shown


def setup(app: Sphinx) -> None:
    app.add_directive("command-help", CommandHelp)
