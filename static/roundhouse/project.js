// The project page's two charts.

import { STEP_AXIS, STEP_TOOLTIP, colour, makeChart, series, show, smoothed, xy } from "./charts.js";
import { read } from "./socket.js";

const PALETTE = ["accent", "second", "info", "#b05fc4", "#d1506b", "#8a9a2b"];
let scores = {};
const written = (value) => (scores.unit ? value.toFixed(2) : `${+(100 * value).toFixed(1)}%`);

function drawIntervals({ ctx, scales }) {
  ctx.save();
  ctx.strokeStyle = colour("quiet");
  (scores.points ?? []).forEach(({ low, high }, index) => {
    const x = scales.x.getPixelForValue(index);
    ctx.beginPath();
    ctx.moveTo(x, scales.y.getPixelForValue(low));
    ctx.lineTo(x, scales.y.getPixelForValue(high));
    ctx.stroke();
  });
  ctx.restore();
}

const scoreChart = makeChart(document.getElementById("score-chart"), {
  x: { type: "category", offset: true },
  y: { min: 0, ticks: { callback: written } },
  plugins: [{ id: "intervals", beforeDatasetsDraw: drawIntervals }],
  tooltip: { label: (item) => `${item.dataset.label}: ${written(item.parsed.y)}` },
});
const overlayChart = makeChart(document.getElementById("overlay-chart"), {
  x: STEP_AXIS,
  y: { min: 0 },
  tooltip: STEP_TOOLTIP,
});

function drawScores() {
  scores = JSON.parse(document.getElementById("scores").textContent);
  const points = scores.points ?? [];
  const place = (point) => ({ x: `Round ${point.round}`, y: point.score });
  scoreChart.data.labels = points.map((point) => place(point).x);
  scoreChart.options.scales.y.max = scores.unit ? undefined : 1;
  const promoted = { showLine: false, pointRadius: 8, pointStyle: "rectRot", clip: false };
  show(scoreChart, [
    series("Promoted", points.filter((point) => point.promoted).map(place), "second", { ...promoted, order: 1 }),
    series("Score, with its 95% interval", points.map(place), "accent", { pointRadius: 4, clip: false }),
  ]);
}

const curves = new Map();

async function drawOverlay() {
  const boxes = [...document.querySelectorAll("[data-overlay]:checked")];
  const datasets = boxes.map(async (box, index) => {
    const row = box.closest("tr").textContent; // it changes as the round goes on
    if (curves.get(box.value)?.row !== row) {
      curves.set(box.value, { row, data: read(box.dataset.overlay, "json") });
    }
    const data = await curves.get(box.value).data;
    if (!data) curves.delete(box.value); // so that the next redraw asks again
    const loss = data?.loss ?? [];
    return series(`Round ${box.value}`, xy(smoothed(loss)), PALETTE[index % PALETTE.length]);
  });
  show(overlayChart, await Promise.all(datasets));
}

function draw() {
  drawScores();
  drawOverlay();
}
addEventListener("change", drawOverlay);
addEventListener("redrawn", draw);
draw();
