"""Fail if the built site has a dead link, an outside script, raw TeX or a traceback."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


@cache
def parse(page: Path) -> BeautifulSoup:
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


def faults(page: Path) -> Iterator[str]:
    for tag in parse(page).select("a[href], link[href], script[src], img[src]"):
        address = str(tag.get("href") or tag.get("src") or "")
        url = urlsplit(address)
        if url.scheme:
            if tag.name != "a" and url.scheme != "data":
                yield f"needs the network for {address}"
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        if not target.exists() or target.suffix == ".ipynb":
            yield f"dead link {address}"
        elif url.fragment and not parse(target).find(id=unquote(url.fragment)):
            yield f"dead anchor {address}"

    body = parse(page).main
    if body and "Traceback (most recent call last)" in body.get_text():
        yield "shows a traceback"
    for text in body.find_all(string=re.compile(r"\$|\\[a-z]{2,}")) if body else []:
        if not text.find_parent(["code", "pre", "style", "script"]) and not text.find_parent(
            class_="math"
        ):
            yield f"raw TeX in {text.strip()[:60]!r}"


if __name__ == "__main__":
    pages = sorted(Path(sys.argv[1]).resolve().rglob("*.html"))
    found = [f"{page}: {fault}" for page in pages for fault in faults(page)]
    if found or not pages:
        sys.exit("\n".join(found) or "The site has no pages.")
    print(f"{len(pages)} pages checked.")
