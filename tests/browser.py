"""Headless Chromium, for the page's tests, its benchmark and the README's picture."""

import contextlib
import shutil

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def executable():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable(), args=_QUIET)


@contextlib.contextmanager
def opened(browser, path, scheme="light", size=(1400, 1000), scale=1):
    """The page, once drawn. Leaving checks that it logged no error and asked for nothing but itself."""
    page = browser.new_page(
        viewport={"width": size[0], "height": size[1]}, color_scheme=scheme, device_scale_factor=scale
    )
    problems = []
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
    try:
        page.goto(path.as_uri())
        assert not problems
        yield page
        assert not problems
    finally:
        page.close()
