"""The page, in headless Chromium. `opened` fails a test on any console error or network request."""

import pytest

import fxcost
from fxcost.records.units import format_bytes, format_count, format_seconds
from tests import browser
from tests.render.test_exports import IDS, NAMES, Tower, oddly_named, tower

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(not browser.executable(), reason="needs Chromium")


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def show(chromium, tmp_path):
    def save_and_open(result, **options):
        result.save(tmp_path / "page.html")
        return browser.opened(chromium, tmp_path / "page.html", **options)

    return save_and_open


def closed_boxes(page):
    return [box.get_attribute("data-label") for box in page.locator(".box:not(.open)").all()]


def detail(page, name):
    return page.locator(f"#details dt:text-is('{name}') + dd").text_content()


def test_the_first_view_gives_the_answer(show):
    report = tower()
    with show(report) as page:
        assert closed_boxes(page) == ["embedding", "blocks.0…23 ×24", "head"]
        assert page.locator("#graph .edge text").all_text_contents() == ["f32[8,5,16]"] * 2
        facts = page.locator("#facts").text_content()
        assert f"{report.params:,}" in facts and format_seconds(report.step_time) in facts and "fits in" in facts
        assert detail(page, "Forward MACs") == f"{report.forward.macs:,}"
        assert f"peak {format_bytes(report.memory.peak)}" in page.locator("#memory").text_content()
        assert page.locator("#roofline circle").count() > 2


def test_a_block_opens_down_to_its_ops(show):
    report = tower()
    with show(report) as page:
        for label in ("blocks.0…23 ×24", "blocks.1", "up"):
            page.locator(f".box[data-label='{label}'] > .name").click()
        assert {"blocks.23", "norm", "relu", "add"} <= set(closed_boxes(page))
        assert page.locator("#selected").text_content() == "blocks.1.up (Linear)"
        assert detail(page, "Forward MACs") == f"{report.modules['blocks.1.up'].forward.macs:,}" == "40,960"
        assert (detail(page, "Bound by"), detail(page, "Measured")) == ("launch", "no, estimated")
        assert "test_exports.py:" in detail(page, "Source")
        page.click("#reset")
        assert len(closed_boxes(page)) == 3


def test_search_colour_pan_zoom_and_sort(show):
    report = tower()
    with show(report, scheme="dark") as page:
        head = page.locator(".box[data-label='head']")
        by_time = head.locator("rect").get_attribute("style")
        page.select_option("#colour", "FLOPs")
        assert head.locator("rect").get_attribute("style") != by_time
        figures = report.modules["head"]
        assert format_count(figures.forward.flops + figures.backward.flops) in head.text_content()

        before = head.bounding_box()
        page.mouse.move(before["x"] + 5, before["y"] + 5)
        page.mouse.down()
        page.mouse.move(before["x"] + 65, before["y"] + 5, steps=3)
        page.mouse.up()
        assert head.bounding_box()["x"] == pytest.approx(before["x"] + 60, abs=1)
        page.locator("#graph").dispatch_event("wheel", {"deltaY": -30, "ctrlKey": True})
        assert head.bounding_box()["width"] > 1.1 * before["width"]

        page.fill("#search", "blocks.17.down")
        assert (page.text_content("#found"), page.text_content("#selected")) == ("1 of 1", "blocks.17.down (Linear)")
        page.fill("#search", "relu")
        page.press("#search", "Enter")
        assert (page.text_content("#found"), page.text_content("#selected")) == ("2 of 24", "relu in blocks.1")

        page.click("#modules th:has-text('Params')")
        assert "blocks" in page.locator("#modules tr").nth(1).text_content()
        page.click("#modules th:has-text('Params')")
        assert "embedding" in page.locator("#modules tr").nth(1).text_content()


def test_names_are_shown_as_typed(show):
    with show(oddly_named()) as page:
        assert page.locator(".box:not(.open) > .name").all_text_contents() == NAMES


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_plan_shows_its_cuts_schedule_balance_and_memory(show, schedule):
    plan = fxcost.plan(Tower(), IDS, ranks=2, device="h100", microbatches=4, schedule=schedule)
    with show(plan) as page:
        assert f"{plan.bubble:.1%}" in page.text_content("#facts")
        assert page.input_value("#colour") == "stage"
        assert page.locator("#graph .edge.cut, #graph .limit").count() >= len(plan.stages) - 1
        assert "equal blocks" in page.text_content("#balance")
        assert f"rank 1: {format_bytes(plan.peak_memory[1])}" in page.text_content("#ranks")
        colours = (
            "c => new Set(new Uint32Array(c.getContext('2d').getImageData(60, 3, c.width - 60, 1).data.buffer)).size"
        )
        assert page.locator("#timeline").evaluate(colours) >= 3


def test_a_notebook_shows_the_page_in_a_frame(chromium, tmp_path):
    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + tower()._repr_html_())
    with browser.opened(chromium, tmp_path / "notebook.html") as page:
        assert page.frame_locator("iframe").locator("#title").text_content() == "Tower on h100"
