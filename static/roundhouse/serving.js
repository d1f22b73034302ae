// The Serving tab's charts of traffic.
import { makeChart, overTime, series, show } from "./charts.js";

const counted = { min: 0, ticks: { precision: 0 } };
const timed = { min: 0, ticks: { callback: (value) => `${value.toLocaleString()} ms` } };
const requests = makeChart(document.getElementById("requests-chart"), { ...overTime(), y: counted });
const latency = makeChart(document.getElementById("latency-chart"), { ...overTime(), y: timed });

function draw() {
  const points = JSON.parse(document.getElementById("points").textContent);
  const of = (name) => points.map((point) => ({ x: Date.parse(point.at), y: point[name] }));
  const dotted = { pointRadius: 2 }; // a minute between two without requests has no line
  document.getElementById("traffic-charts").hidden = !points.some((point) => point.requests);
  show(requests, [series("Requests", of("requests"), "accent"), series("Failed", of("errors"), "bad")]);
  show(latency, [series("Median", of("median_ms"), "accent", dotted), series("95% within", of("p95_ms"), "second", dotted)]);
}

addEventListener("redrawn", draw);
draw();
