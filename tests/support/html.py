"""Parsing of HTML reports."""

from html.parser import HTMLParser

LINK_ATTRIBUTES = ("src", "href")


class ParsedPage(HTMLParser):
    """The contents of the HTML file at `path`.

    Attributes:
        tags: The name of each start tag, in order.
        links: The value of each `src` and `href` attribute.
        text: All text between the tags, unescaped.
    """

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            if name in LINK_ATTRIBUTES:
                self.links.append(value)

    def handle_data(self, data):
        self.text += data
