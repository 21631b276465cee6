"""Turns LaTeX into MathML while the site is built, so that a browser needs no script to show it."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

logger = logging.getLogger(__name__)

# The converter lays out only the second form of each correctly.
SYNONYMS = {
    r"\{aligned\}": "{align*}",
    r"\\[lr]?Vert(?![a-zA-Z])": r"\\|",
    r"(\\math(?:bb|bf|cal|rm)) +(\w)": r"\1{\2}",
}
# It gives these no space, so that `\log p` would read as one word.
OPERATORS = {
    r"<mi>(log|ln|exp|sin|cos|tan|tanh)</mi>": r'<mo lspace="0.17em" rspace="0.17em">\1</mo>',
    "<mi>&#x0007E;</mi>": "<mo>&#x0223C;</mo>",
}


def replaced(text: str, patterns: dict[str, str]) -> str:
    for pattern, replacement in patterns.items():
        text = re.sub(pattern, replacement, text)
    return text


def as_mathml(latex: str, display: str, node: nodes.Element) -> str:
    mathml = convert(replaced(latex, SYNONYMS), display=display)
    if unknown := re.findall(r"\\[a-zA-Z]+", mathml):
        logger.warning("unknown LaTeX commands: %s", ", ".join(unknown), location=node)
    return replaced(mathml, OPERATORS)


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
