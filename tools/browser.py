"""Check HTML pages in Chromium for errors and layout defects, on a wide screen, on a narrow screen and in print.

Tests take the `browser` fixture and assert that `find_page_errors(browser, path) == []`. To check any other page:

./run python -m tools.browser PAGE...
"""

import html
import re
import shutil
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Browser, ConsoleMessage, Page, Route, sync_playwright

# Name: (CSS media type, width in pixels). A4 is 180 mm wide between margins of 15 mm.
VIEWPORTS = {"1280 px": ("screen", 1280), "768 px": ("screen", 768), "A4": ("print", 680)}

_DEFAULT_VIEWPORT = {"width": 1280, "height": 800}

# Chromium's toolbar and spare processes take half of the tests' time, and its other services would use the network.
_DISABLED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess,RenderDocument,BackForwardCache,PaintHolding,MediaRouter,OptimizationHints,Translate"
)

_FIND_BROKEN_IMAGES_SCRIPT = """async () => {
  const images = [...document.images].filter(image => image.hasAttribute("src"));
  for (const image of images) image.loading = "eager";
  await Promise.allSettled(images.map(image => image.decode()));
  return images.filter(image => !image.naturalWidth).map(image => image.alt || image.src.slice(0, 60));
}"""
# Returns [URL, whether its target exists] for each link. The second is null for a link to another document.
_LIST_LINKS_SCRIPT = """() => [...document.links].map(link => {
  if (link.href.split("#")[0] !== location.href.split("#")[0]) return [link.href, null];
  return [link.href, !link.hash || !!document.getElementById(decodeURIComponent(link.hash.slice(1)))];
})"""
_FIND_CLOSED_SECTIONS_SCRIPT = """() => [...document.querySelectorAll("details")]
  .filter(section => section.checkVisibility() && !section.open)
  .filter(section => getComputedStyle(section, "::details-content").contentVisibility === "hidden")
  .map(section => section.querySelector("summary")?.textContent.trim())"""
# Closed sections are opened for the measurement, since a reader can open them.
_FIND_OVERFLOWS_SCRIPT = """async () => {
  const describeNode = node => `${node.localName} "${node.textContent.trim().replace(/\\s+/g, " ").slice(0, 40)}"`;
  const errors = [];
  const closedSections = [...document.querySelectorAll("details:not([open])")];
  for (const section of closedSections) section.open = true;
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);  // let the page's resize handlers run
  const pageWidth = document.documentElement.clientWidth;
  const excessWidth = document.documentElement.scrollWidth - pageWidth;
  const visibleNodes = [...document.body.querySelectorAll("*")].filter(node => node.checkVisibility());
  if (excessWidth > 0) {
    const overflowingNode = visibleNodes.find(node => node.getBoundingClientRect().right > pageWidth + 0.5);
    errors.push(`the page is ${excessWidth} px too wide, at ${describeNode(overflowingNode ?? document.body)}`);
  }
  for (const node of visibleNodes) {
    const box = node.getBoundingClientRect();
    const style = getComputedStyle(node);
    if (node.ownerSVGElement) {
      const svgBox = node.ownerSVGElement.getBoundingClientRect();
      const overflow = Math.max(
        svgBox.left - box.left, box.right - svgBox.right, svgBox.top - box.top, box.bottom - svgBox.bottom);
      if (node.localName === "text" && overflow > 1) errors.push(`${describeNode(node)} leaves its drawing`);
    } else if (box.width > 1 && !node.matches("input, select, svg")) {  // a box of 1 px is for screen readers
      const isClippedInX = style.overflowX !== "visible" && node.scrollWidth > node.clientWidth + 1;
      const isClippedInY = style.overflowY !== "visible" && node.scrollHeight > node.clientHeight + 1;
      if (isClippedInX || isClippedInY) errors.push(`${describeNode(node)} is clipped or scrolls`);
      if (box.left < -1) errors.push(`${describeNode(node)} starts left of the page`);
    }
  }
  for (const section of closedSections) section.open = false;
  return errors;
}"""


@contextmanager
def launch_chromium() -> Generator[Browser]:
    """Launch the Chromium on the PATH. Fail if there is none, because a skipped test would go unnoticed."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "The page tests require chromium on the PATH. On Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", f"--disable-features={_DISABLED_FEATURES}"]
        )
        yield browser
        browser.close()


@contextmanager
def open_monitored_page(browser: Browser) -> Generator[tuple[Page, list[str]]]:
    """Yield a page with isolated storage, and a list that collects its console errors and blocked network requests."""
    errors = []

    def block_request(route: Route) -> None:
        errors.append(f"request to the network: {route.request.url}")
        route.abort()

    def record_console_message(message: ConsoleMessage) -> None:
        if message.type in ("error", "warning"):
            errors.append(f"console: {message.text}")

    with browser.new_context(viewport=_DEFAULT_VIEWPORT) as context:
        context.route(re.compile("^https?:"), block_request)
        context.on("console", record_console_message)
        context.on("weberror", lambda error: errors.append(f"console: {error.error.message}"))
        yield context.new_page(), errors


def _is_valid_external_link(url: str) -> bool:
    """Return whether the file and the anchor that `url` names exist. URLs of other schemes are not checked."""
    parts = urlsplit(url)
    if parts.scheme != "file":
        return True
    target_path = Path(unquote(parts.path))
    if not (parts.fragment and target_path.is_file()):
        return target_path.exists()
    anchors = re.findall(r'\sid="([^"]*)"', target_path.read_text(encoding="utf-8"))
    return unquote(parts.fragment) in map(html.unescape, anchors)


def find_open_page_errors(page: Page) -> list[str]:
    """Return the broken images and links of `page` in its current state, and its layout defects in all `VIEWPORTS`."""
    errors = [f"broken image: {name}" for name in page.evaluate(_FIND_BROKEN_IMAGES_SCRIPT)]
    for url, has_target in dict(page.evaluate(_LIST_LINKS_SCRIPT)).items():
        if not (_is_valid_external_link(url) if has_target is None else has_target):
            errors.append(f"dead link: {url}")
    for viewport_name, (media_type, width) in VIEWPORTS.items():
        page.set_viewport_size(_DEFAULT_VIEWPORT | {"width": width})
        page.emulate_media(media=media_type)
        if media_type == "print":
            page.evaluate("dispatchEvent(new Event('beforeprint'))")
            section_titles = page.evaluate(_FIND_CLOSED_SECTIONS_SCRIPT)
            errors += [f"{viewport_name}: the section {title!r} is closed" for title in section_titles]
        errors += [f"{viewport_name}: {error}" for error in page.evaluate(_FIND_OVERFLOWS_SCRIPT)]
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.emulate_media(media="null")
    page.set_viewport_size(_DEFAULT_VIEWPORT)
    return errors


def find_page_errors(browser: Browser, *paths: Path | str) -> list[str]:
    """Load each of `paths`, and return all their errors, each prefixed with its file name."""
    errors = []
    with open_monitored_page(browser) as (page, runtime_errors):
        for path in map(Path, paths):
            page.goto(path.resolve().as_uri())
            content_errors = find_open_page_errors(page)
            errors += [f"{path.name}: {error}" for error in runtime_errors + content_errors]
            runtime_errors.clear()
    return errors


def count_printed_pages(page: Page) -> int:
    """Print `page` to an A4 PDF, and return its number of pages."""
    return len(re.findall(rb"/Type\s*/Page\b", page.pdf(format="A4", prefer_css_page_size=True)))


def main() -> int:
    with launch_chromium() as browser:
        errors = find_page_errors(browser, *sys.argv[1:])
    print("\n".join(errors) or "No errors were found.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
