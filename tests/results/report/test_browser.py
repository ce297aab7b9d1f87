"""The report, in a real browser that has no network."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.observed import gpu, observed, worker
from tests.support.runs import CHANGED, around, write_run
from tests.support.system import PATIENCE_SECONDS, require

MARKUP = "</script><img src=x onerror=alert(1)><b>$bold$</b>&amp;"


def point(concurrency, tpot, total, **more):
    figures = {"median_tpot_ms": tpot, "total_token_throughput": total * 16}
    return {"max_concurrency": concurrency, **figures, **more}


@pytest.fixture
def page():
    program = require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        context = browser.new_context(offline=True)
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        yield context.new_page()
        browser.close()


def positions(marks, attribute):
    return [float(mark.get_attribute(attribute).removesuffix("%")) for mark in marks.all()]


@pytest.mark.slow
def test_it_draws_every_point_keeps_invalid_ones_off_the_front_and_markup_as_text(orch, page):
    nonsense = point(64, 8, 900, verdict="invalid", reasons=[MARKUP])
    a = [point(4, 10, 80), point(4, 10, 125), point(16, 20, 300), nonsense]
    write_run(orch.folder / "a", a, f"env.X='{MARKUP}'", name=MARKUP)
    write_run(orch.folder / "b", [point(4, 12.5, 90), point(16, 25, 400)], name="b")
    path = orch("report", "a", "b", "--json").json["report"]

    trouble, requests = [], []
    page.on("console", lambda message: trouble.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda found: trouble.append(found))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"file://{path}")

    frontier = page.locator(".chart").first
    legend = frontier.locator("button").all_text_contents()
    assert legend == ["Pareto front", MARKUP, "b", "Invalid", "Highest throughput"]
    front, of_a, of_b, invalid, _ = frontier.locator(".series").all()
    assert [series.locator(".mark").count() for series in (of_a, of_b, invalid)] == [2, 2, 1]
    # The axes end at 150 tokens/s per user and 1,000 per GPU, and y is measured from the top.
    assert positions(of_a.locator(".mark"), "x") == [66.67, 33.33]
    assert positions(of_a.locator(".mark"), "y") == [90, 70]
    assert (
        front.locator(".line").get_attribute("d") == "M66.67 90.0L66.67 90.0L33.33 70.0L26.67 60.0"
    )
    assert of_a.locator(".spread").count() == 1
    assert page.locator(".watermark").all_text_contents() == ["SIMULATED"] * 3

    of_b.locator(".mark circle").first.hover()
    assert page.locator("#tooltip").text_content().splitlines()[:3] == [
        "b, at concurrency 4",
        "Throughput: 90.0 tokens/s per GPU",
        "Interactivity: 80.0 tokens/s per user",
    ]
    invalid.locator(".mark circle").hover()
    assert MARKUP in page.locator("#tooltip").text_content()
    frontier.locator("button").nth(2).click()
    assert of_b.is_hidden()

    assert MARKUP in page.locator("h1").text_content()
    assert page.locator("img").count() == 0
    assert page.locator(".host .decode i").count() == 16
    assert "--tp-size 8" in page.locator(".run").first.text_content()
    assert (trouble, requests) == ([], [f"file://{path}"])


def test_simulated_and_real_points_never_share_a_chart(orch):
    write_run(orch.folder / "a", [{}])
    write_run(orch.folder / "b", [{}], simulated=False)
    orch("report", "a", "b", "--out", "both.html")
    text = (orch.folder / "both.html").read_text()
    assert (text.count("<h2>Throughput and latency"), text.count("<h2>Comparison")) == (2, 0)


@pytest.mark.slow
def test_large_changes_are_drawn_at_their_true_ratio(orch, page):
    write_run(orch.folder / "a", around(median_tpot_ms=10, p90_itl_ms=10))
    write_run(orch.folder / "b", around(median_tpot_ms=160, p90_itl_ms=40), CHANGED)
    page.goto(f"file://{orch('report', 'a', 'b', '--json').json['report']}")
    *unchanged, sixteenfold, fourfold = positions(page.locator(".ratio circle"), "cx")
    assert set(unchanged) == {50}
    assert sixteenfold < 100
    assert sixteenfold - 50 == pytest.approx(2 * (fourfold - 50), abs=0.02)


@pytest.mark.slow
def test_a_launch_command_fits_the_screen_and_can_be_copied(orch, page):
    write_run(orch.folder / "a", [{}])
    page.context.grant_permissions(["clipboard-read"])
    page.goto(f"file://{orch('report', 'a', '--json').json['report']}")
    launch = page.locator(".run details", has_text="How decode-0 was started")
    launch.locator("summary").click()
    assert launch.locator("pre").bounding_box()["height"] < 300
    launch.locator("button").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == launch.locator("pre").text_content().strip()


OVERLAPS = """() => [...document.querySelectorAll(".chart")].flatMap(chart => {
  const shown = [...chart.querySelectorAll("svg text:not(.watermark)")]
    .filter(text => text.textContent && getComputedStyle(text).visibility != "hidden")
    .map(text => [text.textContent, text.getBoundingClientRect()]).filter(([, box]) => box.width);
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return shown.flatMap(([x, a], n) =>
    shown.slice(0, n).filter(([, b]) => meet(a, b)).map(([y]) => [x, y]));
})"""
RIGHTMOST_VERDICT = """() => Math.max(
  ...[...document.querySelectorAll(".tag")].map(tag => tag.getBoundingClientRect().right))"""


@pytest.mark.slow
def test_no_labels_overlap_and_no_verdict_is_off_screen_on_a_laptop_or_a_phone(orch, page):
    full = worker("decode-0", {"request": 1.9}, running=10, waiting=9, kv_usage=1)
    units = (worker("prefill-0", {"request": 0.1}), full, gpu("decode", 0, power_w=700))
    points = []
    for concurrency in (120, 128, 256, 512):
        series = orch.folder / f"a/series/isl64-osl8-conc{concurrency}-r1"
        crowded = point(concurrency, 20 + concurrency / 999, 300, duration=10)
        points.append(observed(series, *units, **crowded, median_ttft_ms=900).as_json())
    write_run(orch.folder / "a", points, name="a-name-that-is-much-too-long-for-a-narrow-screen")
    write_run(orch.folder / "b", points)
    path = orch("report", "a", "b", "--json").json["report"]
    for width, height in ((1366, 768), (390, 844)):
        page.set_viewport_size({"width": width, "height": height})
        page.goto(f"file://{path}")
        assert page.evaluate(OVERLAPS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(RIGHTMOST_VERDICT) < width
        answer = page.locator(".answer").bounding_box()
        assert answer["y"] + answer["height"] < height
    assert (
        "Decode is the bottleneck. Its KV cache is full"
        in page.locator(".run").first.text_content()
    )
    averages = page.locator(".run").first.locator(".band:first-of-type").all()
    assert [band.get_attribute("data-tooltip").splitlines()[1:] for band in averages] == [
        ["decode running: 10.0", "decode waiting: 9.00"],
        ["decode: 100"],
        ["decode: 700"],
    ]
