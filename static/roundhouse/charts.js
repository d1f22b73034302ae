// What the charts share, and the loss chart itself. Chart.js is loaded before this.

const FALLBACK = { accent: "#17a07e", second: "#d9822b", quiet: "#888", line: "#8884", info: "#4a86d4" };
export const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() || FALLBACK[name];
export const xy = (points) => points.map(([x, y]) => ({ x, y }));

export function makeChart(canvas, { x = {}, y = {}, plugins = [], tooltip = {}, legend = true }) {
  const axis = ({ ticks, ...own }) => ({
    type: "linear",
    grid: { color: () => colour("line") },
    border: { display: false },
    ticks: { color: () => colour("quiet"), maxTicksLimit: 7, ...ticks },
    ...own,
  });
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  const chart = new Chart(canvas, {
    type: "line",
    data: { datasets: [] },
    plugins,
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      elements: { point: { radius: 0 }, line: { borderWidth: 2 } },
      scales: { x: axis({ grid: { display: false }, ...x }), y: axis(y) },
      plugins: {
        tooltip: { callbacks: tooltip },
        legend: {
          display: legend,
          position: "bottom",
          labels: { color: () => colour("quiet"), usePointStyle: true, boxHeight: 7, filter: (item) => item.text },
        },
      },
    },
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.update());
  return chart;
}

export function show(chart, datasets) {
  chart.data.datasets = datasets.filter((each) => each.data.length);
  chart.canvas.parentElement.classList.toggle("drawn", chart.data.datasets.length > 0);
  chart.update();
}

export function series(label, data, name, more = {}) {
  const paint = () => (name.startsWith("#") ? name : colour(name));
  return { label, data, borderColor: paint, backgroundColor: paint, pointRadius: data.length > 1 ? 0 : 3, ...more };
}

// A moving average that is centred, so that the curve does not lag behind the points.
export function smoothed(points) {
  const reach = Math.min(20, Math.floor(points.length / 25));
  return points.map(([x], index) => {
    const near = Math.min(reach, index);
    const window = points.slice(index - near, index + near + 1);
    return [x, window.reduce((sum, [, y]) => sum + y, 0) / window.length];
  });
}

// A dashed line at each place on the x axis, with its name.
export function drawMoments({ ctx, chartArea: area, scales }, moments) {
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("quiet");
  ctx.font = `11px ${Chart.defaults.font.family}`;
  ctx.lineWidth = 1;
  ctx.setLineDash([4, 4]);
  moments.forEach(([place, name], index) => {
    const x = scales.x.getPixelForValue(place);
    ctx.beginPath();
    ctx.moveTo(x, area.top);
    ctx.lineTo(x, area.bottom);
    ctx.stroke();
    const left = x > area.right - 90;
    ctx.textAlign = left ? "right" : "left";
    ctx.fillText(name, x + (left ? -5 : 5), area.top + 26 + 14 * (index % 4));
  });
  ctx.restore();
}

// For points whose x is a time, in the reader's own zone.
export function overTime() {
  const clock = { hour: "2-digit", minute: "2-digit" };
  const day = { month: "short", day: "numeric" };
  function callback(value) {
    return new Date(value).toLocaleString(undefined, this.max - this.min > 2 * 86_400_000 ? day : clock);
  }
  const title = ([item]) => new Date(item.parsed.x).toLocaleString(undefined, { ...day, ...clock });
  return { x: { bounds: "data", ticks: { callback, maxTicksLimit: 5, maxRotation: 0 } }, tooltip: { title } };
}

export const STEP_AXIS = { min: 0, ticks: { precision: 0 } };
export const STEP_TOOLTIP = {
  title: ([item]) => `Step ${item.parsed.x.toLocaleString()}`,
  label: (item) => (item.dataset.yAxisID === "marks" ? "Checkpoint" : `${item.dataset.label || "Loss"} ${item.parsed.y.toFixed(4)}`),
};

export class LossChart {
  data = { steps: null, loss: [], validation: [], checkpoints: [], changes: [] };
  smooth = true;
  logarithmic = false;

  constructor(canvas) {
    const plugins = [{ id: "changes", afterDatasetsDraw: (chart) => drawMoments(chart, this.data.changes.map(({ step, machine }) => [step, machine])) }];
    this.chart = makeChart(canvas, { x: STEP_AXIS, plugins, tooltip: STEP_TOOLTIP });
    this.chart.options.scales.marks = { axis: "y", type: "linear", display: false, min: 0, max: 1 };
  }

  draw() {
    const { steps, loss, validation, checkpoints } = this.data;
    const { x, y } = this.chart.options.scales;
    x.max = steps ?? undefined;
    Object.assign(y, { type: this.logarithmic ? "logarithmic" : "linear", beginAtZero: !this.logarithmic });
    const faint = { borderWidth: 1, borderColor: () => `${colour("accent")}55` };
    const marks = { yAxisID: "marks", showLine: false, pointStyle: "triangle", pointRadius: 4, clip: false };
    show(this.chart, [
      series("Training", xy(this.smooth ? smoothed(loss) : loss), "accent", { order: 1 }),
      series("", this.smooth ? xy(loss) : [], "accent", { ...faint, order: 2 }),
      series("Validation", xy(validation), "second", { pointRadius: validation.length > 60 ? 0 : 3.5, borderWidth: 1.5, clip: 6 }),
      series("Checkpoint", checkpoints.map((step) => ({ x: step, y: 0.985 })), "info", { ...marks, rotation: 180, order: 3 }),
    ]);
    this.chart.canvas.dataset.points = loss.length;
  }
}

export class MeasureChart {
  // `lines` has each measure's label and colour.
  constructor(canvas, lines) {
    this.lines = Object.entries(lines);
    this.chart = makeChart(canvas, { x: STEP_AXIS, tooltip: STEP_TOOLTIP, legend: this.lines.length > 1 });
  }

  draw({ steps, measures }) {
    this.chart.options.scales.x.max = steps ?? undefined;
    show(this.chart, this.lines.map(([name, [label, paint]]) => series(label, xy(smoothed(measures[name] ?? [])), paint)));
  }
}

export class SearchChart {
  hidden = new Set();

  constructor(canvas) {
    const label = ({ dataset, parsed }) => `${dataset.meaning} ${parsed.y.toFixed(4)}`;
    this.chart = makeChart(canvas, { x: STEP_AXIS, tooltip: { ...STEP_TOOLTIP, label } });
    // A rate's entry in the legend hides its dots with its line.
    this.chart.options.plugins.legend.onClick = (_, { text }) => {
      this.hidden.delete(text) || this.hidden.add(text);
      this.draw(this.curves);
    };
  }

  draw(curves) {
    this.curves = curves;
    const datasets = curves.flatMap(({ lr, loss, validation }, index) => {
      const name = lr.toExponential(1).replace(/e(.)(\d)$/, "e$10$2");
      const paint = `hsl(${265 - (265 * index) / (curves.length - 1)} 62% 50%)`; // from cold to hot
      const own = { borderColor: paint, backgroundColor: paint, hidden: this.hidden.has(name) };
      const dots = { showLine: false, pointRadius: 3.5, clip: 6 };
      return [
        series(name, xy(smoothed(loss)), "", { ...own, borderWidth: 1.5, meaning: `${name}: training` }),
        series("", xy(validation), "", { ...own, ...dots, meaning: `${name}: validation` }),
      ];
    });
    // All begin at the same loss. A rate that is far too high would flatten the others.
    const ceiling = Math.ceil(1.5 * (curves.find(({ loss }) => loss.length)?.loss[0][1] ?? Infinity));
    const above = datasets.some(({ data }) => data.some(({ y }) => y > ceiling));
    this.chart.options.scales.y.max = above ? ceiling : undefined;
    show(this.chart, datasets);
    this.chart.canvas.dataset.curves = curves.filter(({ loss }) => loss.length).length;
  }
}
