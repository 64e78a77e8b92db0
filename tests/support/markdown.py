"""The code blocks of the manual."""

import re


def read_code_blocks(page, language):
    """Return the text of each fenced block of this language in a Markdown file."""
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
