"""With SCREENSHOTS set to a folder, also leaves a picture of each page there."""

import os
import re
from pathlib import Path

import pytest

VERDICTS = {
    "small": "Fits: 26 tables",
    "large": "Fits: 2000 tables",
    "odd": "Fits: 26 tables",
    "infeasible": "Does not fit",
    "invalid": "Invalid plan",
    "sweep": "14 of 16 scenarios fit",
    "hopeless": "None of 2 scenarios fits",
    "find": "Fewest devices within 40 ms",
    "order": "Cheapest at 3.00 M samples/s or more",
    "growth": "Max growth: tables ",
}

# Chart text that is cut off, lies on other text, or is too small to read.
UNREADABLE_TEXT = """() => [...document.querySelectorAll("svg")].flatMap(svg => {
  const frame = svg.getBoundingClientRect();
  const texts = [...svg.querySelectorAll("text")].map(t => [t, t.getBoundingClientRect()]);
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
    && a.top < b.bottom - 2 && b.top < a.bottom - 2;
  return texts.filter(([text, box]) =>
    box.left < frame.left - 1 || box.right > frame.right + 1
    || box.top < frame.top - 2 || box.bottom > frame.bottom + 2
    || 12 * frame.width / svg.viewBox.baseVal.width < 9
    || texts.some(([other, its]) => other !== text && meet(box, its))
  ).map(([text]) => text.textContent);
})"""

COLOURS = """() => [getComputedStyle(document.body).backgroundColor, [...new Set(
  [...document.querySelectorAll("h1, p, td, th, dt, figcaption, svg text")].map(
    e => getComputedStyle(e)[e instanceof SVGElement ? "fill" : "color"]))]]"""


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def save_picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_is_first_and_the_command_last_without_scripts(show, name):
    page = show(name, java_script_enabled=False)
    verdict = page.locator("h1")
    assert verdict.inner_text().startswith(VERDICTS[name])
    assert verdict.bounding_box()["y"] < 100
    assert page.locator("h2").all_inner_texts()[-2:] == ["Assumptions", "Reproduce"]
    assert page.locator("pre").last.inner_text().endswith(f"--html {name}.html")
    assert page.locator("svg").first.is_visible()
    assert page.locator("button").count() == 0


@pytest.mark.parametrize("name", VERDICTS)
@pytest.mark.parametrize("width", [1200, 390])
def test_nothing_is_cut_off_or_overprinted(show, name, width):
    page = show(name, width)
    save_picture(page, f"{name}-{width}")
    assert page.evaluate(UNREADABLE_TEXT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_check_for_unreadable_text_can_fail(show):
    page = show("small")
    page.evaluate("const t = document.querySelector('svg text'); t.after(t.cloneNode(true))")
    assert page.evaluate(UNREADABLE_TEXT) != []


@pytest.mark.parametrize("name", ["small", "hopeless"])
@pytest.mark.parametrize(
    ("scheme", "medium", "is_dark"),
    [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)],
)
def test_text_has_contrast_in_light_dark_and_print(show, name, scheme, medium, is_dark):
    page = show(name, color_scheme=scheme)
    page.emulate_media(media=medium)
    save_picture(page, f"{name}-{scheme}-{medium}")
    background, inks = page.evaluate(COLOURS)
    assert (luminance(background) < 0.1) == is_dark
    for ink in inks:
        darker, lighter = sorted([luminance(ink), luminance(background)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, ink


@pytest.mark.parametrize("name", ["large", "sweep"])
def test_print_shows_whole_tables_on_a4(show, name):
    page = show(name, width=718)  # 210 mm, less margins of 10
    page.emulate_media(media="print")
    table, holder = page.locator("table"), page.locator("div:has(> table)")
    assert table.bounding_box()["width"] <= 718
    assert holder.bounding_box()["height"] >= table.bounding_box()["height"]


def test_a_plan_has_every_chart_and_a_sweep_its_front(show):
    text = show("small").inner_text("body")
    titles = ["HBM per rank", "Host memory per", "Time per rank", "Placement", "Miss curves"]
    places = [text.index(title) for title in [*titles, "The cache trade-off", "Tables\n"]]
    assert places == sorted(places)
    assert "One more GiB" in text
    sweep = show("sweep")
    front = sweep.locator("svg").first.locator("circle.dot").count()
    assert front == sweep.locator("td", has_text="Pareto front").count() > 0


def test_2000_tables_on_128_ranks_stay_small_and_complete(show, pages):
    assert pages["large"].stat().st_size < 3_000_000
    page = show("large")
    assert page.locator("tbody tr").count() == 2000
    assert page.locator("table").bounding_box()["width"] <= 1080
    labels = page.locator("section:has(h2:text('Placement')) svg text").all_text_contents()
    assert len(set(labels)) == len(labels) > 32


def test_columns_sort_by_value_with_blanks_last(show):
    page = show("sweep")
    column = page.locator("th").all_inner_texts().index("step") + 1
    for descending in (False, True):
        page.get_by_role("button", name="step").click()
        cells = page.locator(f"td:nth-child({column})").all_inner_texts()
        assert all(cell.startswith("does not fit") for cell in cells[-2:])
        times = [float(cell.removesuffix(" ms")) for cell in cells[:-2]]
        assert times == sorted(times, reverse=descending)


def test_an_order_leads_with_its_answers_and_folds_failures_away(show):
    page = show("order", java_script_enabled=False)
    answers = page.locator(".answer")
    assert answers.count() == 3
    assert "In 1 year, with tables 1.6 times as large" in answers.nth(1).inner_text()
    assert answers.first.locator("dt").all_inner_texts() == ["Price", "Throughput", "Confidence"]
    headings = page.locator("h2").all_inner_texts()
    assert headings[:3] == ["As the model grows", "Runners-up", "How sure"]
    assert "num_embeddings" not in page.inner_text("body").split("Reproduce")[0]
    assert page.locator("tr.fails:visible").count() == 0
    page.locator("summary").click()
    assert page.locator("tr.fails:visible").count() > 20
    for table in page.locator("table").all():
        assert table.bounding_box()["width"] <= 1080


def test_names_stay_text(show, odd_names):
    page = show("odd")
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    assert set(odd_names) <= set(page.locator("td:first-child").all_inner_texts())
