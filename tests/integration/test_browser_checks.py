"""The page checks of `tools.browser`, on minimal pages with one known fault each."""

import socket

import pytest

from tools.browser import count_printed_pages, find_page_errors, open_monitored_page

PIXEL_URI = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="
WIDE_TABLE = '<table style="width: {}px"><tr><td>p-value</table>'
# By page name: the page's body, and the prefixes of the expected errors.
FAULTY_PAGES = {
    "logged": ("<script>console.error('oops')</script>", ["console: oops"]),
    "thrown": ("<script>missing()</script>", ["console: missing is not defined"]),
    "link": ('<a href="absent.html">x</a>', ["dead link"]),
    "anchor": ('<a href="#absent">x</a>', ["dead link"]),
    "other_page_anchor": ('<a href="other.html#absent">x</a>', ["dead link"]),
    "image": ('<img alt="ROC" src="data:image/png;base64,">', ["broken image: ROC"]),
    "lazy_image": ('<p style="height: 9000px"></p><img loading="lazy" src="absent.png">', ["console", "broken image"]),
    "too_wide": (WIDE_TABLE.format(900), ["768 px: the page is", "A4: the page is"]),
    "scrolled": (f'<div style="overflow-x: auto">{WIDE_TABLE.format(700)}</div>', ['A4: div "p-value" is clipped']),
    "clipped": ('<p style="overflow: hidden; height: 5px">x</p>', ["1280 px: p", "768 px: p", "A4: p"]),
    "left_overflow": ('<p style="margin-left: -50px">x</p>', ["1280 px: p", "768 px: p", "A4: p"]),
    "label": ('<svg width="20"><text y="20">a long label</text></svg>', ["1280 px: text", "768 px: text", "A4: text"]),
    "closed": (
        f"<details><summary>More</summary>{WIDE_TABLE.format(900)}</details>",
        ["768 px: the page is", "A4: the section 'More' is closed", "A4: the page is"],
    ),
}


def write_page(directory, name, body):
    path = directory / f"{name}.html"
    path.write_text(f'<!doctype html><meta charset="utf-8">{body}', encoding="utf-8")
    return path


def test_find_page_errors_reports_exactly_the_known_faults(browser, tmp_path):
    write_page(tmp_path, "other", '<h1 id="there">x</h1>')
    paths = [write_page(tmp_path, name, body) for name, (body, _) in FAULTY_PAGES.items()]
    actual = find_page_errors(browser, *paths)
    expected = [f"{name}.html: {prefix}" for name, (_, prefixes) in FAULTY_PAGES.items() for prefix in prefixes]
    assert [error[: len(prefix)] for error, prefix in zip(actual, expected, strict=True)] == expected


def test_find_page_errors_accepts_valid_pages(browser, tmp_path):
    write_page(tmp_path, "другая", '<h1 id="там">x</h1>')
    links = f'<a id="top" href="#top">x</a> <a href="другая.html#там">y</a> <img src="{PIXEL_URI}">'
    section = "<details><summary>More</summary><p>text</p></details>"
    print_handlers = {
        "style": "<style>@media print { ::details-content { content-visibility: visible } }</style>",
        "script": "<script>onbeforeprint = () => document.querySelector('details').open = true</script>",
    }
    paths = [write_page(tmp_path, name, links + section + handler) for name, handler in print_handlers.items()]
    assert find_page_errors(browser, *paths) == []


def test_find_page_errors_reports_and_blocks_network_request(browser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/style.css"
        actual = find_page_errors(browser, write_page(tmp_path, "font", f'<link rel="stylesheet" href="{url}">'))
        assert f"font.html: request to the network: {url}" in actual
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("height_mm", "expected"), [(250, 1), (650, 3)])
def test_count_printed_pages_uses_a4(browser, height_mm, expected):
    with open_monitored_page(browser) as (page, _):
        page.set_content(f'<p style="height: {height_mm}mm">x</p>')
        assert count_printed_pages(page) == expected
