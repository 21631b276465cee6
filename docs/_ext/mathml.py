"""Turns LaTeX into MathML while the site is built, so that a browser needs no script to show it."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

logger = logging.getLogger(__name__)


def as_mathml(latex: str, display: str, node: nodes.Element) -> str:
    # The converter knows this environment only by its other name.
    mathml = convert(latex.replace("{aligned}", "{align*}"), display=display)
    if unknown := re.findall(r"\\[a-zA-Z]+", mathml):
        logger.warning("unknown LaTeX commands: %s", ", ".join(unknown), location=node)
    return mathml


def visit_inline(translator: HTML5Translator, node: nodes.math) -> None:
    translator.body.append(as_mathml(node.astext(), "inline", node))
    raise nodes.SkipNode


def visit_block(translator: HTML5Translator, node: nodes.math_block) -> None:
    equations = [part for part in node.astext().split("\n\n") if part.strip()]
    translator.body.append(translator.starttag(node, "div", CLASS="equations"))
    translator.body += [*(as_mathml(part, "block", node) for part in equations), "</div>"]
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (visit_inline, None), (visit_block, None))
