import html
import re

import pytest

import facet_dask as fd


@pytest.fixture
def report_text(tmp_path):
    """Writes a report, and gives the words of its body or of one section."""

    def write(adata, section=None, **options):
        fd.write_report(adata, path := tmp_path / "page.html", **options)
        part = rf'<section id="{section}">(.*?)</section>' if section else "<body>(.*)</main>"
        found = re.search(part, path.read_text("utf-8"), re.S)[1]
        found = re.sub(r"</?(wbr|b)\b.*?>", "", found)
        return " ".join(html.unescape(re.sub("<.*?>", " ", found)).split())

    return write
