import pytest

from tests import browser


@pytest.fixture(scope="module")
def chromium():
    pytest.importorskip("playwright")
    if not browser.executable():
        pytest.skip("needs Chromium")
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def show(chromium, tmp_path):
    """Opens a result's page on a small laptop's screen. Any console error or network request fails the test."""

    def save_and_open(result, **options):
        result.save(tmp_path / "page.html")
        return browser.opened(chromium, tmp_path / "page.html", **{"size": (1280, 720)} | options)

    return save_and_open
