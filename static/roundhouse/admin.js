// The loss chart on a round's page in the admin.

import { LossChart } from "./charts.js";
import { read } from "./socket.js";

const canvas = document.getElementById("loss");
const chart = new LossChart(canvas);
chart.data = (await read(canvas.dataset.url, "json")) ?? chart.data;
chart.draw();
