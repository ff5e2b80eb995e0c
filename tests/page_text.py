"""Reading a page without a browser."""

import base64
import gzip
import html
import json
import re


def unpacked(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def site_file(site, name):
    return unpacked((site / f"lots/{name}.js").read_text().split('"')[3])


def views_in(page):
    """A report's views of lots and of incidents."""
    found = re.search(r'data-part="(.*?)"', page.read_text(encoding="utf-8"))
    return unpacked(found[1]) if found else {"lots": {}, "incidents": {}}


def catalogue_in(page):
    return unpacked(re.search(r'data-catalogue="(.*?)"', page.read_text(encoding="utf-8"))[1])


def plain(markup):
    body = re.sub(r"<(style|script)>.*?</\1>", "", markup, flags=re.S)
    inline = re.sub(r"</?(b|a|span)\b[^>]*>(?=[.,;])", "", body)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inline)).split())


def text_of(page):
    """The page's own text, followed by that of its views."""
    views = views_in(page)
    of_lots = [view["html"] for uses in views["lots"].values() for view in uses]
    return plain(" ".join([page.read_text(encoding="utf-8"), *of_lots, *views["incidents"].values()]))
