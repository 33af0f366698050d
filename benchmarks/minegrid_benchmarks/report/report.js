// Adds tooltips, series highlighting and episode playback. The page is complete without it.
// User-supplied names are read and written only as text nodes.
"use strict";
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const tooltip = document.getElementById("tooltip");
document.body.classList.add("has-script");

for (const section of queryAll(".details")) {
  const seriesNames = queryAll(".series-names li", section);
  const elements = queryAll('.chart [class^="series-"], .chart [class^="toggle-"]', section);
  const getSeriesIndex = (element) => Number(element.classList[0].split("-")[1]);
  let selectedIndex = null;
  const toggleSeries = (index) => {
    selectedIndex = selectedIndex === index ? null : index;
    for (const element of elements) {
      const isSelected = getSeriesIndex(element) === selectedIndex;
      element.classList.toggle("dimmed", selectedIndex !== null && !isSelected);
      if (element.role) element.ariaPressed = String(isSelected);
    }
  };
  for (const label of queryAll('.chart [class^="toggle-"]', section)) {
    Object.assign(label, { role: "button", tabIndex: 0, ariaPressed: "false" });
    // A legend handle is the previous sibling of its label.
    label.onclick = label.previousElementSibling.onclick = () => toggleSeries(getSeriesIndex(label));
    label.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggleSeries(getSeriesIndex(label));
    };
  }
  for (const chart of queryAll(".chart", section)) addTooltips(chart, seriesNames, () => selectedIndex);
}

function addTooltips(chart, seriesNames, getSelectedIndex) {
  const tooltips = JSON.parse(chart.dataset.tooltips);
  const svg = chart.querySelector("svg");
  const cursor = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  cursor.classList.add("cursor");
  const hideTooltip = () => {
    tooltip.hidden = true;
    cursor.removeAttribute("d");
  };
  svg.onpointermove = svg.onpointerdown = (event) => {
    const bounds = svg.querySelector(".axes_1 > g").getBBox();
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    if (point.y > bounds.y + bounds.height) return hideTooltip();
    const getDistance = ([x, y]) => Math.hypot(x - point.x, y === null ? 0 : y - point.y);
    const [x, y, title, lines] = tooltips.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
    cursor.setAttribute("d", y === null ? `M${x} ${bounds.y}v${bounds.height}` : `M${x - 4} ${y - 4}h8v8h-8z`);
    tooltip.replaceChildren(Object.assign(document.createElement("b"), { textContent: title }));
    for (const [index, text] of lines) {
      if (y !== null || getSelectedIndex() === null || getSelectedIndex() === index) {
        tooltip.appendChild(seriesNames[index].cloneNode(true)).append(`: ${text}`);
      }
    }
    tooltip.hidden = false;
    tooltip.style.left = 0; // so that offsetWidth is the unconstrained width
    const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
    const top = event.clientY - tooltip.offsetHeight - 14;
    tooltip.style.left = `${scrollX + Math.max(4, Math.min(event.clientX + 14, maxLeft))}px`;
    tooltip.style.top = `${scrollY + (top > 0 ? top : event.clientY + 14)}px`;
  };
  // A touch fires pointerleave on release, so its tooltip stays until the next pointerdown.
  svg.onpointerleave = (event) => event.pointerType === "touch" || hideTooltip();
  addEventListener("pointerdown", hideTooltip, { capture: true });
}

for (const rollout of queryAll(".rollout")) {
  const episode = JSON.parse(rollout.dataset.episode);
  const [button, slider, output] = queryAll("button, input, output", rollout);
  const lastStep = episode.length - 1;
  let timer = null;
  const showStep = (step) => {
    const [x, y, collected, label] = episode[step];
    slider.value = step;
    output.textContent = label;
    rollout.querySelector(".robot").style.translate = `${x}px ${y}px`;
    const points = episode.slice(0, step + 1).map(([x, y]) => `${x},${y}`);
    rollout.querySelector("polyline").setAttribute("points", points.join(" "));
    queryAll(".pickup", rollout).forEach((pickup, bit) => pickup.setAttribute("opacity", 1 - ((collected >> bit) & 1)));
    if (step === lastStep) setPlaying(false);
  };
  const setPlaying = (isPlaying) => {
    clearInterval(timer);
    timer = isPlaying ? setInterval(() => showStep(slider.valueAsNumber + 1), lastStep > 40 ? 60 : 300) : null;
    button.textContent = isPlaying ? "Pause" : "Play";
    rollout.classList.toggle("playing", isPlaying && lastStep <= 40);
  };
  button.onclick = () => {
    if (slider.valueAsNumber === lastStep) showStep(0);
    setPlaying(timer === null);
  };
  slider.oninput = () => {
    setPlaying(false);
    showStep(slider.valueAsNumber);
  };
  addEventListener("beforeprint", () => showStep(lastStep));
}

const overflowObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const overflows = target.scrollWidth > target.clientWidth + 1;
    requestAnimationFrame(() => target.classList.toggle("overflows", overflows));
  }
});
queryAll(".scroll").forEach((container) => overflowObserver.observe(container));

addEventListener("beforeprint", () => {
  const collapsed = queryAll("details:not([open])");
  collapsed.forEach((details) => (details.open = true));
  addEventListener("afterprint", () => collapsed.forEach((details) => (details.open = false)), { once: true });
});
