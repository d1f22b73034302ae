// The project page's picture of the adapter taking over from its teacher.
import { colour, drawMoments, makeChart, overTime, series, show } from "./charts.js";

const canvas = document.getElementById("takeover-chart");
const percent = (value) => `${+(100 * value).toFixed(1)}%`;
const money = (value) => value.toLocaleString(undefined, { maximumSignificantDigits: 3 });
let data = { promotions: [] };

function drawPromotions(chart) {
  const name = (round) => (round ? `Round ${round}` : "No adapter");
  drawMoments(chart, data.promotions.map(({ at, round }) => [Math.min(Date.parse(at), chart.scales.x.max), name(round)]));
}

const { x, tooltip } = overTime();
const label = ({ dataset, parsed }) => `${dataset.label}: ${(dataset.yAxisID === "money" ? money : percent)(parsed.y)}`;
const chart = makeChart(canvas, {
  x,
  y: { min: 0, max: 1, ticks: { callback: percent } },
  tooltip: { ...tooltip, label },
  plugins: [{ id: "promotions", afterDatasetsDraw: drawPromotions }],
});
const quiet = () => colour("quiet");
chart.options.scales.money = {
  axis: "y",
  type: "linear",
  position: "right",
  display: "auto",
  min: 0,
  grid: { display: false },
  border: { display: false },
  ticks: { color: quiet, callback: money, maxTicksLimit: 6 },
  title: { display: true, text: "Money, in all", color: quiet },
};

function draw() {
  data = JSON.parse(document.getElementById("takeover-data").textContent);
  const points = data.points.map((point) => ({ ...point, x: Date.parse(point.at) }));
  // A period without requests is a gap, or the line would seem to rise through it.
  const known = (name) => (data.total[name] === null ? [] : points.map((point) => ({ x: point.x, y: point[name] })));
  const summed = (name, sum = 0) => (data.total[name] ? points.map((point) => ({ x: point.x, y: (sum += point[name]) })) : []);
  const bound = data.bound ? [points[0], points.at(-1)].map(({ x }) => ({ x, y: data.bound })) : [];
  const [shares, amounts] = [{ clip: false, pointRadius: points.length > 60 ? 1.5 : 3 }, { yAxisID: "money", borderWidth: 1.5 }];
  show(chart, [
    series("Answered by the adapter", known("adapter_share"), "accent", { ...shares, borderWidth: 3 }),
    series("Checked error", known("checked_error"), "bad", shares),
    series("Bound", bound, "quiet", { borderDash: [5, 4], borderWidth: 1.5 }),
    series("Spent", summed("spent"), "second", amounts),
    series("Saved", summed("saved"), "info", amounts),
  ]);
}

addEventListener("redrawn", draw);
draw();
