// The round page.

import { LossChart, MeasureChart, SearchChart } from "./charts.js";
import { Log } from "./log.js";
import { listen, redraw, released } from "./socket.js";

const chart = new LossChart(document.getElementById("loss"));
const curves = document.getElementById("curves");
const search = curves && new SearchChart(curves);
const MEASURES = {
  rewards: { reward: ["Reward", "accent"], margin: ["Margin", "second"] },
  distance: { distance: ["Distance", "info"] },
};
const measures = [...document.querySelectorAll("#measures canvas")].map((each) => new MeasureChart(each, MEASURES[each.id]));
const log = new Log(document.getElementById("log-card"));
let cursor = "";

for (const name of ["smooth", "logarithmic"]) {
  document.getElementById(name).onchange = (event) => {
    chart[name] = event.target.checked;
    chart.draw();
  };
}

listen(document.getElementById("round").dataset.socket, {
  pause: 25,
  ready: () => cursor,
  async receive(news) {
    cursor = news.cursor;
    if (news.tail) log.reset(news.tail);
    log.append(news.lines);
    if (news.chart) chart.data = news.chart;
    if (news.chart) search?.draw(news.chart.search);
    if (news.chart) measures.forEach((each) => each.draw(news.chart));
    // A chart may have been read after the events that follow it.
    const points = news.points.filter(([step]) => step > (chart.data.loss.at(-1)?.[0] ?? 0));
    if (points.length) Object.assign(chart.data, { loss: [...chart.data.loss, ...points], steps: news.steps });
    if (news.chart || points.length) chart.draw();
    await released();
    for (const [id, html] of Object.entries(news.parts)) redraw(document.getElementById(id), html);
    log.keepUp(); // it narrows when a search's winner brings the loss chart
    document.title = document.querySelector("[data-title]").dataset.title;
  },
});
