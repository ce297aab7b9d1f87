"""The report, in a real browser that has no network."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.observed import gpu, observed, worker
from tests.support.runs import write_run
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


@pytest.mark.slow
def test_it_draws_every_point_keeps_invalid_ones_off_the_front_and_markup_as_text(orch, page):
    nonsense = point(64, 1, 9000, verdict="invalid", reasons=[MARKUP])
    a = [point(4, 10, 95), point(4, 10, 105), point(16, 20, 300), nonsense]
    write_run(orch.folder / "a", a, f"env.X='{MARKUP}'", name=MARKUP)
    write_run(orch.folder / "b", [point(4, 12.5, 90), point(16, 25, 400)], name="b")
    path = orch("report", "a", "b", "--json").json["report"]

    trouble, requests = [], []
    page.on("console", lambda message: trouble.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda found: trouble.append(found))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"file://{path}")
    page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(c => c._fullData)")

    frontier = page.locator(".chart").first
    drawn = [
        trace.locator(".point").count() for trace in frontier.locator(".scatterlayer .trace").all()
    ]
    assert drawn == [3, 2, 2, 1]  # the front, each run, and the invalid point
    assert frontier.evaluate("chart => [chart.data[0].x, chart.data[0].y]") == [
        [100, 50, 40],
        [100, 300, 400],
    ]
    assert frontier.locator(".yerror").count() > 0
    assert page.locator(".legend").first.locator("button").all_text_contents() == [
        "Pareto front",
        MARKUP,
        "b",
        "Invalid",
    ]
    assert page.locator(".annotation-text").all_text_contents() == ["SIMULATED"] * 4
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
    assert (text.count('"name": "Pareto front"'), text.count("<h2>Comparison")) == (2, 0)


OVERLAPS = """() => [...document.querySelectorAll(".chart")].flatMap(chart => {
  const shown = [...chart.querySelectorAll("svg text:not(.annotation-text)")]
    .filter(text => text.textContent && getComputedStyle(text).visibility != "hidden")
    .map(text => [text.textContent, text.getBoundingClientRect()]).filter(([, box]) => box.width);
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return shown.flatMap(([x, a], n) =>
    shown.slice(0, n).filter(([, b]) => meet(a, b)).map(([y]) => [x, y]));
})"""


@pytest.mark.slow
def test_it_opens_with_its_findings_and_no_labels_overlap_on_a_laptop_or_a_phone(orch, page):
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
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(f"file://{path}")
        page.wait_for_function(
            "() => [...document.querySelectorAll('.chart')].every(c => c._fullData)"
        )
        assert page.evaluate(OVERLAPS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (
        "Decode is the limit. Its KV cache is full" in page.locator("section").first.text_content()
    )
    drawn = page.locator(".chart").nth(1).evaluate("c => c.data.map(t => [t.name, t.y[0]])")
    assert sorted(drawn) == [
        ["decode", 100],
        ["decode", 700],
        ["decode running", 10],
        ["decode waiting", 9],
    ]
