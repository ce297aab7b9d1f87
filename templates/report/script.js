// The page can be read without this script, which adds tooltips, copy buttons and legends that
// hide a series, and keeps labels from overlapping.

const tooltip = document.getElementById("tooltip");

function showTooltip(event) {
  const text = event.target.dataset?.tooltip;
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  tooltip.style.left = 0;
  const left = Math.min(event.clientX + 12, document.documentElement.clientWidth - tooltip.offsetWidth - 6);
  const above = event.clientY - tooltip.offsetHeight - 12;
  tooltip.style.left = `${Math.max(left, 0)}px`;
  tooltip.style.top = `${above > 0 ? above : event.clientY + 16}px`;
}

// The clipboard API would fail on a page that is served over plain HTTP.
function copyCommand(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
}

function toggleSeries(button) {
  const chart = button.closest(".chart");
  for (const part of chart.querySelectorAll(`[data-series="${button.dataset.series}"]`)) {
    part.classList.toggle("off");
  }
  hideCrowdedLabels();
}

function overlap(a, b) {
  return a.left < b.right + 3 && b.left < a.right + 3 && a.top < b.bottom && b.top < a.bottom;
}

// A label is hidden if it would cover other text or leave its chart. Its tooltip still names it.
function hideCrowdedLabels() {
  for (const chart of document.querySelectorAll(".chart")) {
    const edges = chart.getBoundingClientRect();
    const fixedTexts = chart.querySelectorAll(".plot text:not(.label, .watermark)");
    const taken = [...fixedTexts].map(text => text.getBoundingClientRect());
    const labels = [...chart.querySelectorAll(".label")].map(label => [label, label.getBoundingClientRect()]);
    for (const [label, box] of labels) {
      const fits = box.left >= edges.left && box.right <= edges.right + 8 && !taken.some(other => overlap(box, other));
      label.style.visibility = fits ? "" : "hidden";
      if (fits) taken.push(box);
    }
  }
}

for (const button of document.querySelectorAll(".command button")) button.onclick = () => copyCommand(button);
for (const button of document.querySelectorAll("figcaption button")) button.onclick = () => toggleSeries(button);
addEventListener("pointermove", showTooltip);
addEventListener("pointerdown", showTooltip);
addEventListener("scroll", () => (tooltip.hidden = true));
addEventListener("resize", hideCrowdedLabels);
addEventListener("toggle", hideCrowdedLabels, true);
hideCrowdedLabels();
