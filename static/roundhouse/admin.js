// The loss chart on a round's page in the admin.

import { LossChart } from "./charts.js";

const canvas = document.getElementById("loss");
const chart = new LossChart(canvas);
chart.data = await (await fetch(canvas.dataset.url)).json();
chart.draw();
